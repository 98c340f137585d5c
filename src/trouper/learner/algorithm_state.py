"""Saving and restoring all that an algorithm keeps besides the model."""

import copy
import logging
from typing import Any

from torch import nn

from trouper.arrays import State
from trouper.devices.base import Device
from trouper.errors import JobError
from trouper.learner.state_encoding import StateDecoder, StateEncoder, attributes_of, only_values
from trouper.networks.targets import Target

log = logging.getLogger(__name__)

_KEY = ("algorithm", "name")


class AlgorithmState:
    """It uses the algorithm's `state_dict` and `load_state_dict` if it defines them, and otherwise its attributes.

    Make it straight after the algorithm. A number that is still as it was then is not saved, so one that was copied
    from the config follows the config when a later run retunes that.
    """

    def __init__(self, algorithm: Any, model: nn.Module, device: Device) -> None:
        self._algorithm, self._model, self._device = algorithm, model, device
        self._has_own = hasattr(algorithm, "state_dict")
        if self._has_own != hasattr(algorithm, "load_state_dict"):
            lacking = "load_state_dict" if self._has_own else "state_dict"
            raise JobError(f"an algorithm needs both state_dict and load_state_dict, or neither; add {lacking}", _KEY)
        # A module's inherited state_dict would leave out its optimisers.
        is_inherited = getattr(getattr(algorithm, "state_dict", None), "__func__", None) is nn.Module.state_dict
        self._is_automatic = not self._has_own or (is_inherited and isinstance(algorithm, nn.Module))
        self._warned: set[str] = set()
        self._first = StateEncoder([algorithm, model])
        self._encode(self._first)
        self._initial = self._first.numbers

    @property
    def objects(self) -> dict[str, Any]:
        """The modules, optimisers, generators and other objects that the constructor made, by their paths."""
        return self._first.objects

    def save(self) -> State:
        state = self._encode(StateEncoder([self._algorithm, self._model], self._first))
        for reason in sorted(set(state["lost"]) - self._warned):
            log.warning(f"a resume will not be exact: {reason}. Give the algorithm a state_dict that saves it")
            self._warned.add(reason)
        if self._has_own:
            own = StateEncoder([])
            state["own"] = own.encode(self._algorithm.state_dict(), "state_dict()")
            for path, value in own.unsaveable.items():
                problem = f"the algorithm's {path} holds a {type(value).__name__}, which a checkpoint can't"
                raise JobError(f"{problem}; use tensors, arrays, numbers, text, lists and dicts", _KEY)
        return state

    def load(self, state: State) -> list[str]:
        """Gives the reasons why the algorithm may not be as it was."""
        decoder = StateDecoder(self._algorithm, self._initial, self._device)
        decoder.layers(state["model"], self._model, "model")
        decoder.each(state["attributes"], self._algorithm, "")
        if self._has_own:
            self._algorithm.load_state_dict(decoder.decode(state["own"], None, "state_dict()"))
        learned = [name for name, own in self._attributes().items() if isinstance(own, nn.Parameter | nn.Module)]
        absent = [f"the checkpoint lacks the algorithm's {name}" for name in learned if name not in state["attributes"]]
        return list(state["lost"]) or decoder.lost or absent

    def warm_start(self, state: State | None) -> None:
        """Takes the networks and parameters of another run's algorithm that have the names of this one's.

        Any other target network becomes a copy of its original, which may have been given that run's weights.
        """
        decoder, taken = StateDecoder(self._algorithm, self._initial, self._device), list[Any]()
        for name, own in self._attributes().items():
            is_network = hasattr(own, "state_dict") and not hasattr(own, "step")
            is_learned = isinstance(own, nn.Parameter) and own.requires_grad
            if (is_network or is_learned) and state and (saved := state["attributes"].get(name)):
                before = copy.deepcopy(own.state_dict()) if is_network else None
                try:
                    decoder.decode(only_values(saved), own, name)
                    taken.append(own)
                except RuntimeError:  # which torch raises once it has loaded the layers that do fit
                    own.load_state_dict(before)
                    log.warning(f"the earlier run's {name} have other layers than this algorithm's, which start anew")
        for own in (*self.objects.values(), *attributes_of(self._algorithm).values()):
            if isinstance(own, Target) and not any(own is other for other in taken):
                own.update(1.0)

    def _encode(self, encoder: StateEncoder) -> State:
        state = {"model": encoder.layers(self._model, "model"), "attributes": encoder.each(self._attributes(), "")}
        return state | {"lost": encoder.finish()}

    def _attributes(self) -> dict[str, Any]:
        if not self._is_automatic:
            return {}
        found = attributes_of(self._algorithm)
        if isinstance(self._algorithm, nn.Module):
            found |= dict(self._algorithm.named_parameters(recurse=False))
            found |= dict(self._algorithm.named_buffers(recurse=False))
            found |= {name: own for name, own in self._algorithm.named_children() if own is not self._model}
        return found
