"""Adam with gradient clipping, as one fused kernel over one flat buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trouper.arrays import ALIGNMENT, State, on_host
from trouper.devices.team import ALONE, Team

# The moments of a dead ReLU's weights decay into subnormal numbers and stay there, and those are many times slower.
# The CPU's flag that flushes them belongs to each thread, so setting it could make the result depend on the host.
_FLUSH_INTERVAL, _NEGLIGIBLE = 64, 1e-28


class FlatAdam:
    """Takes over the storage of a module's parameters.

    It calls torch's kernel itself, because `torch.optim.Adam` spends two seconds on importing the compiler.
    """

    def __init__(
        self, module: nn.Module, max_grad_norm: float | None, team: Team = ALONE, epsilon: float = 1e-5
    ) -> None:
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._max_grad_norm, self._team, self._epsilon = max_grad_norm, team, epsilon
        sizes = [p.numel() + -p.numel() % (ALIGNMENT // p.element_size()) for p in self._parameters]
        self._values, self._gradients = (self._parameters[0].new_zeros(sum(sizes)) for _ in range(2))
        self._gradient_views: dict[Tensor, Tensor] = {}
        slots = zip(self._parameters, self._values.split(sizes), self._gradients.split(sizes), strict=True)
        for parameter, values, gradients in slots:
            parameter.data = values[: parameter.numel()].view_as(parameter).copy_(parameter.data)
            self._gradient_views[parameter] = gradients[: parameter.numel()].view_as(parameter)
        self._one = self._values.new_ones(())
        self._state = {
            "first_moments": torch.zeros_like(self._values),
            "second_moments": torch.zeros_like(self._values),
            "steps": self._values.new_zeros(()),
        }

    def differentiate(
        self,
        loss: Tensor,
        parameters: Sequence[Tensor] | None = None,
        gradient: Tensor | None = None,
    ) -> None:
        """Sets the gradients of `parameters`, or of all. Threads may do so at once for different parameters.

        In place of a loss, it takes any tensor with the loss's `gradient` there.
        """
        parameters = parameters or self._parameters
        gradients = torch.autograd.grad(loss, parameters, gradient, materialize_grads=True)
        torch._foreach_copy_([self._gradient_views[p] for p in parameters], gradients)

    def gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Where a caller that works out the gradients of these parameters must write them."""
        return [self._gradient_views[parameter] for parameter in parameters]

    def step(self, lr: Tensor, skip: Tensor | None = None) -> Tensor:
        """Takes one step on the team's mean gradient, unless `skip` is 1. Gives the norm before clipping."""
        if self._team.size > 1:
            self._gradients.copy_(self._team.mean(self._gradients))
        norm = self._gradients.dot(self._gradients).sqrt_()
        excess = None if self._max_grad_norm is None else (norm / self._max_grad_norm).clamp_(min=1)
        state = self._state
        state["steps"].add_(self._one if skip is None else self._one - skip)
        torch._fused_adam_(
            [self._values],
            [self._gradients],
            [state["first_moments"]],
            [state["second_moments"]],
            [],
            [state["steps"]],
            lr=lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0,
            eps=self._epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=excess,
            found_inf=skip,
        )
        if self._values.is_cpu and state["steps"].item() % _FLUSH_INTERVAL == 0:
            for moments in (state["first_moments"], state["second_moments"]):
                moments.masked_fill_(moments.abs() < _NEGLIGIBLE, 0)
        return norm

    def state(self) -> State:
        return dict(on_host(self._state))

    def load(self, state: State) -> None:
        """An empty state leaves it as it is."""
        for name, array in state.items():
            self._state[name].copy_(torch.tensor(array))
