"""An env's objects are saved as plain data, and come back in a new env as they were."""

import array
import dataclasses
import datetime
import enum
import itertools
import multiprocessing
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pygame
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trouper.envs.state.saver import StateSaver

Point = namedtuple("Point", "x y")
Phase = enum.Enum("Phase", "EASY HARD")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: int


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def easy(self):
        return "easy"

    def hard(self):
        return "hard"


def round_trip(build, change):
    """The changed original, a new one with its state, the bytes that took, and what was lost."""
    savers = [StateSaver(env) for env in (build(), build())]
    for saver in savers:
        saver.mark({})
    change(savers[0]._env)
    savers[1].load(data := savers[0].save().data)
    return savers[0]._env, savers[1]._env, data.nbytes, savers[1].lost()


def restored(value):
    _, new, _, lost = round_trip(lambda: Holder(x=None), lambda env: setattr(env, "x", value))
    assert lost == []
    return new.x


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.binary(max_size=4)
KEYS = st.integers() | st.text(max_size=3) | st.tuples(st.integers(), st.booleans())
NESTS = st.recursive(ATOMS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner))


@given(NESTS, NESTS)
def test_any_nest_of_builtins_replaces_any_other(before, after):
    _, new, _, lost = round_trip(lambda: Holder(x=[before]), lambda env: env.x.__setitem__(0, after))
    assert (repr(new.x), lost) == (repr([after]), [])


@pytest.mark.parametrize(
    "value",
    [
        *(Point(1, [2]), Phase.HARD, Frozen(3), {Frozen(1): {Frozen(2)}}, frozenset({(1, 2)}), SimpleNamespace(a=[1])),
        *(deque([1, 2], maxlen=2), Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), range(1, 9, 2)),
        *(np.float32(0.1), np.int8(-3), np.bool_(True), np.datetime64("2020-01-02"), np.str_("x"), 2j, b"x" * 2000),
        *(np.arange(6).reshape(2, 3).T, np.array([[1], "a"], object), np.zeros(2, [("a", "f4")]), np.zeros((0, 2))),
        *(bytearray(b"ab"), array.array("d", [1.5]), Decimal("1.10"), Path("a/b"), datetime.timedelta(1, 2, 3)),
        *(datetime.datetime(2020, 1, 2, 3), torch.tensor([1.5], dtype=torch.bfloat16), torch.tensor(2), Holder),
        *(datetime.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")), datetime.date(2020, 1, 2)),
        *(pd.Timestamp("2020-01-02 00:00:00.000000001", tz="Europe/Berlin"), datetime.time(1, tzinfo=datetime.UTC)),
        *(pygame.Vector2(1.5, 2), pygame.Rect(1, 2, 3, 4), np.cos),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_kind_of_plain_data_comes_back_with_its_type(value):
    assert (type(new := restored(value)), repr(new)) == (type(value), repr(value))


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: np.random.default_rng(1), lambda own: own.random() + own.spawn(1)[0].random()),
        (lambda: np.random.Generator(np.random.Philox(1)), lambda own: own.normal()),
        (lambda: np.random.RandomState(1), lambda own: own.normal()),
        (lambda: random.Random(1), lambda own: own.gauss()),
        (lambda: torch.Generator().manual_seed(1), lambda own: torch.rand(1, generator=own).item()),
    ],
)
def test_a_generator_goes_on_where_it_was(make, draw, is_new):
    def change(env):
        env.x = make() if is_new else env.x
        draw(env.x)

    old, new, _, _ = round_trip(lambda: Holder(x=make()), change)
    assert draw(new.x) == draw(old.x) != draw(make())


def test_objects_that_were_shared_stay_shared_even_in_a_cycle_or_a_long_chain():
    def change(env):
        env.first = env.second = Holder(owner=env, counts=env.counts)
        env.head = env.counts[:2]
        for _ in range(5000):
            env.chain = Holder(next=env.chain)
        env.phase = env.hard
        del env.gone

    _, new, _, lost = round_trip(lambda: Holder(counts=np.zeros(4), chain=None, gone=1), change)
    new.head += 1
    assert (new.first is new.second, new.first.owner is new, new.first.counts.tolist()) == (True, True, [1, 1, 0, 0])
    assert (new.phase.__self__ is new, new.phase(), hasattr(new, "gone"), lost) == (True, "hard", False, [])


def test_a_closure_and_a_network_that_learns_are_restored_in_place():
    def build():
        count = 0

        def tick():
            nonlocal count
            return (count := count + 1)

        torch.manual_seed(0)
        return Holder(tick=tick, model=(model := torch.nn.Linear(2, 1)), adam=torch.optim.Adam(model.parameters()))

    def learn(env):
        env.adam.zero_grad()
        (env.tick() * env.model(torch.ones(2))).backward()
        env.adam.step()
        return env.model.weight.tolist()

    old, new, _, lost = round_trip(build, learn)
    assert (learn(new), lost) == (learn(old), [])


@pytest.mark.parametrize(
    "table",
    [
        lambda: np.arange(10**6),
        lambda: torch.arange(10**6),
        lambda: [(i, str(i)) for i in range(50_000)],
        lambda: {i: [i] for i in range(50_000)},
        lambda: "abc" * 10**5,
        lambda: pd.DataFrame({"a": np.arange(10**5), "b": "text"}),
        lambda: [np.full(10**4, i) for i in range(20)],
    ],
)
def test_a_table_that_has_not_changed_is_not_copied(table):
    def change(env):
        env.splits = {"train": env.table}
        env.window = np.lib.stride_tricks.sliding_window_view(env.table, 9)[5:] if type(env.table) is np.ndarray else 0

    old, new, size, lost = round_trip(lambda: Holder(table=table()), change)
    assert (size < 1000, new.splits["train"] is new.table, lost) == (True, True, [])
    assert np.array_equal(new.window, old.window)


@pytest.mark.parametrize("table", [lambda: np.arange(10**5), lambda: list(range(10**5))])
def test_a_table_that_is_shuffled_in_place_is_saved(table):
    old, new, _, _ = round_trip(lambda: Holder(table=table()), lambda env: np.random.default_rng(0).shuffle(env.table))
    assert list(new.table) == list(old.table) != list(table())


def test_a_number_that_belongs_to_the_process_is_left_alone():
    handles = itertools.count()
    _, new, _, _ = round_trip(lambda: Holder(client=next(handles), level=0), lambda env: setattr(env, "level", 1.0))
    assert repr((new.client, new.level)) == "(1, 1.0)"


def test_what_cannot_be_restored_is_named_and_the_rest_is_restored():
    def build():
        return Holder(cycle=itertools.cycle("ab"), lock=threading.Lock(), frame=pd.DataFrame({"a": [1]}), both={"n": 0})

    def change(env):
        env.frame.loc[0, "a"] = 2
        env.epoch, env.lock, env.both["n"], env.call = iter([1]), threading.Lock(), 1, print

    _, new, _, lost = round_trip(build, change)
    assert new.both == {"n": 1}
    assert [name.split()[0] for name in lost] == ["env.cycle", "env.frame", "env.epoch", "env.call"]


@pytest.mark.parametrize("make", [lambda: multiprocessing.Value("i"), lambda: multiprocessing.RawValue("d")])
def test_a_shared_number_is_named_too(make):
    assert round_trip(lambda: Holder(level=make()), lambda env: None)[3][0].startswith("env.level")


@pytest.mark.parametrize("value", [Path.unlink, Path("x").unlink, threading.Timer, itertools.count()])
def test_a_checkpoint_cannot_hand_an_env_a_librarys_function_or_object(value):
    _, new, _, lost = round_trip(lambda: Holder(x=None), lambda env: setattr(env, "x", [value]))
    assert (new.x, len(lost)) == (None, 1)
