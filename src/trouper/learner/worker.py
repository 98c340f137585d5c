"""What the runner may ask of a learner, and how one is built. The runner imports this module, and so no torch."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from trouper.arrays import State, Tree
from trouper.devices.settings import Place
from trouper.envs.calls import EnvCall
from trouper.experience import Kept, Report, Upcoming
from trouper.learner.plan import LearnerPlan
from trouper.replay.messages import Feedback
from trouper.weights import Weights


class LearnerWorker(Protocol):
    """A `Learner`, a `MultiAgentLearner` that has one for each policy, or several of either as `LocalLearners`."""

    def learn(self, upcoming: Sequence[Upcoming], *given: Any) -> tuple[Report, Weights]: ...

    def feedback(self) -> Feedback | None: ...

    def weights(self) -> Weights: ...

    def state(self) -> State: ...

    def load(self, state: State, weights: Weights) -> list[str]: ...

    def warm_start(self, weights: Weights, algorithm: State | None) -> None: ...

    def listen(self, address: str, folder: str | None) -> Place | None: ...

    def meet(self, place: Place) -> None: ...

    def digest(self) -> str: ...


class SingleAgentWorker(LearnerWorker, Protocol):
    """What only the learner of a single agent does: it can host shards, and a replay on its device."""

    def keep(self, index: int, weights: Weights, learned: int, calls: Sequence[EnvCall]) -> tuple[Kept, None]: ...

    def call_residents(self, method: Callable[..., Any], *args: Any) -> Any: ...

    def seal_replay(self) -> tuple[Tree | None, int]: ...

    def load_segment(self, segment: Tree) -> None: ...


def new_learner(plan: LearnerPlan) -> LearnerWorker:
    from trouper.learner.learner import Learner
    from trouper.learner.multi_agent import MultiAgentLearner

    return MultiAgentLearner(plan) if plan.setup.agent_spec else Learner(plan)


def new_local_learners(plan: LearnerPlan) -> LearnerWorker:
    from trouper.learner.local import LocalLearners

    return LocalLearners(plan)
