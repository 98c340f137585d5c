"""The actor: a host for shards. Nothing that it computes depends on which shards it has."""

from trouper.arrays import State
from trouper.experience import Fragment
from trouper.machine import use_one_thread
from trouper.networks.acting import ActingPolicy
from trouper.weights import Weights
from trouper.workers.evaluation import Score, Trial, evaluate
from trouper.workers.setup import Setup
from trouper.workers.shard import Shard, ShardPlan


class Actor:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._shards: dict[int, Shard] = {}
        self._snapshots: dict[int, dict[int, State]] = {}  # by shard, then by fragments collected
        self._policy: ActingPolicy | None = None
        use_one_thread()

    def host(self, plan: ShardPlan, snapshot: State | None) -> str:
        """Builds or rebuilds a shard. Gives the reason why a rebuild is inexact, if it is."""
        shard = self._shards[plan.index] = Shard(self._setup, plan, snapshot)
        self._snapshots[plan.index] = {shard.fragments: shard.snapshot()}
        use_one_thread()  # again, for the libraries that the env has loaded
        return shard.inexact

    def collect(self, index: int, learned: int, weights: Weights) -> Fragment:
        """The shard's next fragment. The learner has had `learned` of those before it.

        A shard runs ahead of the learner, so it keeps a snapshot for each place where a checkpoint could fall.
        """
        if self._policy is None:
            self._policy = self._setup.blueprint.policy(weights)
            use_one_thread()
        elif self._policy.version != weights.version:
            self._policy.load(weights)
        shard = self._shards[index]
        fragment = shard.collect(self._policy)
        kept = {count: snapshot for count, snapshot in self._snapshots[index].items() if count >= learned}
        self._snapshots[index] = kept | {shard.fragments: shard.snapshot()}
        return fragment

    def snapshot(self, index: int, learned: int) -> State:
        """The shard as it was after `learned` fragments."""
        return self._snapshots[index][learned]

    def evaluate(self, trial: Trial, weights: Weights) -> Score:
        return evaluate(self._setup, trial, weights)

    def close(self) -> None:
        for shard in self._shards.values():
            shard.close()
