"""How a learner joins the others of its job."""

from abc import ABC, abstractmethod

from trouper.devices.settings import Place
from trouper.devices.team import Distributed, Link
from trouper.learner.plan import LearnerPlan
from trouper.weights import Weights


class TeamMember(ABC):
    def __init__(self, plan: LearnerPlan) -> None:
        self._plan = plan

    @abstractmethod
    def use(self, link: Link) -> None: ...

    @abstractmethod
    def weights(self) -> Weights: ...

    def listen(self, address: str, folder: str | None) -> Place | None:
        """Takes the first step of joining learners in other processes. The first learner says where to `meet`."""
        self._link = Distributed(self._plan.rank, self._plan.learners, address, folder)
        self.use(self._link)
        return self._link.host_meeting() if self._plan.rank == 0 else None

    def meet(self, place: Place) -> None:
        self._link.meet(place, cuda=self._plan.device.name == "cuda")

    def digest(self) -> str:
        return self.weights().sha256()
