"""AdamW with gradient clipping, as one fused operation over one flat buffer."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn

from trouper.accel.calls import differentiating
from trouper.accel.constants import NEGLIGIBLE_MOMENT
from trouper.arrays import ALIGNMENT
from trouper.devices.context import current, scheduled
from trouper.devices.recording import is_recording, unrecorded
from trouper.settings import Schedule

__all__ = ["Adam"]

Learnable = nn.Module | Tensor
Rate = Schedule | Tensor | float


class Adam:
    """AdamW. Unlike torch's, it averages gradients over the job's learners, and can be part of a compiled function.

    Args:
        networks: A module or a parameter, or several. Those that are frozen now are left out.
        lr: A number, a schedule, or a tensor that you change in place.
        rates: Other rates for some of the modules or parameters. None stands for `lr`.
        max_grad_norm: The limit of the norm of all the gradients together.
        weight_decay: The decoupled decay of weights. Biases and other vectors don't decay.
    """

    def __init__(
        self,
        networks: Learnable | Iterable[Learnable],
        lr: Rate,
        rates: Mapping[Learnable, Rate | None] | None = None,
        *,
        max_grad_norm: float | None = None,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        names = dict(_parameters_of(networks))
        if not names or any(parameter.dtype != torch.float32 for parameter in names):
            raise ValueError("Adam needs at least one parameter that requires a gradient, and all must be float32")
        self.parameters, self._lr = list(names), lr
        self._max_grad_norm, self._weight_decay, self._betas, self._eps = max_grad_norm, weight_decay, betas, eps
        sizes = [own.numel() + -own.numel() % (ALIGNMENT // own.element_size()) for own in names]
        self._starts = list(accumulate(sizes, initial=0))
        self._values, self._gradients = (self.parameters[0].new_zeros(sum(sizes)) for _ in range(2))
        self._moments, self._steps = self._values.new_zeros(2, sum(sizes)), self._values.new_zeros(())
        self._value_views, self._gradient_views = self._views(self._values), self._views(self._gradients)
        for parameter, view in zip(self.parameters, self._value_views, strict=True):
            parameter.data = view.copy_(parameter.data)
        self._decays = self._decay_mask(names) if weight_decay else None
        self._groups = list(self._grouped_by_rate(rates or {}))

    @property
    def lr(self) -> Tensor:
        """The rate in this round."""
        return _now(self._lr)

    @lr.setter
    def lr(self, rate: Rate) -> None:
        raise AttributeError("to change the rate, give Adam a Schedule, or a tensor that you change in place")

    def zero_grad(self, set_to_none: bool = True) -> None:
        raise AttributeError("this Adam needs no zero_grad and no backward; call step(loss)")

    def step(self, loss: Tensor, skip: Tensor | None = None) -> Tensor:
        """Takes one step down the loss, unless the flag `skip` is set. Gives the gradients' norm before clipping."""
        self._differentiate(loss)
        with torch.no_grad():
            if (team := current().team).size > 1:
                self._gradients.copy_(team.mean(self._gradients))
            norm = self._gradients.dot(self._gradients).sqrt_()
            excess = None if self._max_grad_norm is None else (norm / self._max_grad_norm).clamp_(min=1)
            moved = self._moved_parameters()
            for parameter, view in moved:
                view.copy_(parameter)
            # Momentum and weight decay would move a parameter that has been frozen since.
            pairs = zip(self.parameters, self._value_views, strict=True)
            frozen = [(view, view.clone()) for parameter, view in pairs if not parameter.requires_grad]
            self._apply(excess, None if skip is None else skip.float())
            for view, before in frozen:
                view.copy_(before)
            for parameter, view in moved:
                parameter.copy_(view)
        # Autograd can then refuse to differentiate a loss that was computed before this step.
        torch.autograd.graph.increment_version(self.parameters)
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        return {"first_moments": self._moments[0], "second_moments": self._moments[1], "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, own in self.state_dict().items():
            own.copy_(state[name])

    def _differentiate(self, loss: Tensor) -> None:
        if loss.numel() != 1:
            raise ValueError(f"a loss must be one number, not of shape {tuple(loss.shape)}; take its mean")
        learning = [parameter for parameter in self.parameters if parameter.requires_grad]
        try:
            with differentiating(learning):  # The graph is kept, since another optimiser's loss may share a part of it.
                found = iter(torch.autograd.grad(loss, learning, retain_graph=True, materialize_grads=True))
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                error.add_note("If a network in this loss has been stepped since, compute the loss after that step.")
            raise
        gradients = [next(found) if own.requires_grad else torch.zeros_like(own) for own in self.parameters]
        torch._foreach_copy_(self._gradient_views, [gradient.detach() for gradient in gradients])

    def _apply(self, excess: Tensor | None, skip: Tensor | None) -> None:
        taken = 1 if skip is None else 1 - skip
        self._steps.add_(taken)
        for part, rate in self._groups:
            lr, values = _now(rate).float(), self._values[part]
            if self._decays is not None:
                values.mul_(1 - self._decays[part] * (lr * self._weight_decay * taken))
            torch._fused_adam_(
                [values],
                [self._gradients[part]],
                [self._moments[0, part]],
                [self._moments[1, part]],
                [],
                [self._steps],
                lr=lr,
                beta1=self._betas[0],
                beta2=self._betas[1],
                weight_decay=0,
                eps=self._eps,
                amsgrad=False,
                maximize=False,
                grad_scale=excess,
                found_inf=skip,
            )
        if self._values.is_cpu and not is_recording():  # A replay's kernel does this itself.
            torch.hardshrink(self._moments, NEGLIGIBLE_MOMENT, out=self._moments)

    def _moved_parameters(self) -> list[tuple[Tensor, Tensor]]:
        """Gives those that another optimiser or an assignment has taken out of the buffer, each with its place."""
        with unrecorded():
            pairs = zip(self.parameters, self._value_views, strict=True)
            return [(parameter, view) for parameter, view in pairs if parameter.data_ptr() != view.data_ptr()]

    def _views(self, flat: Tensor) -> list[Tensor]:
        places = zip(self.parameters, self._starts, strict=False)
        return [flat[start : start + parameter.numel()].view(parameter.shape) for parameter, start in places]

    def _decay_mask(self, names: Mapping[Tensor, str]) -> Tensor:
        mask = torch.zeros_like(self._values)
        for (parameter, name), view in zip(names.items(), self._views(mask), strict=True):
            view.fill_(parameter.dim() > 1 and "bias" not in name.rpartition(".")[2])
        return mask

    def _grouped_by_rate(self, rates: Mapping[Learnable, Rate | None]) -> Iterator[tuple[slice, Rate]]:
        given = {own: rate for network, rate in rates.items() if rate is not None for own, _ in _parameters_of(network)}
        each = [given.get(parameter, self._lr) for parameter in self.parameters]
        for _, run in groupby(range(len(each)), lambda index: id(each[index])):
            indices = list(run)
            yield slice(self._starts[indices[0]], self._starts[indices[-1] + 1]), each[indices[0]]


def _parameters_of(networks: Learnable | Iterable[Learnable]) -> Iterator[tuple[Tensor, str]]:
    """Gives those that require a gradient, with their names."""
    if isinstance(networks, nn.Module):
        yield from ((own, name) for name, own in networks.named_parameters() if own.requires_grad)
    elif isinstance(networks, Tensor):
        yield from [(networks, "")] if networks.requires_grad else []
    else:
        for network in networks:
            yield from _parameters_of(network)


def _now(rate: Rate) -> Tensor:
    return rate if isinstance(rate, Tensor) else scheduled(rate)
