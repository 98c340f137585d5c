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
_LONG_EPISODE = 1500  # Few time limits are above 1,000 steps.
_LEAST_ENTROPY_SHARE = 0.1  # of uniform play's
_LEAST_BOX_ENTROPY = math.log(0.03 * math.sqrt(2 * math.pi * math.e))  # for each dimension, at a deviation of 0.03
_EARLY_ROUNDS = 4  # in which a policy still plays about at random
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
        self._reward_patience = max(self._patience, _LEAST_PATIENCE)

    def check(self, counters: Counters, row: dict[str, Any], is_last: bool, has_curriculum: bool) -> None:
        """Call it with each row of metrics. It warns of each kind of fault once."""
        if counters.env_steps < _LEAST_STEPS:
            return
        found = {"reward": self._no_reward(counters, is_last), "kl": self._large_kl(counters)}
        found["critic"] = self._unfitted_critic(counters)
        if not has_curriculum:  # under which the returns of different times can't be compared
            found["entropy"] = self._collapsed_entropy(counters)
            if "eval_return" in row and len(counters.recent_rows) == RECENT_ROWS:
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
        job = self._job
        if not (is_last or "reward" in counters.diagnoses or counters.env_steps >= self._reward_patience):
            return None
        length = counters.env_steps // sum(job.rollout.sizes)
        if not counters.episodes and not job.dataset and length >= _LONG_EPISODE:
            return (
                f"no return seen: no episode has ended in {length:,} steps of each env. If they should have, give the "
                "env a time limit, as with env.kwargs.max_episode_steps or the wrapper TimeLimit"
            )
        if not self._sees_no_reward(counters):
            return None
        if job.exploration.rnd:
            remedy = "raise exploration.rnd.weight"
        elif self._spaces[""].action.sizes or job.network.head or job.exploration.noise_correlation:
            remedy = "set exploration.rnd=true"
        else:
            remedy = "set exploration.noise_correlation=0.9 or exploration.rnd=true"
        return (
            f"no reward seen: every episode has had the return {format_return(counters.recent_returns[0])}. "
            f"Check the env's rewards, and if they are sparse, {remedy}"
        )

    def _large_kl(self, counters: Counters) -> str | None:
        for policy, values in self._series(counters, "kl", "kl"):
            if len(large := [value for value in values if value > _MOST_KL]) >= RECENT_ROWS / 2:
                return (
                    f"KL too large{_policy_label(policy)}: updates move the policy by {median(large):.2g}, "
                    f"where about 0.02 is usual; {self._remedies['kl']}"
                )
        return None

    def _unfitted_critic(self, counters: Counters) -> str | None:
        """Where values hardly depend on the state, a sound critic explains nothing either, and the policy learns."""
        is_due = counters.env_steps >= self._patience and "kl" not in counters.diagnoses
        if _has_equal_returns(counters) or not (is_due or "critic" in counters.diagnoses):
            return None
        for policy, _ in self._series(counters, "critic", "explained_variance"):
            explained = counters.highest[f"{policy}explained_variance"]
            if explained < _LEAST_EXPLAINED and (remedy := self._critic_remedy(counters)):
                return (
                    f"the critic{_policy_label(policy)} explains nothing: explained_variance has stayed below "
                    f"{_LEAST_EXPLAINED}; {remedy}"
                )
        return None

    def _critic_remedy(self, counters: Counters) -> str | None:
        """Gives None where nothing suggests that the critic is at fault."""
        if not self._job.normalize.values:
            return "set normalize.values=true"
        if "frozen_critic" in self._remedies:
            return self._remedies["frozen_critic"]
        if not self._has_poor_return(counters):
            return None
        hidden = ", or if the observation hides the state, set network.memory=gru"
        return self._remedies["critic"] + (hidden if self._job.network.memory == "none" else "")

    def _collapsed_entropy(self, counters: Counters) -> str | None:
        """A policy that has solved its task has little entropy too, so the return must also be poor."""
        for policy, values in self._series(counters, "entropy", "entropy"):
            spaces = self._spaces.get(policy.removesuffix("/"), self._spaces[""])
            least = _least_entropy(spaces, highest := counters.highest[f"{policy}entropy"])
            is_suspect = highest < least or "kl" in counters.diagnoses
            if median(values) < least and self._has_poor_return(counters, is_suspect):
                began_low = "" if spaces.action.sizes or self._job.network.log_std >= -2 else "raise network.log_std"
                return (
                    f"entropy collapsed{_policy_label(policy)}: it is {median(values):.2g} while the return is "
                    f"poor, so the policy no longer explores; {began_low or self._remedies['entropy']}"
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

    def _sees_no_reward(self, counters: Counters) -> bool:
        """With several agents, a return of 0 may be the mean of wins and losses."""
        if self._has_agents or not (_has_equal_returns(counters) and counters.length_range):
            return False
        # The discount tells episodes of other lengths apart, and a trained policy may be perfect from the start.
        may_be_fine = counters.length_range[0] < counters.length_range[1] or self._job.network.init_from
        return counters.recent_returns[0] == 0 or not may_be_fine

    def _has_poor_return(self, counters: Counters, is_suspect: bool = False) -> bool:
        """Whether it is still, or again, about as low as it has ever been.

        A policy may have been good before its first episode ended. Then only a fall counts, unless it `is_suspect`.
        """
        if _has_equal_returns(counters):
            return self._sees_no_reward(counters)
        if counters.mean_return_range is None or self._job.league:
            return False
        lowest, highest = counters.mean_return_range
        now = max(row.get("episode_return", math.inf) for row in counters.recent_rows)
        began_late = counters.first_episode_round > _EARLY_ROUNDS and not is_suspect
        if (began_late or self._job.network.init_from) and highest - now <= abs(highest) / 2:
            return False
        # Noise that is as large as the returns themselves could hide any gain, so it is not allowed for.
        return now - lowest <= max(min(_noise(counters), abs(lowest) / 4), (highest - lowest) / 4)

    def _series(self, counters: Counters, kind: str, metric: str) -> Iterator[tuple[str, list[float]]]:
        """Gives each policy's prefix and its recent values, if the algorithm has a remedy for this kind of fault."""
        if kind not in self._remedies or len(counters.recent_rows) < RECENT_ROWS:
            return
        for name in counters.recent_rows[-1]:
            if name.rpartition("/")[2] == metric and all(name in row for row in counters.recent_rows):
                yield name.removesuffix(metric), [row[name] for row in counters.recent_rows]


def _policy_label(policy: str) -> str:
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
