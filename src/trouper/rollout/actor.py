"""The actor: a host for shards. Nothing that it computes depends on which shards it has."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

from trouper.arrays import State, on_host
from trouper.devices.opening import open_device
from trouper.devices.settings import DeviceSettings
from trouper.envs.calls import EnvCall, problem_with
from trouper.envs.forms import Form
from trouper.envs.watchdog import SECONDS_TO_BUILD, Hang, watchdog
from trouper.errors import RunError
from trouper.experience import Fragment, Play
from trouper.machine import keep_freed_memory, use_one_thread
from trouper.networks.acting import ActingPolicy
from trouper.networks.policies import acting_policy
from trouper.randomness import stream
from trouper.rollout.agent_spec import PolicyCache
from trouper.rollout.apart import evaluate_anywhere
from trouper.rollout.central.client import InferenceClient
from trouper.rollout.env_shard import EnvShard
from trouper.rollout.evaluation import Score, Trial
from trouper.rollout.journal import changes
from trouper.rollout.setup import Setup, ShardPlan
from trouper.rollout.shard import Shard
from trouper.rollout.shard_kinds import open_shard
from trouper.weights import Weights


class Actor:
    def __init__(self, setup: Setup, keep_tensors: bool = False) -> None:
        """Unless it is to `keep_tensors` on their device, its fragments hold NumPy arrays."""
        self._setup, self._keep_tensors = setup, keep_tensors
        self._shards: dict[int, Shard] = {}
        self._plans: dict[int, ShardPlan] = {}
        self._snapshots: dict[int, dict[int, State]] = {}  # by shard, then by fragments collected
        self._policies: dict[DeviceSettings | None, ActingPolicy | PolicyCache] = {}
        self._delivered: set[int] = set()
        self._failure: RunError | None = None
        self.lent: Mapping[str, Any] | None = None  # a learner's own tensors, if they hold the weights that are given
        self._open_device = cache(open_device)
        self._client: InferenceClient | None = None
        use_one_thread()

    def host(self, plan: ShardPlan, snapshot: State | None) -> str:
        """Builds or rebuilds a shard. Gives the reason why a rebuild is inexact, if it is."""
        if plan.source.tensors:  # Each step makes and frees large arrays.
            keep_freed_memory()
        self._plans[plan.index] = plan
        with self._calling_envs(plan.index, SECONDS_TO_BUILD):
            shard = self._shards[plan.index] = open_shard(self._setup, plan, snapshot)
            self._snapshots[plan.index] = {shard.fragments: shard.snapshot()}
        use_one_thread()  # again, for the libraries that the env has loaded
        return shard.inexact

    def deliver(self, index: int, weights: Weights, calls: Sequence[EnvCall] = ()) -> tuple[Fragment | Play, State]:
        """`collect` for a runner that keeps the shard's `Journal`. It also gives what to add to that."""
        (changed,), fragment = self.deliver_several([(index, calls)], weights)
        return fragment, changed

    def deliver_several(self, shards: Sequence[tuple[int, Sequence[EnvCall]]], weights: Weights) -> tuple[Any, ...]:
        """Takes shards with their calls. Gives all of their changes as one value, and then each one's fragment."""
        fragments, all_changes = self._collect(dict(shards), weights), []
        for index, _ in shards:
            count = self._shards[index].fragments
            self._forget(index, count - 1)
            before = self._snapshots[index][count - 1] if index in self._delivered else None
            self._delivered.add(index)
            all_changes.append(changes(self._snapshots[index][count], before))
        return all_changes, *(fragments[index] for index, _ in shards)

    def collect(self, index: int, learned: int, weights: Weights, calls: Sequence[EnvCall] = ()) -> Fragment | Play:
        """Makes the `calls`, and gives the shard's next fragment. The learner has had `learned` of those before it.

        A shard runs ahead of the learner, so it keeps a snapshot for each place where a checkpoint could fall.
        """
        fragment = self._collect({index: calls}, weights)[index]
        self._forget(index, learned)
        return fragment

    def problem_with(self, index: int, call: EnvCall) -> str:
        """Says why a shard's envs can't take a call. It gives "" if they can."""
        source, copies = self._plans[index].source, self._shards[index].copies
        if source.settings.source == "gymnasium" and source.builder.is_stock and source.form is Form.VECTOR:
            return "it runs in its vector form, which has no methods to call; set env.native: false"
        if not copies:
            return "this job steps no env that has methods to call"
        with self._calling_envs(index):
            return problem_with(copies[0], call)

    def why_inexact(self) -> str:
        """Gives a reason why a rebuild of one of its shards would not be exact, or "" if it knows of none."""
        return next(filter(None, (shard.inexact or shard.why_inexact() for shard in self._shards.values())), "")

    def snapshot(self, index: int, learned: int) -> State:
        """The shard as it was after `learned` fragments."""
        return dict(on_host(self._snapshots[index][learned]))

    def evaluate(self, trial: Trial, weights: Weights) -> Score:
        return evaluate_anywhere(self._setup, trial, weights)

    def drop(self, index: int) -> None:
        """Another actor has the shard now."""
        self._snapshots.pop(index, None)
        self._delivered.discard(index)  # If the shard returns, its first delivery is a whole snapshot again.
        # A broken env may fail to close, which must not hide what broke it.
        with suppress(Exception, SystemExit, Hang), self._calling_envs(index):
            self._shards.pop(index).close()

    def close(self) -> None:
        for index in list(self._shards):
            self.drop(index)
        if self._client:
            self._client.close()

    def _collect(self, shards: Mapping[int, Sequence[EnvCall]], weights: Weights) -> dict[int, Fragment | Play]:
        if self._failure:  # The calls that were queued behind it must not step a broken env.
            raise self._failure
        fragments, served = dict[int, Fragment | Play](), dict[int, EnvShard]()
        try:
            for index, calls in shards.items():
                shard, plan = self._shards[index], self._plans[index]
                policy = None if plan.server else self._policy_for(index, weights)
                with self._calling_envs(index):
                    for call in calls:
                        shard.call(call)
                    if plan.server and isinstance(shard, EnvShard):
                        served[index] = shard
                        self._client = self._client or InferenceClient(self._setup, plan.server)
                    else:
                        fragments[index] = self._for_sending(shard.collect(policy), plan)
                        self._snapshots[index][shard.fragments] = shard.snapshot()
            if served and self._client:
                fragments |= self._collect_served(self._client, served, weights)
        except RunError as error:
            self._failure = error
            raise
        return fragments

    def _collect_served(
        self, client: InferenceClient, shards: dict[int, EnvShard], weights: Weights
    ) -> dict[int, Fragment]:
        fragments = client.collect(shards, weights, self._calling_envs)
        for index, shard in shards.items():
            with self._calling_envs(index):
                self._snapshots[index][shard.fragments] = shard.snapshot()
        return fragments

    def _policy_for(self, index: int, weights: Weights) -> ActingPolicy | PolicyCache:
        device, agent_spec, model_config = self._plans[index].acts_on, self._setup.agent_spec, self._setup.model_config
        if (policy := self._policies.get(device)) is None:
            policy = self._policies[device] = (
                PolicyCache(agent_spec, model_config.code, weights, device)
                if agent_spec
                else acting_policy(model_config, weights, device)
            )
            if isinstance(policy, ActingPolicy):
                policy.use_graphs()
            use_one_thread()
        elif policy.version != weights.version and self.lent and isinstance(policy, ActingPolicy):
            policy.load_from_device(weights, self.lent)
        elif policy.version != weights.version:
            policy.load(weights)
        if model_config.head.noisy:
            policy.perturb(stream(self._setup.seed, "noisy layers", index, self._shards[index].fragments))
        return policy

    def _for_sending(self, fragment: Fragment | Play, plan: ShardPlan) -> Fragment | Play:
        if isinstance(fragment, Fragment) and plan.source.tensors and not self._keep_tensors:
            return replace(fragment, **self._open_device(plan.source.device).download(vars(fragment)))
        return fragment

    def _forget(self, index: int, learned: int) -> None:
        self._snapshots[index] = {count: own for count, own in self._snapshots[index].items() if count >= learned}

    @contextmanager
    def _calling_envs(self, index: int, more_seconds: float = 0) -> Iterator[None]:
        with watchdog(self._setup.timeout_s + more_seconds), self._plans[index].source.builder.process_state.active():
            yield
