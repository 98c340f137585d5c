"""Recognising the usual ways in which a run goes wrong, from its metrics. It never affects the run."""

import logging
import math
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from trouper.spaces import Spaces
from trouper.storage.run_folder import RunFolder
from trouper.telemetry.display import format_return
from trouper.training.counters import RECENT_ROWS, Counters
from trouper.training.plan import Plan

log = logging.getLogger(__name__)

_LEAST_STEPS = 10_000  # before any diagnosis
_PATIENCE_SHARE, _MOST_PATIENCE = 0.25, 500_000  # of the run's steps, to find a reward and to fit the critic
_LEAST_PATIENCE = 50_000  # for a reward, unless the run ends sooner
_LEAST_ENTROPY_SHARE = 0.1  # of uniform play's
_LEAST_BOX_ENTROPY = math.log(0.03 * math.sqrt(2 * math.pi * math.e))  # for each dimension, at a deviation of 0.03
_LEAST_EXPLAINED = 0.05
_MOST_KL = 0.1


def describe_all(counters: Counters) -> list[str]:
    """Gives a line for each diagnosis of the run so far, with the steps for which it has held."""
    return [
        f"from step {found['first_step']:,}"
        + (f" to {found['last_step']:,}" if "last_step" in found else "")
        + f": {found['text']}"
        for found in counters.diagnoses.values()
    ]


class Diagnoser:
    """All that it remembers is in the counters, so a resumed run gets the diagnoses of an undisturbed one."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._job, self._folder, self._remedies = plan.job, folder, plan.job.algorithm.remedies()
        roles = plan.saved_roles or {}
        self._spaces = {name: role.spaces for name, role in roles.items()} | {"": plan.spaces}
        self._has_agents = bool(roles)
        self._patience = min(_PATIENCE_SHARE * plan.job.steps, _MOST_PATIENCE)

    def check(self, counters: Counters, row: dict[str, Any], is_last: bool, has_curriculum: bool) -> None:
        """Call it with each row of metrics. It warns of each kind of fault once."""
        if counters.env_steps < _LEAST_STEPS or len(counters.recent_rows) < RECENT_ROWS:
            return
        found = {"reward": self._no_reward(counters, is_last), "kl": self._large_kl(counters)}
        found["critic"] = self._idle_critic(counters)
        if not has_curriculum:  # under which the returns of different times can't be compared
            found["entropy"] = self._collapsed_entropy(counters)
            if "eval_return" in row:
                found["evaluation"] = self._low_evaluation(counters, row, is_last)
        for kind, text in found.items():
            known = counters.diagnoses.get(kind)
            if text and not known:
                counters.diagnoses[kind] = {"text": text, "first_step": counters.env_steps}
                self._folder.add_event("diagnosis", env_steps=counters.env_steps, kind=kind, text=text)
                log.warning(text)
            elif text and known:
                known.pop("last_step", None)
            elif known:
                known.setdefault("last_step", counters.env_steps)

    def _no_reward(self, counters: Counters, is_last: bool) -> str | None:
        """With several agents, a return of 0 may be the mean of wins and losses."""
        job, lengths = self._job, counters.recent_lengths
        is_due = is_last or counters.env_steps >= max(self._patience, _LEAST_PATIENCE)
        if self._has_agents or not (is_due and _has_equal_returns(counters)):
            return None
        if (each := counters.recent_returns[0]) and (min(lengths) < max(lengths) or job.network.init_from):
            return None  # The discount tells those episodes apart, or the first policy was perfect already.
        if job.exploration.rnd:
            remedy = "raise exploration.rnd.weight"
        elif self._spaces[""].action.sizes or job.network.head or job.exploration.noise_correlation:
            remedy = "set exploration.rnd=true"
        else:
            remedy = "set exploration.noise_correlation=0.9 or exploration.rnd=true"
        return (
            f"no reward seen: every episode has had the return {format_return(each)}. "
            f"Check the env's rewards, and if they are sparse, {remedy}"
        )

    def _large_kl(self, counters: Counters) -> str | None:
        for policy, values in self._series(counters, "kl", "kl"):
            if sum(value > _MOST_KL for value in values) >= RECENT_ROWS / 2:
                return (
                    f"KL too large{_of(policy)}: updates move the policy by {median(values):.2g}, where about 0.02 is "
                    f"usual; {self._remedies['kl']}"
                )
        return None

    def _idle_critic(self, counters: Counters) -> str | None:
        """A critic that once explained the returns is fine: those of a solved task hardly vary."""
        is_bandit = max(counters.recent_lengths, default=2) == 1
        if counters.env_steps < self._patience or is_bandit or _has_equal_returns(counters):
            return None
        for policy, _ in self._series(counters, "critic", "explained_variance"):
            if counters.highest[f"{policy}explained_variance"] < _LEAST_EXPLAINED:
                remedy = self._remedies["critic"] if self._job.normalize.values else "set normalize.values=true"
                return (
                    f"the critic{_of(policy)} explains nothing: explained_variance has stayed below "
                    f"{_LEAST_EXPLAINED}; {remedy}"
                )
        return None

    def _collapsed_entropy(self, counters: Counters) -> str | None:
        """A policy that has solved its task has little entropy too, so the return must also be poor."""
        if not self._has_poor_return(counters):
            return None
        for policy, values in self._series(counters, "entropy", "entropy"):
            spaces = self._spaces.get(policy.removesuffix("/"), self._spaces[""])
            if median(values) < _least_entropy(spaces, counters.highest[f"{policy}entropy"]):
                began_low = "" if spaces.action.sizes or self._job.network.log_std >= -2 else "raise network.log_std"
                return (
                    f"entropy collapsed{_of(policy)}: it is {median(values):.2g} while the return is poor, so the "
                    f"policy no longer explores; {began_low or self._remedies['entropy']}"
                )
        return None

    def _low_evaluation(self, counters: Counters, row: dict[str, Any], is_last: bool) -> str | None:
        """One low evaluation may be chance, so it takes two in a row, or else the only one that the run has."""
        job, training = self._job, counters.mean_return
        has_other_envs = any(group.env for group in job.rollout.groups)
        if training is None or counters.mean_return_range is None or job.league or has_other_envs:
            return None
        gain = training - counters.mean_return_range[0]
        scale = gain if gain > _noise(counters) else abs(training)
        is_low = training - row["eval_return"] > max(scale / 2, float(np.std(counters.recent_returns)))
        was_low, counters.last_evaluation_was_low = counters.last_evaluation_was_low, is_low
        if not (is_low and (is_last if was_low is None else was_low)):
            return None
        assert job.evaluation
        if row.get("eval_unfinished"):
            remedy = "its episodes were cut off, so raise evaluation.max_length"
        elif job.evaluation.env:
            remedy = "the policy doesn't carry over to evaluation.env, so train on more varied episodes (env.kwargs)"
        elif job.evaluation.deterministic and not job.algorithm.head(self._spaces[""].action).is_deterministic:
            remedy = "the policy may rely on its random actions, so set evaluation.deterministic=false"
        else:
            remedy = "the policy may rely on its exploration, or change too quickly; lower algorithm.lr"
        return (
            f"evaluation far below training: eval_return is {format_return(row['eval_return'])}, and the training "
            f"return {format_return(training)}; {remedy}"
        )

    def _has_poor_return(self, counters: Counters) -> bool:
        """Whether it is still, or again, about as low as it has ever been."""
        now, seen = counters.mean_return, counters.mean_return_range
        if now is None or seen is None or self._job.league or (self._has_agents and _has_equal_returns(counters)):
            return False
        lowest, highest = seen
        if self._job.network.init_from and highest - now <= abs(highest) / 2:  # It may have been good all along.
            return False
        return now - lowest <= max(_noise(counters), (highest - lowest) / 4)

    def _series(self, counters: Counters, kind: str, metric: str) -> Iterator[tuple[str, list[float]]]:
        """Gives each policy's prefix and its recent values, if the algorithm has a remedy for this kind of fault."""
        for name in counters.recent_rows[-1] if kind in self._remedies else ():
            if name.rpartition("/")[2] == metric and all(name in row for row in counters.recent_rows):
                yield name.removesuffix(metric), [row[name] for row in counters.recent_rows]


def _of(policy: str) -> str:
    return f" ({policy.removesuffix('/')})" if policy else ""


def _has_equal_returns(counters: Counters) -> bool:
    return counters.return_range is not None and counters.return_range[0] == counters.return_range[1]


def _noise(counters: Counters) -> float:
    """Gives a generous bound on how far the mean return strays by chance."""
    return 4 * float(np.std(counters.recent_returns)) / math.sqrt(len(counters.recent_returns))


def _least_entropy(spaces: Spaces, highest: float) -> float:
    """Under a mask, the `highest` entropy so far stands for that of uniform play. Mixed actions have no limit."""
    action = spaces.action
    if not action.sizes:
        return _LEAST_BOX_ENTROPY * action.size
    if sum(action.sizes) < action.size:
        return -math.inf
    is_masked = any(leaf.kind == "mask" for leaf in spaces.leaves)
    return _LEAST_ENTROPY_SHARE * (highest if is_masked else sum(map(math.log, action.sizes)))
