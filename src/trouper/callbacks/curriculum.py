"""A curriculum that moves on to the next level at a score."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, validate_call

from trouper.callbacks.metrics import require_evaluation, unknown_metric
from trouper.callbacks.run import Run
from trouper.digests import digest_of
from trouper.settings import Count, Real


class Curriculum:
    """Calls an env's `method` with each of the `levels` in turn, and logs the level's index as `curriculum/level`.

    Args:
        levels: The method's arguments, from the easiest to the hardest.
        score: What the metric must reach to pass a level: one number, or one for each level.
        method: The name of the env's method.
        metric: One of the run's. An evaluation's, such as `eval_return`, is judged at each evaluation.
        episodes: How many of the latest training episodes, all from this level, any other metric is a mean over.
        stop: Whether to stop the run once the last level has been passed.
    """

    @validate_call
    def __init__(
        self,
        levels: Annotated[list[Any], Field(min_length=1)],
        score: Real | list[Real],
        method: str = "set_level",
        metric: str = "episode_return",
        episodes: Count = 100,
        stop: bool = False,
    ) -> None:
        self.levels, self.method, self.metric, self.episodes, self.stop = levels, method, metric, episodes, stop
        self.scores = list(score) if isinstance(score, Sequence) else [score] * len(levels)
        if len(self.scores) not in (len(levels), len(levels) - (not stop)):
            raise ValueError(f"it has {len(levels)} levels and {len(self.scores)} scores; give one score, or one each")
        self.level = 0  # an index into `levels`
        self._set_for_round = 0  # the last round that was played at the level before
        self._episodes_seen = 0
        self._episodes_to_skip = 0  # that may have begun at the level before
        self._window: list[tuple[int, float]] = []  # each recent round's number of episodes, and its score
        self._has_seen_metric = False

    def on_start(self, run: Run) -> None:
        require_evaluation(run, self.metric)
        self.level, self._episodes_seen, self._has_seen_metric = 0, run.episodes, False
        self._set_level(run)

    def on_round(self, run: Run) -> None:
        count, self._episodes_seen = run.episodes - self._episodes_seen, run.episodes
        if self._episodes_to_skip > 0:
            self._episodes_to_skip -= count if run.rounds > self._set_for_round else 0
        elif count and not self.metric.startswith("eval_"):
            self._add(run, count)
        run.log("curriculum/level", self.level)

    def on_evaluation(self, run: Run) -> None:
        if self.metric.startswith("eval_") and run.rounds > self._set_for_round:
            self._judge(run, self._read(run, is_overdue=True))
            run.log("curriculum/level", self.level)

    def state_dict(self) -> dict[str, Any]:
        changing = {name: value for name, value in vars(self).items() if name == "level" or name.startswith("_")}
        return {"changing": changing, "levels": self._digest_up_to(self.level)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["levels"] != self._digest_up_to(reached := state["changing"]["level"]):
            raise ValueError(f"the run has reached levels[{reached}], so only the levels after that can be changed")
        vars(self).update(state["changing"])

    def _digest_up_to(self, level: int) -> str:
        return digest_of(self.levels[: level + 1]).hash

    def _add(self, run: Run, count: int) -> None:
        """The run's own `episode_return` would mix in episodes of the level before."""
        if self.metric == "episode_return":
            score: float | None = sum(run.returns) / len(run.returns)
        else:
            score = self._read(run, is_overdue=run.episodes > 10 * self.episodes)
        if score is None:
            return
        window = self._window = [*self._window, (count, score)]
        total = sum(count for count, _ in window)
        while total - window[0][0] >= self.episodes:
            total -= window.pop(0)[0]
        if total >= self.episodes:
            self._judge(run, sum(count * score for count, score in window) / total)

    def _read(self, run: Run, is_overdue: bool) -> float | None:
        score: float | None = run.metrics.get(self.metric)
        self._has_seen_metric |= score is not None
        if is_overdue and not self._has_seen_metric:
            raise unknown_metric(run, self.metric)
        return score

    def _judge(self, run: Run, score: float | None) -> None:
        if score is None or self.level >= len(self.scores) or score < self.scores[self.level]:
            return
        if self.level + 1 < len(self.levels):
            self.level += 1
            self._set_level(run)
        elif self.stop:
            run.stop("curriculum")

    def _set_level(self, run: Run) -> None:
        run.call_envs(self.method, self.levels[self.level])
        self._set_for_round = run.rounds + (run.job.rollout.lag if run.rounds else 0)
        self._episodes_to_skip, self._window = sum(run.job.rollout.sizes), []
