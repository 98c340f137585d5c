"""Running measures of how large an env's rewards and returns are. Their state is part of a model's weights."""

import torch
from torch import Tensor, nn

from trouper.devices.context import current
from trouper.networks.settings import LARGEST_REWARD_SIZE, LEAST_REWARD_PEAK, PENALTY_DOUBLINGS, RETURN_LIMIT

_HEADROOM = 2.0
_RARE_PENALTY = 10.0  # A negative return sets the scale only up to so many times a return's usual size.
_MOST_GAMMA = 0.999  # An undiscounted value has no bound at all.


def _team_maximum(values: Tensor) -> Tensor:
    """Gives the maximum of each element over the learners."""
    team = current().team
    own = values.new_zeros(team.size, *values.shape)
    own[team.rank] = values
    return team.sum(own).amax(0)


class RewardSize(nn.Module):
    """Its divisor is 1 for rewards of a usual size, and brings any others to the edge of the usual range."""

    totals: Tensor
    peak: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("totals", torch.zeros(2, dtype=torch.float64))  # the rewards' squares, and their number
        self.register_buffer("peak", torch.zeros((), dtype=torch.float64))

    def update(self, rewards: Tensor, valid: Tensor) -> None:
        sizes = torch.where(valid, rewards.double().abs(), 0)
        self.totals.add_(current().team.sum(torch.stack([sizes.square().sum(), valid.double().sum()])))
        self.peak.copy_(self.peak.maximum(_team_maximum(sizes.amax())))

    @property
    def divisor(self) -> Tensor:
        root_mean_square = (self.totals[0] / self.totals[1].clamp(min=1)).sqrt()
        if_small = torch.where(self.peak > 0, self.peak / LEAST_REWARD_PEAK, 1).clamp(max=1)
        return if_small * (root_mean_square / LARGEST_REWARD_SIZE).clamp(min=1)


class ReturnRange(nn.Module):
    """Bounds on the discounted returns, from the rewards so far.

    A return is a weighted mean of its last reward and of earlier ones divided by 1 - gamma, so the extremes of those
    bound it. While every episode has terminated, twice the extreme running return serves too, and is often closer.
    """

    extremes: Tensor
    endings: Tensor

    def __init__(self) -> None:
        super().__init__()
        # By the rewards and by the running returns: minus the lower bound, and the upper bound.
        self.register_buffer("extremes", torch.zeros(2, 2, dtype=torch.float64))
        self.register_buffer("endings", torch.zeros(2, dtype=torch.float64))  # terminated, and truncated

    def update(
        self,
        rewards: Tensor,
        returns: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        valid: Tensor,
        gamma: float,
    ) -> None:
        """It takes flat steps. `returns` are the running returns."""
        reaches = torch.where(terminated, rewards.double(), rewards.double() / (1 - gamma))
        values = torch.where(valid, torch.stack([reaches, _HEADROOM * returns.double()]), 0)
        extremes = torch.stack([-values.amin(1), values.amax(1)], 1)
        self.extremes.copy_(self.extremes.maximum(_team_maximum(extremes)))
        self.endings.add_(
            current().team.sum((torch.stack([terminated, truncated & ~terminated]) & valid).sum(1).double())
        )

    @property
    def bounds(self) -> Tensor:
        """The lower and the upper."""
        all_terminate = (self.endings[0] > 0) & (self.endings[1] == 0)
        negated_low, high = torch.where(all_terminate, self.extremes.amin(0), self.extremes[0])
        return torch.stack([-negated_low, high])


class ReturnBound(nn.Module):
    """Its divisor keeps discounted returns within ±`RETURN_LIMIT`, going by the largest running return so far.

    A rare, large penalty may lie below that range. A good policy avoids it, so if it set the scale, the values that
    matter would be too close together to learn.

    A value includes what would have followed a truncation. Over episodes of T steps, a running return reaches only
    1 - gamma^T of that, so it is scaled up. T is taken as the number of steps for each truncation.
    """

    peaks: Tensor
    totals: Tensor
    usual_size: Tensor
    divisor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("peaks", torch.zeros(2, dtype=torch.float64))  # the highest return, and minus the lowest
        # The numbers of steps, of truncations and of returns other than 0, and the sum of the logs of their sizes.
        self.register_buffer("totals", torch.zeros(4, dtype=torch.float64))
        self.register_buffer("usual_size", torch.zeros((), dtype=torch.float64))  # their highest geometric mean
        self.register_buffer("divisor", torch.ones((), dtype=torch.float64))

    def update(self, returns: Tensor, truncated: Tensor, valid: Tensor, gamma: float) -> None:
        """It takes flat steps. `returns` are the running returns."""
        returns = torch.where(valid, returns.double(), 0)
        self.peaks.copy_(self.peaks.maximum(_team_maximum(torch.stack([returns.amax(), -returns.amin()]))))
        counts = torch.stack([valid, truncated & valid, returns != 0]).sum(1).double()
        logs = torch.where(returns != 0, returns.abs(), 1).log().sum()
        self.totals.add_(current().team.sum(torch.cat([counts, logs[None]])))
        (steps, truncations, rewarded, log_sizes), (gain, loss) = self.totals, self.peaks
        self.usual_size.copy_(self.usual_size.maximum(torch.where(rewarded > 0, (log_sizes / rewarded).exp(), 0)))
        usual_loss = loss.minimum(_RARE_PENALTY * self.usual_size).maximum(loss / 2**PENALTY_DOUBLINGS)
        peak = gain.maximum(usual_loss)
        reached = 1 - min(gamma, _MOST_GAMMA) ** (steps.clamp(min=1) / truncations)
        self.divisor.copy_(torch.where(peak > 0, peak / (RETURN_LIMIT * reached), 1))
