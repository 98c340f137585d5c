"""Bringing a round's fragments to a learner's device, early where it can."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from trouper.arrays import is_tensor, mapped
from trouper.batches.trajectories import Trajectories
from trouper.devices.base import Device
from trouper.experience import Elsewhere, Fragment, Kept, Part, Upcoming, overlapping, share_out
from trouper.learner.plan import LearnerPlan


@dataclass(frozen=True)
class Portion:
    """One learner's part of a round."""

    pieces: list[tuple[int, Trajectories]]  # of each fragment that has some of its envs, with the shard
    within: range  # its envs, among those pieces'
    envs: range  # and among the round's
    all_envs: int
    counted: list[Fragment]  # those that begin among its envs, which it reports on

    def steps(self) -> Trajectories:
        """Joins the pieces, and lets go of them, so that the round is in memory only once."""
        joined = Trajectories.join([piece for _, piece in self.pieces])
        self.pieces.clear()
        return joined.some_envs(self.within.start, self.within.stop)


class Intake:
    def __init__(self, plan: LearnerPlan, device: Device, leaves: Collection[str] | None) -> None:
        """Only these `leaves` of the observations are uploaded, or else all."""
        self._plan, self._device, self._leaves = plan, device, leaves
        self._staged: dict[Kept, tuple[Fragment, Trajectories]] = {}

    def stage(self, fragment: Fragment) -> Kept:
        if (name := Kept(fragment.shard, fragment.number)) not in self._staged:
            self._staged[name] = _outline(fragment), Trajectories.of(fragment, self._device, self._leaves)
        return name

    def stage_while_busy(self, upcoming: Sequence[Upcoming]) -> None:
        """Uploads the next round's fragments as they arrive, for as long as the device works on this one."""
        waiting = list(upcoming)
        while waiting and self._device.busy():
            if (arrived := (first := waiting.pop(0)).poll()) is None:
                waiting.append(first)
            elif isinstance(arrived, Fragment):
                self.stage(arrived)

    def _fragment(self, part: Fragment | Kept) -> Fragment:
        return self._staged[part][0] if isinstance(part, Kept) else part

    def take(self, parts: Sequence[Part]) -> Portion:
        plan = self._plan
        sizes = [part.envs if isinstance(part, Elsewhere) else len(self._fragment(part).memory) for part in parts]
        envs = share_out(sum(sizes), plan.learners, plan.unit)[plan.rank]
        pieces, counted, skipped = [], [], 0
        for part, first, needed in zip(parts, accumulate(sizes, initial=0), overlapping(sizes, envs), strict=False):
            if isinstance(part, Elsewhere) or not needed:
                continue
            fragment, piece = self._staged.pop(part if isinstance(part, Kept) else self.stage(part))
            pieces.append((fragment.shard, piece))
            if first in envs:
                counted.append(fragment)
            else:
                skipped = envs.start - first
        return Portion(pieces, range(skipped, skipped + len(envs)), envs, sum(sizes), counted)


def _outline(fragment: Fragment) -> Fragment:
    """Of a resident shard's observations it keeps the first row, which is all that is read from the fragment later."""
    first = mapped(lambda x: x[:1].clone() if is_tensor(x) else x, fragment.observations)
    return replace(fragment, observations=first, final_observations={})
