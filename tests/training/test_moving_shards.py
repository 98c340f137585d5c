from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import KUHN, replay_job, rows, small_job, timeless_rows, toy, train

from trouper.api import training
from trouper.runtime.base import Node
from trouper.runtime.inline import InlineRuntime
from trouper.spec.draft import Draft
from trouper.spec.job import changed
from trouper.telemetry.observer import Observer
from trouper.training import mover
from trouper.training.allowance import Allowance, Footprint
from trouper.training.hardware import Capacity
from trouper.training.placement import place
from trouper.training.spreading import Seat, merges, moves

LEARNER, FIRST, SECOND = Seat("a", True), Seat("a", True, (0,)), Seat("a", True, (1,))


@pytest.mark.parametrize(
    ("seats", "nodes", "more", "expected"),
    [
        ([LEARNER, FIRST, SECOND], [Node("a", 2, 0.5), Node("b", 2, 2)], 0, [(0,)]),
        ([LEARNER, FIRST, SECOND], [Node("a", 4, 1), Node("b", 2, 2)], 5, []),  # It has room where it is.
        ([LEARNER, FIRST, SECOND], [Node("a", 2, 0.5), Node("b", 2, 0.5)], 0, []),  # Another job came first.
        ([LEARNER, Seat("a", False, (0, 1))], [Node("a", 8, 0), Node("b", 2, 2)], 0, [(0, 1)]),  # after a loss
        ([LEARNER, Seat("a", True, (0, 1, 2, 3, 4, 5))], [Node("a", 2, 0), Node("b", 8, 8)], 2, [(3, 4), (2, 5)]),
        ([LEARNER, Seat("a", True, (0, 1, 2, 3))], [Node("a", 2, 0), Node("b", 8, 8)], 0, []),  # `actors: 1`
    ],
)
def test_shards_move_only_to_where_they_get_more_cpu(seats, nodes, more, expected):
    assert moves(seats, nodes, more) == [Seat("b", True, shards) for shards in expected]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(1, 4), st.integers(1, 9), st.integers(0, 9))
def test_moves_fit_take_each_shard_once_and_then_stop(sizes, old_cpus, new_cpus, more):
    numbers = count()
    seats = [LEARNER, *(Seat("a", True, tuple(next(numbers) for _ in range(size))) for size in sizes)]
    new = moves(seats, [Node("a", old_cpus, 0), Node("b", new_cpus, new_cpus)], more)
    taken = [shard for seat in new for shard in seat.shards]
    left = [replace(seat, shards=tuple(set(seat.shards) - set(taken))) for seat in seats[1:]]
    actors = [seat for seat in left if seat.shards] + new
    assert len(set(taken)) == len(taken)
    assert all(seat.shards for seat in new)
    assert len(new) <= new_cpus
    assert 0 <= (added := len(actors) - len(sizes)) <= more
    assert (
        moves([LEARNER, *actors], [Node("a", old_cpus, 0), Node("b", new_cpus, new_cpus - len(new))], more - added)
        == []
    )


@pytest.fixture
def growing(monkeypatch):
    """The one process passes for a node that gains a CPU every few rounds. tests/deployed has real ones."""

    def start():
        looks = count()
        monkeypatch.setattr(mover, "_LOOK_SECONDS", -1)
        monkeypatch.setattr(InlineRuntime, "nodes", lambda _: [Node("", cpus := 2 + next(looks) // 3, cpus)])
        monkeypatch.setattr(training, "place", lambda *given: replace(place(*given), most_actors=3))

    return start


JOBS = [
    small_job(toy("Wanderer"), 4, steps=1200, evaluation={"every_steps": 300, "episodes": 1}),
    small_job(toy("Curriculum", module="user_envs"), 4, steps=1200),
    small_job("CartPole-v1", 4, steps=1200, algorithm="impala", rollout={"lag": 2}),
    replay_job("dqn", "CartPole-v1", {"updates_per_step": 0.1}, shards=4, steps=1200, replay={"prioritized": True}),
    small_job(KUHN, 4, steps=1200, league={"scheme": "alphastar", "snapshot_every_steps": 200}),
]


@pytest.mark.parametrize("job", JOBS)
def test_moved_shards_give_the_same_weights_and_rows(job, growing):
    expected = train(job, "calm").weights_sha256
    growing()
    result = train(job)
    assert (result.weights_sha256, result.exact, result.restarts) == (expected, True, 0)
    assert timeless_rows("run") == timeless_rows("calm")
    assert [event["shards"] for event in rows("run", "events") if event["event"] == "moved"] == [[2, 3], [1]]


def test_shards_that_cannot_be_rebuilt_exactly_stay_where_they_are(growing, caplog):
    job = small_job(toy("Wanderer", source="numpy"), 4, steps=1200)
    expected = train(job, "calm").weights_sha256
    growing()
    result = train(job)
    assert (result.weights_sha256, result.exact) == (expected, True)
    assert caplog.text.count("a move would change the result") == 1
    assert "moved" not in {event["event"] for event in rows("run", "events")}


def test_the_actors_that_end_are_those_on_a_leaving_node_and_those_with_the_fewest_shards():
    seats = [LEARNER, Seat("a", True, (0,), 0), Seat("a", True, (1, 2), 1), Seat("b", True, (3, 4, 5), 2)]
    assert merges(seats, 1) == {0: 1}
    assert merges(seats, 9) == {0: 2, 1: 2, 2: 2}
    assert merges(seats, 0, {"b"}) == {3: 0, 4: 1, 5: 0}
    assert merges(seats, 0) == merges(seats, 0, {"a", "b"}) == {}


class Scheduler(Observer):
    """Changes a run's allowance every third round, and notes each footprint that follows."""

    def __init__(self, *cpus):
        self.allowance, self.footprints = Allowance(cpus[0]), []
        self._coming = [own for own in cpus for _ in range(3)]

    def progress(self, progress):
        self.footprints += [self.allowance.footprint] * (self.allowance.footprint not in self.footprints[-1:])
        self.allowance.cpus = self._coming.pop(0) if self._coming else self.allowance.cpus

    def train(self, job):
        launch = training.Launch(progress=False, observer=self, allowance=self.allowance)
        return training.train_draft(Draft.of(job), "run", launch)


@pytest.fixture
def elastic(monkeypatch):
    """The one process passes for a Ray with four actors."""

    def with_actors(plan, capacity):
        return place(replace(plan, job=changed(plan.job, "resources", actors=4)), replace(capacity, cpus=9))

    def start():
        monkeypatch.setattr(mover, "_LOOK_SECONDS", -1)
        monkeypatch.setattr(InlineRuntime, "nodes", lambda _: [Node("", 9, 9)])
        monkeypatch.setattr(training, "place", with_actors)
        monkeypatch.setattr(Capacity, "here", lambda job: Capacity(9, 0, is_shared=True))

    return start


@pytest.mark.parametrize("job", JOBS)
def test_a_run_that_shrinks_and_grows_with_its_allowance_gives_the_same_weights_and_rows(job, elastic):
    expected = train(job, "calm").weights_sha256
    elastic()
    result = (scheduler := Scheduler(3, None, 1, 4, 3)).train(job)
    assert (result.weights_sha256, result.exact, result.restarts) == (expected, True, 0)
    assert timeless_rows("run") == timeless_rows("calm")
    assert scheduler.footprints == [Footprint(3, 2, 5), *(Footprint(cpus, 2, 5, True) for cpus in (3, 5, 2, 4, 3))]


def test_a_run_whose_shards_cannot_be_rebuilt_says_so_and_keeps_its_actors(elastic):
    job = small_job(toy("Wanderer", source="numpy"), 4, steps=1200)
    expected = train(job, "calm").weights_sha256
    elastic()
    result = (scheduler := Scheduler(None, 2)).train(job)
    assert (result.weights_sha256, result.exact) == (expected, True)
    reason = "the env draws from numpy's global generator rather than its own np_random"
    assert scheduler.footprints[1:] == [Footprint(5, 5, 5, True, reason)]
