"""A trained policy, for use outside training. It needs neither Ray nor the env, and a plain MLP needs no torch."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from trouper.agents import STATE
from trouper.api.trained import Trained, model_config_of
from trouper.arrays import Array, State, Tree, as_array
from trouper.networks.policies import acting_policy
from trouper.objects import Objects
from trouper.spaces import MASK, MASK_KEY, Leaf, mask_leaf
from trouper.spec import reach
from trouper.spec.draft import Overrides
from trouper.storage.checkpoints import SavedPolicy
from trouper.training.saved_runs import RunLike

if TYPE_CHECKING:
    from trouper.api.critics import TrainedCritics
    from trouper.networks.deployed import PolicyModule

log = logging.getLogger(__name__)


class Policy:
    """Takes raw observations, as the env gives them. `load_policy` makes one, and it can be pickled.

    Only acting moves the memory on, so ask for a step's `probabilities` and `value` before acting on it.
    """

    def __init__(self, trained: Trained, name: str | None = None, seed: int | None = None) -> None:
        self.trained, self._name, self.saved = trained, name, trained.saved.named(name)
        self._spaces, self.model_config = self.saved.spaces, model_config_of(self.saved, trained.objects)
        self._policy = acting_policy(self.model_config, self.saved.weights, with_values=True)
        self._head = self._policy.head()
        self._misses_mask = any(leaf.kind == "mask" for leaf in self._spaces.leaves)
        self._mask_leaf = mask_leaf(self._spaces.action, (MASK_KEY,), in_info=False)
        self._generator = np.random.default_rng(seed)
        self.reset()

    def reset(self, rows: Any = None) -> None:
        """Call it at each episode's start, to clear the policy's memory. A feed-forward policy has none.

        `rows` clears only those of `act_batch`, given as indices or as flags such as `terminated | truncated`.
        """
        if rows is None:
            self._memory = self._policy.blank_memory(1)
            self._batch_memory: Array | None = None
        elif self._batch_memory is not None and (chosen := as_array(rows)).size:
            self._batch_memory[_row_numbers(chosen, len(self._batch_memory))] = 0

    def act(self, obs: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """An action for `env.step`: the most likely one, or else a sample.

        `mask` marks the legal actions. A mask in `obs["action_mask"]` is read without it.
        """
        scores, self._memory = self._step(obs, mask)
        return self._spaces.action.for_each_env(self._choose(scores, deterministic))[0]

    def act_batch(self, observations: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """Does the same for a batch, as a vector env gives and takes it, or for a list of observations.

        A recurrent policy keeps a memory for each row, until `reset` clears it.
        """
        inputs = self._read_batch(observations, mask)
        count, memory = len(inputs[self._spaces.visible[0].name]), self._batch_memory
        if memory is None or not memory.shape[1]:
            memory = self._policy.blank_memory(count)
        if len(memory) != count:
            raise ValueError(
                f"this policy has a memory for {len(memory)} rows, and was given {count}; reset() it first"
            )
        scores, memory = self._policy.step(inputs, memory)
        self._batch_memory = np.array(memory)
        return self._spaces.action.to_env(self._choose(scores, deterministic))

    def probabilities(self, obs: Any, mask: Any = None) -> Array:
        """The probability of each Discrete action, from the space's first. Several choices' lie end to end."""
        return self._head.probabilities(self._step(obs, mask)[0][0])

    def value(self, obs: Any) -> float:
        """The expected discounted return, in the env's own reward units. Only on-policy algorithms have one."""
        if any(leaf.name.startswith(STATE) for leaf in self._spaces.privileged):
            raise ValueError("this policy's critic is central, so one agent's observation has no value")
        return float(self._policy.values(self._read(obs, self._spaces.inputs), self._memory)[0])

    def q_values(self, obs: Any, action: Any = None) -> Any:
        """The expected discounted return of each Discrete action, or of one `action`, in the env's own reward units."""
        head, is_discrete = self.model_config.head, self._spaces.action.kind == "discrete"
        if head.has_critic:
            raise ValueError("this policy was trained on-policy, so it has no action values; use value(obs)")
        if action is None and not is_discrete:
            raise ValueError("this policy's actions are not Discrete, so name one: q_values(obs, action)")
        columns = None if action is None else self._read_action(action)
        if head.kind == "greedy":
            values = self._policy.step(self._read(obs, self._spaces.visible), self._memory)[0][0]
        elif self._memory.size:
            raise ValueError("a recurrent policy's critics have hidden states of their own, which acting doesn't keep")
        else:
            values = self._critics.values(self._read(obs, self._spaces.inputs), None if is_discrete else columns)[0]
        values = values * self._policy.reward_divisor
        return values if columns is None else float(values[int(columns[0, 0])] if is_discrete else values)

    def module(self) -> "PolicyModule":
        """Gives a copy as a `torch.nn.Module`, from a batch of raw observations to the most likely actions."""
        from trouper.networks.deployed import PolicyModule

        return PolicyModule(self.model_config, self.saved.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy needs no run folder, and holds only the objects that its networks and critics need."""
        trained, head = self.trained, self.model_config.head
        sections, state = {"network"}, None
        if head.from_replay and head.kind != "greedy":
            with suppress(ValueError):
                state = {"algorithm": self.saved.algorithm_state(trained.learner_state())}
                sections = {"network", "algorithm"}
        names = (name for key, name in reach.from_caller(trained.draft().job()) if key[0] in sections)
        objects = Objects(trained.objects.only(names).as_dict() | self.model_config.code.objects.as_dict())
        copy = replace(trained, objects=objects, learner_state=partial(_kept_state, state))
        changing = {name: vars(self)[name] for name in ("_generator", "_memory", "_batch_memory", "_misses_mask")}
        return Policy, (copy, self._name), changing

    @cached_property
    def _critics(self) -> "TrainedCritics":
        from trouper.api.critics import TrainedCritics

        return TrainedCritics(self.trained, self.saved, self.model_config)

    def _choose(self, scores: Array, deterministic: bool) -> Array:
        head = self._head
        return head.best(scores) if deterministic else head.sample(scores, head.noise(self._generator, len(scores)))

    def _step(self, obs: Any, mask: Any) -> tuple[Array, Array]:
        return self._policy.step(self._read(obs, self._spaces.visible) | self._read_mask(obs, mask), self._memory)

    def _read(self, obs: Any, leaves: Sequence[Leaf], batch: tuple[int, ...] = ()) -> Tree:
        observations = {leaf.name: leaf.read(obs, {}, batch).reshape(-1, *leaf.shape) for leaf in leaves}
        # torch takes no view with a negative stride, such as a picture that has been flipped.
        observations = {name: np.ascontiguousarray(values) for name, values in observations.items()}
        if fault := self._spaces.find_fault(observations):
            raise ValueError(f"row {fault[0]}: {fault[1]}" if batch else fault[1])
        return observations

    def _read_batch(self, observations: Any, mask: Any) -> Tree:
        first = self._spaces.visible[0]
        if (first.path or first.element) and isinstance(observations, list) and observations:
            masks = [None] * len(observations) if mask is None else mask
            rows = [
                self._read(obs, self._spaces.visible) | self._read_mask(obs, own)
                for obs, own in zip(observations, masks, strict=True)
            ]
            return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        found = first.find(observations, {})
        shape = (len(found),) if first.element else np.shape(as_array(found))
        if shape[:1] == (0,):
            raise ValueError("act_batch was given no observations")
        if not shape or (shape == first.shape and first.size > 1):
            raise ValueError(f"act_batch takes a batch, and {first.label} has shape {shape}; for one, use act")
        return self._read(observations, self._spaces.visible, shape[:1]) | self._read_mask(
            observations, mask, shape[:1]
        )

    def _read_mask(self, obs: Any, mask: Any, batch: tuple[int, ...] = ()) -> Tree:
        maskable = bool(self._spaces.action.sizes)
        if mask is None and isinstance(obs, Mapping) and maskable:
            mask = obs.get(MASK_KEY)
        if mask is None:
            if self._misses_mask:
                self._misses_mask = False
                log.warning("this policy was trained with an action mask; pass mask=, or it may act illegally")
            return {}
        if not maskable:
            raise ValueError("only Discrete actions can be masked; this policy's are Box")
        legal = self._mask_leaf.read({MASK_KEY: mask}, {}, batch).reshape(-1, *self._mask_leaf.shape)
        if (stuck := self._spaces.stuck(legal)).any():
            raise ValueError("the mask allows no action" + f" in row {stuck.argmax()}" * bool(batch))
        return {MASK: legal}

    def _read_action(self, action: Any) -> Array:
        try:
            return self._spaces.action_from_env(action)[None]
        except (TypeError, ValueError, LookupError):
            raise ValueError(f"{action!r:.60} is not in this policy's action space") from None


def _row_numbers(rows: Array, count: int) -> Array:
    """Flags may be numbers, as in a rollout's `dones`."""
    rows = rows.reshape(-1)
    are_flags = len(rows) == count and np.isin(rows, (0, 1)).all()
    if are_flags and rows.dtype.kind in "iu" and len(np.unique(rows)) == count and rows.tolist() != [0]:
        raise ValueError(f"the rows {rows.tolist()} may be flags or indices; pass flags of type bool")
    if are_flags and (rows.dtype.kind not in "iu" or count > 1):
        return np.flatnonzero(rows)
    if rows.dtype.kind not in "iu" or rows.min() < -count or rows.max() >= count:
        raise ValueError(f"reset takes a flag for each of the {count} rows, or indices of rows, not {rows!r:.60}")
    return rows


def _kept_state(state: State | None) -> State:
    if state is None:
        raise ValueError("this policy was copied without its critics; load it from its run folder")
    return state


def current_policy(
    objects: Objects, saved: SavedPolicy, name: str | None, learner_state: Callable[[], State]
) -> Policy:
    """Gives the policy of a run that is under way. Its samples follow from the step, as the rest of the run does."""
    return Policy(Trained(saved, learner_state, objects), name, saved.env_steps)


def load_policy(
    run: RunLike,
    name: str | None = None,
    checkpoint: str | int | None = None,
    *,
    seed: int | None = None,
    overrides: Overrides = (),
    trust_code: bool = False,
) -> Policy:
    """Loads a run's policy.

    Args:
        run: The run folder or its `Result`, or hf://OWNER/NAME on the Hugging Face Hub.
        name: Picks one of several policies, by its own name or an agent's. A league gives its main player's.
        checkpoint: "best" or a step, in place of the final weights.
        seed: Seeds the actions that are sampled with `deterministic=False`.
        overrides: Any Python object that the job had among its networks, as in `{"network.encoder": make}`.
        trust_code: Lets a run from the Hub or from someone else import the networks that it names.
    """
    return Policy(Trained.open(run, checkpoint, trust_code).overridden(overrides), name, seed)
