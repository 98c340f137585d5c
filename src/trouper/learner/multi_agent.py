"""The learner of a job with several agents: a `Learner` for each policy or team, and any league."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trouper.agents import AVERAGE, MAIN, prefix
from trouper.arrays import Array, State, Tree
from trouper.devices.team import Link
from trouper.experience import Episodes, Fragment, Owner, Play, Report, Totals, Upcoming, add_totals
from trouper.league.league import Changes, League
from trouper.learner.learner import Learner
from trouper.learner.plan import LearnerPlan
from trouper.learner.team_member import TeamMember
from trouper.replay.messages import Feedback, FromReplay, SampleBatch
from trouper.replay.rate_limiter import RateLimiter
from trouper.weights import Probe, Weights


class MultiAgentLearner(TeamMember):
    """Trains each policy or team. Data-parallel learners are each given the whole round, and take their part."""

    def __init__(self, plan: LearnerPlan) -> None:
        super().__init__(plan)
        agent_spec = plan.setup.agent_spec
        assert agent_spec
        self._learners = {owner: Learner(own) for owner, own in plan.by_owner().items()}
        self._has_teams = bool(agent_spec.teams)
        self._first = {key: (own.state(), own.weights()) for key, own in self._learners.items() if key[0] != MAIN}
        self._latest = {key: own.weights().unpack() for key, own in self._learners.items()}
        self._league = League(agent_spec.league, plan.setup.seed, sum(plan.shard_sizes)) if agent_spec.league else None
        self._frozen: Tree = {}
        self._snapshots: Tree = {}  # that the parameter server hasn't had yet
        self._version = self._env_steps = 0
        self._ratings_due = 0.0
        self._reset: set[str] = set()  # the players that the last round sent back to their first weights
        self._begin_league()

    def use(self, link: Link) -> None:
        for learner in self._learners.values():
            learner.use(link)

    def learn(self, upcoming: Sequence[Upcoming], *given: Play | FromReplay) -> tuple[Report, Weights]:
        started, updates, totals, probes = time.perf_counter(), [0], Totals(), dict[str, Probe]()
        plays = [own for own in given if isinstance(own, Play)]
        lags, env_steps = [self._version - play.version for play in plays], sum(play.steps for play in plays)
        for key, learner in self._learners.items():
            if fragments := [play.fragments[key] for play in plays if key in play.fragments]:
                learner.seek(self._version, self._env_steps, env_steps)
                more = _drawn_for(key, given) if self._plan.replay else _filler(fragments)
                report, weights = learner.learn((), *fragments, *more)
                probes |= {self._prefix(key) + start: probe for start, probe in weights.probes.items()}
                self._latest[key] = weights.unpack()
                updates.append(report.updates)
                totals |= {
                    self._label(*key) + name: total for name, total in report.totals.items() if name != "policy_lag"
                }
        self._version, self._env_steps = self._version + 1, self._env_steps + env_steps
        if self._league:
            self._apply(self._league.advance([each for play in plays for each in play.results], self._env_steps))
            totals |= {name: [float(value), 1] for name, value in self._league.metrics().items()}
        totals["policy_lag"] = [sum(lags), len(lags)]
        counted = plays if self._plan.rank == 0 else ()
        for play in counted:
            add_totals(totals, play.info)
        probes = {name: own for name, own in probes.items() if name.partition("/")[0] not in self._reset}
        return Report(
            env_steps=env_steps,
            updates=max(updates) if self._plan.replay else sum(updates),  # Each keeps the pace of a replay itself.
            episodes=Episodes.latest([play.episodes for play in counted]),
            totals=totals if counted else {},
            most_lag=max(lags),
            collect_seconds=[(play.shard, play.seconds) for play in counted],
            ratings=self._ratings_if_due(),
            learn_seconds=time.perf_counter() - started,
        ), replace(self.weights(), probes=probes)

    def feedback(self) -> Feedback | None:
        """Gives the last round's priorities for every replay shard, once."""
        assert self._plan.replay
        nothing = Feedback(*([np.zeros(0, kind)] * self._plan.replay.shards for kind in (np.int64, np.float32)))
        each = [learner.feedback() or nothing for learner in self._learners.values()]
        return Feedback([ids for own in each for ids in own.ids], [errors for own in each for errors in own.errors])

    def weights(self) -> Weights:
        arrays = {self._prefix(key) + name: array for key, own in self._latest.items() for name, array in own.items()}
        for key, learner in self._learners.items():
            arrays |= {self._prefix(key, AVERAGE) + name: array for name, array in learner.average().items()}
        lineup = self._league.lineup.as_arrays() if self._league else {}
        return Weights.pack(self._version, arrays | self._frozen | self._snapshots | lineup)

    def state(self) -> State:
        return {
            "env_steps": self._env_steps,
            "policies": {prefix(*key): learner.state() for key, learner in self._learners.items()},
            "first": {prefix(*key): weights.unpack() for key, (_, weights) in self._first.items()},
            "league": self._league and self._league.state(),
        }

    def load(self, state: State, weights: Weights) -> list[str]:
        reasons = []
        for key, learner in self._learners.items():
            reasons += learner.load(state["policies"][prefix(*key)], weights.part(self._prefix(key)))
            self._latest[key] = learner.weights().unpack()
        for key, (blank, _) in self._first.items():
            self._first[key] = blank, Weights.pack(0, state["first"][prefix(*key)])
        self._take_frozen(weights)
        self._version, self._env_steps, self._snapshots = weights.version, state["env_steps"], {}
        if self._league:
            self._league.load(state["league"])
        return reasons

    def warm_start(self, weights: Weights, algorithm: State | None) -> None:
        """Takes the frozen policies, and any that learn from an earlier run's. Exploiters start from those too.

        `algorithm` has any earlier algorithm's state for each policy or team, by name.
        """
        self._take_frozen(weights)
        has_others = len(weights.layout) > len(self._frozen)
        for key, learner in self._learners.items():
            if has_others:
                given = weights.part(self._prefix(key, MAIN))
                learner.warm_start(given, (algorithm or {}).get(key[1]))
                self._latest[key] = learner.weights().unpack()
                if key in self._first:
                    self._first[key] = learner.state(), learner.weights()
        self._apply(Changes({name.partition("/")[0]: MAIN for name in self._snapshots}, []))

    def close(self) -> None:
        """It holds nothing but memory."""

    def _ratings_if_due(self) -> dict[str, float] | None:
        """They are only shown, so they get a hundredth of the time at most."""
        if not self._league or (started := time.monotonic()) < self._ratings_due:
            return None
        ratings = self._league.headline_ratings()
        self._ratings_due = started + max(1, 100 * (time.monotonic() - started))
        return ratings

    def _begin_league(self) -> None:
        if self._league:
            self._apply(self._league.advance([], 0))

    def _apply(self, changes: Changes) -> None:
        self._snapshots = {
            self._prefix(key, snapshot) + name: array
            for snapshot, taken_from in changes.snapshots.items()
            for key, own in self._latest.items()
            for name, array in (own.items() if key[0] == taken_from else ())
        }
        self._reset = set(changes.resets)
        for key, learner in self._learners.items():
            if key[0] in changes.resets:
                learner.load(*self._first[key])
                self._latest[key] = learner.weights().unpack()

    def _take_frozen(self, weights: Weights) -> None:
        assert self._plan.setup.agent_spec
        starts = tuple(prefix(MAIN, role.name) for role in self._plan.setup.agent_spec.roles if not role.learns)
        self._frozen = {name: array for name, array in weights.unpack().items() if name.startswith(starts)}

    def _prefix(self, owner: Owner, player: str | None = None) -> str:
        """Of the owner's arrays in a version of the weights, or of another player's like them.

        A team's learner adds its policies' names itself.
        """
        return prefix(player or owner[0], "" if self._has_teams else owner[1])

    def _label(self, player: str, role: str) -> str:
        """A metric's name says only what is needed to tell whose it is."""
        several = sum(owner[0] == player for owner in self._learners) > 1
        return f"{player}/" * (player != MAIN) + f"{role}/" * several


def _drawn_for(owner: Owner, given: Sequence[Play | FromReplay]) -> list[FromReplay]:
    draws = (own for own in given if isinstance(own, SampleBatch) and own.owner == owner)
    return [*(own for own in given if isinstance(own, RateLimiter)), *draws]


def _filler(fragments: Sequence[Fragment]) -> list[Fragment]:
    """Gives columns of invalid steps that round a policy's number up, by an eighth at most.

    That number varies from round to round, and a compiled update is recorded again for each new one.
    """
    first, columns = fragments[0], sum(len(fragment.memory) for fragment in fragments)
    if not (count := -columns % 2 ** max(0, columns.bit_length() - 4)):
        return []

    def repeated(values: Array) -> Array:
        return values[:, :1].repeat(count, 1)

    nothing = np.zeros_like(repeated(first.valid))
    filler = replace(
        first,
        observations={name: repeated(values) for name, values in first.observations.items()},
        actions=repeated(first.actions),
        log_probs=repeated(first.log_probs),
        running_returns=repeated(first.running_returns),
        rewards=np.zeros_like(repeated(first.rewards)),
        terminated=nothing,
        truncated=nothing,
        valid=nothing,
        steps=0,
        memory=first.memory[:1].repeat(count, 0),
        final_observations={name: values[:0] for name, values in first.final_observations.items()},
        info={},
    )
    return [filler]
