"""Collecting rollouts for a training loop of your own."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch

from trouper.agents import MAIN, prefix
from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.algorithms.configs.teams import TeamConfig
from trouper.api.training import Launch, prepare
from trouper.arrays import on_host
from trouper.batches.rollout import Rollout
from trouper.batches.trajectories import Trajectories
from trouper.devices.context import UpdateContext
from trouper.devices.opening import open_device
from trouper.envs.probe import Purpose
from trouper.errors import JobError, RunError
from trouper.experience import RECENT_EPISODES, Episodes, Fragment, Play
from trouper.learner.models import fit_normalisers, fit_observations
from trouper.learner.sources import explore_as_scheduled
from trouper.machine import one_thread
from trouper.networks.model import Model
from trouper.networks.policy_model import PolicyModel
from trouper.networks.torch_policy import new_model
from trouper.randomness import GlobalGenerators, derive_seed
from trouper.rollout.actor import Actor
from trouper.spec.draft import Draft, JobLike, Overrides
from trouper.spec.job import Job, changed
from trouper.training.hardware import Capacity
from trouper.training.plan import Plan, make_plan
from trouper.weights import Weights

_ONLY = ""  # the name of a job's policy where there is one agent


class Collector:
    """Steps a job's envs with a model that you train. Iterating over it gives a `Rollout` for each round.

    Each round acts with the model's weights as they are then, and the job's `steps` ends the iteration. It updates the
    model's normalisers, and moves schedules on. Use it in a `with` block, which closes the envs and any Ray.

    Args:
        job: As for `train`. Its `algorithm` decides only the kind of model, the exploration and the defaults.
        overrides: As for `train`.
        ray: The address of an existing Ray cluster.

    Attributes:
        models: By policy, where several learn. Each round then gives a dict of rollouts under the same names.
        env_steps: The number of env steps so far.
        returns: The returns of the last 100 episodes.
    """

    def __init__(self, job: JobLike | None, *, overrides: Overrides = (), ray: str | None = None) -> None:
        draft = Draft.of(job).override(overrides)
        with ExitStack() as exits, draft.locating():
            given = _without_a_learner(draft.job())

            def planned(purpose: Purpose, capacity: Capacity) -> Plan:
                return make_plan(given, draft.folder, purpose, capacity=capacity)

            self._plan, placement, self._runtime = prepare(exits, given, planned, Launch(ray, progress=False))
            plan, runtime = self._plan, self._runtime
            exits.enter_context(one_thread())  # Sums depend on the number of threads, which `_collect` sets again.
            exits.callback(runtime.stop)
            runtime.prepare(plan.job.rollout.timeout_s, plan.variables)
            cpus = min(1.0, runtime.cpus() / placement.actors)
            actors = [
                runtime.start(f"actor {index}", partial(Actor, plan.setup), cpus=int(1000 * cpus) / 1000, gpus=gpus)
                for index, gpus in enumerate(placement.actor_gpus)
            ]
            self._hosts = [actors[host] for host in placement.hosts]
            building = [host.call(Actor.host, plan.shard(shard), None) for shard, host in enumerate(self._hosts)]
            self._device = open_device(plan.learner.device)
            self._context = UpdateContext(self._device, total_steps=plan.job.steps, kernels=plan.job.resources.kernels)
            exits.enter_context(self._context.active())
            self.models = self._new_models()
            for built in building:
                runtime.get(built)
            self._exits: ExitStack | None = exits.pop_all()
        self.env_steps, self.returns, self._rounds = 0, deque[float](maxlen=RECENT_EPISODES), 0
        self._unfitted: dict[str, Trajectories] = {}

    @property
    def model(self) -> Any:
        """The model to train: an `ActorCritic`, or a `PolicyModel` if the job's algorithm is off-policy."""
        if len(self.models) > 1:
            raise ValueError(f"this job has several policies; use `models`, which has {', '.join(self.models)}")
        return next(iter(self.models.values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        while self.env_steps < self._plan.job.steps:
            rollouts = self._collect()
            if len(self.models) > 1:
                yield rollouts
            else:
                yield from rollouts.values()

    def close(self) -> None:
        exits, self._exits = self._exits, None
        if exits:
            exits.close()

    def _new_models(self) -> dict[str, Model]:
        setup = self._plan.setup
        roles = setup.agent_spec.roles if setup.agent_spec else ()
        configs = {role.name: role.model_config for role in roles if role.learns and role.model_config}
        with GlobalGenerators(setup.seed, "network").active(), self._device.seeded(derive_seed(setup.seed, "network")):
            made = {name: new_model(config) for name, config in (configs or {_ONLY: setup.model_config}).items()}
        return {name: model.to(self._device.place) for name, model in made.items()}

    @torch.no_grad()
    def _collect(self) -> dict[str, Rollout]:
        if not self._exits:
            raise RunError("this collector has been closed; make a new one")
        torch.set_num_threads(1)  # what an env that shares this process must see
        self._prepare_models()
        weights = self._weights()
        asked = [host.call(Actor.collect, shard, self._rounds, weights) for shard, host in enumerate(self._hosts)]
        collected = [self._runtime.get(future) for future in asked]
        torch.set_num_threads(int(self._plan.job.resources.threads))
        self._context.begin_round(self.env_steps)
        self._rounds, self.env_steps = self._rounds + 1, self.env_steps + sum(own.steps for own in collected)
        self.returns.extend(Episodes.latest([own.episodes for own in collected]).returns.tolist())
        by_policy = {name: [each for own in collected for each in _fragments(own, name)] for name in self.models}
        return {name: self._rollout(name, fragments) for name, fragments in by_policy.items() if fragments}

    def _prepare_models(self) -> None:
        """The last rollouts reach the observation normalisers only now, so that they were learned from as acted on."""
        for name, steps in self._unfitted.items():
            fit_observations(self.models[name], steps)
        self._unfitted, job = {}, self._plan.job
        warmup_steps = job.algorithm.warmup_steps if isinstance(job.algorithm, OffPolicyConfig) else 1
        for model in self.models.values() if self.env_steps >= warmup_steps else ():
            explore_as_scheduled(model, job.algorithm, self.env_steps, job.steps)

    def _weights(self) -> Weights:
        arrays = self._plan.origin.weights.unpack() if self._plan.origin else {}  # of any frozen policies
        for name, model in self.models.items():
            start = "" if name == _ONLY else prefix(MAIN, name)
            arrays |= {start + key: array for key, array in on_host(dict(model.state_dict())).items()}
        return Weights.pack(self._rounds, arrays)

    def _rollout(self, name: str, fragments: list[Fragment]) -> Rollout:
        model, steps = self.models[name], Trajectories.join([Trajectories.of(own, self._device) for own in fragments])
        if isinstance(model, PolicyModel):
            fit_normalisers(model, steps, self._plan.job.algorithm.gamma)
        else:
            model.fit_rewards(steps.running_returns, steps.valid)
            self._unfitted[name] = steps
        return Rollout.from_steps(steps, model, range(len(steps.memory)), len(steps.memory))


def _without_a_learner(job: Job) -> Job:
    for_runs: Mapping[tuple[str, ...], object] = {
        ("league",): job.league,
        ("dataset",): job.dataset,
        ("callbacks",): job.callbacks,
        ("exploration", "rnd"): job.exploration.rnd,
        ("replay", "hindsight"): job.replay and job.replay.hindsight,
        ("algorithm", "teacher"): job.algorithm.named_teacher,
        ("rollout", "inference"): job.rollout.inference == "central",
        ("continue_from",): job.continue_from,
        ("network", "init_from"): job.network.init_from,
    }
    if isinstance(job.algorithm, TeamConfig):
        raise JobError("a Collector gives each policy its own steps, and not a team's; name dqn or sac", ("algorithm",))
    for key, given in for_runs.items():
        if given:
            raise JobError(f"{'.'.join(key)} needs a run, which a Collector doesn't have; remove it, or use train", key)
    return changed(job.model_copy(update={"evaluation": None}), "resources", learners=1, colocate=False)


def _fragments(collected: Fragment | Play, name: str) -> list[Fragment]:
    if isinstance(collected, Fragment):
        return [collected]
    return [collected.fragments[MAIN, name]] if (MAIN, name) in collected.fragments else []
