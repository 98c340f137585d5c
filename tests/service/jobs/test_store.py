"""One contract, which both stores keep."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from trouper.errors import JobError, ServerFull
from trouper.service.jobs import store as store_module
from trouper.service.jobs.backend import Write
from trouper.service.jobs.errors import Fenced, NoSuchJob, RequestReused, WrongState
from trouper.service.jobs.grants import Demand, Grant
from trouper.service.jobs.housekeeping import delete_expired
from trouper.service.jobs.outputs import Commit, StoredFile
from trouper.service.jobs.record import Record, State
from trouper.service.jobs.scheduler import Explainer, read_situation
from trouper.service.jobs.store import StatusUpdate, Store
from trouper.service.scheduling.planner import plan
from trouper.service.scheduling.stock import Stock
from trouper.service.users.audit import Change

GRANT = Grant(pool="here", cpus=1)
DELETION = Change(user="admin", action="deleted job", target="a job")


def add(store, job_id, most=1000, **fields):
    return store.add(Record(id=job_id, **fields), f"text of {job_id}", most)


def claim(store, job_id, seconds=60, seen=None):
    rule = partial(Record.claimed, server="server", seconds=seconds, grant=GRANT)
    return store.allocate(seen or store.running(), {job_id: rule})[0]


def unchanged(job, now):
    return job


def commit(key):
    return Commit(files={"job.yaml": StoredFile(key=key, size=1, sha256="0")})


def test_a_job_is_there_for_another_server(store, backend):
    add(store, "a", name="x'; DROP TABLE cells; --\u00e9*")
    other = Store(backend())
    assert (other.get("a").state, other.text("a")) == (State.QUEUED, "text of a")
    assert [job.id for job in other.page([], "x'; DROP TABLE cells; --\u00e9*", None, 5)[0]] == ["a"]
    for absent in ("b", "", "*", "../a", "a\0"):
        with pytest.raises(NoSuchJob):
            other.get(absent)


def test_fifty_submissions_at_once_with_one_request_id_make_one_job(backend):
    stores = [Store(backend()) for _ in range(5)]
    with ThreadPoolExecutor(50) as pool:
        ids = set(pool.map(lambda i: add(stores[i % 5], f"j{i}", request_id="r", digest="d").id, range(50)))
    assert len(ids) == sum(stores[0].counts().values()) == 1
    with pytest.raises(RequestReused):
        add(stores[0], "other", request_id="r", digest="another")


def test_submissions_at_once_never_pass_the_queues_limit(backend):
    stores = [Store(backend()) for _ in range(4)]

    def submit(i):
        with suppress(ServerFull):
            return add(stores[i % 4], f"j{i}", most=7).number

    with ThreadPoolExecutor(20) as pool:
        assert sorted(filter(None, pool.map(submit, range(20)))) == [1, 2, 3, 4, 5, 6, 7]


def test_the_queue_is_by_priority_and_then_age(store):
    for job_id, priority in zip("abcde", (0, -1000, 1000, 0, 1), strict=True):
        add(store, job_id, priority=priority)
    store.change("a", Record.paused)
    assert [job.id for job in store.queue()] == ["c", "e", "d", "b"]
    store.change("a", Record.resumed)
    assert [job.id for job in store.queue()] == ["c", "e", "a", "d", "b"]


def test_pages_hold_each_job_once_while_jobs_come_and_go(store):
    for i in range(11):
        add(store, f"j{i}", name="odd" if i % 2 else "even")
    for job_id, rule in (("j9", Record.paused), ("j3", Record.cancelled), ("j4", Record.cancelled)):
        store.change(job_id, rule)
    first, before = store.page([], "", None, 4)
    add(store, "late")
    store.delete("j9", DELETION)
    rest, end = store.page([], "", before, 7)
    assert ([job.id for job in first + rest], end) == ([f"j{i}" for i in range(10, -1, -1)], 0)
    assert [job.id for job in store.page([State.CANCELLED, State.PAUSED], "", None, 9)[0]] == ["j4", "j3"]
    assert [job.id for job in store.page([State.QUEUED], "odd", None, 9)[0]] == ["j7", "j5", "j1"]


def test_one_of_many_servers_wins_a_job_and_none_claims_on_stale_counts(backend):
    stores = [Store(backend()) for _ in range(8)]
    add(stores[0], "a"), add(stores[0], "b")
    seen = stores[0].running()

    def race(store):
        with suppress(Fenced):
            return claim(store, "a")

    with ThreadPoolExecutor(8) as pool:
        assert [job.attempts for job in pool.map(race, stores) if job] == [1]
    with pytest.raises(Fenced):
        claim(stores[0], "b", seen=seen)


def test_an_attempt_that_wakes_late_can_commit_nothing(store):
    add(store, "a")
    claim(store, "a", seconds=0.01)
    time.sleep(0.02)
    late = StatusUpdate(rows=[{"env_steps": 9}], lines=[(1, "late")], commit=commit("late"))

    def require_fenced():
        before = store.get("a"), store.commit("a"), store.events("a", 0), store.lines("a", 0)
        with pytest.raises(Fenced):
            store.report("a", 1, late, lambda job, now: job.finished(now, State.SUCCEEDED))
        assert (store.get("a"), store.commit("a"), store.events("a", 0), store.lines("a", 0)) == before

    require_fenced()
    store.change("a", lambda job, now: job.lost(now, "gone", retries=1))
    require_fenced()
    assert claim(store, "a").lease.token == 2
    store.report("a", 2, StatusUpdate(commit=commit("sound")), unchanged)
    require_fenced()
    assert store.commit("a").keys == {"sound"}


def test_a_job_fails_after_its_retries_and_a_resume_gives_it_more(store):
    add(store, "a")
    states = []
    for _ in range(3):
        claim(store, "a")
        states.append(store.change("a", lambda job, now: job.lost(now, "gone", retries=2)).state)
    assert states == [State.QUEUED, State.QUEUED, State.FAILED]
    job = store.change("a", Record.resumed)
    assert (job.state, job.losses, job.ended, claim(store, "a").lease.token) == (State.QUEUED, 0, None, 4)


@pytest.mark.parametrize(
    ("requests", "then"),
    [("paused", "PAUSED"), ("cancelled", "CANCELLED"), ("paused cancelled", "CANCELLED"), ("paused resumed", "QUEUED")],
)
def test_a_running_job_stops_in_the_state_that_was_asked_for_even_if_its_runner_dies(store, requests, then):
    add(store, "a")
    claim(store, "a")
    for request in requests.split():
        assert store.change("a", getattr(Record, request)).state == State.RUNNING
    assert store.change("a", lambda job, now: job.lost(now, "gone", retries=0)).state == then


def test_a_stop_is_not_blamed_for_the_steps_that_an_earlier_runner_lost(store):
    add(store, "a")
    claim(store, "a")
    update = StatusUpdate({"env_steps": 300}, commit=Commit(summary={"env_steps": 100}))
    store.report("a", 1, update, lambda job, now: job.lost(now, "its server died", retries=5))
    claim(store, "a")
    store.change("a", Record.paused)
    job = store.change("a", lambda job, now: job.lost(now, "it ended by signal 15", retries=5))
    assert (job.state, job.reason, job.progress) == ("PAUSED", "", {"env_steps": 100})


def test_a_runner_that_is_lost_while_it_stops_leaves_a_reason_if_training_was_lost(store):
    for job_id, saved in (("a", 100), ("b", 300)):
        add(store, job_id)
        claim(store, job_id)
        store.report(
            job_id, 1, StatusUpdate({"env_steps": 300}, commit=Commit(summary={"env_steps": saved})), Record.paused
        )
        store.change(job_id, lambda job, now: job.lost(now, "its server died", retries=5))
    expected = "it was not saved at step 300, because its server died; its last checkpoint is at step 100"
    assert [(store.get(job_id).state, store.get(job_id).reason) for job_id in "ab"] == [
        ("PAUSED", expected),
        ("PAUSED", ""),
    ]


def test_news_that_is_stored_twice_counts_once_and_old_lines_are_dropped(store, monkeypatch):
    monkeypatch.setattr(store_module, "KEPT_LINES", 3)
    add(store, "a")
    claim(store, "a")
    for steps, numbers in (((1, 2), (1, 2)), ((1, 2, 3), (1, 2, 3)), ((2, 4), (4, 5))):
        update = StatusUpdate(rows=[{"env_steps": step} for step in steps], lines=[(n, "same") for n in numbers])
        store.report("a", 1, update, unchanged)
    events = store.events("a", 0)
    assert [event.sequence for event in events] == [1, 2, 3, 4, 5, 6]
    assert [event.state or event.row["env_steps"] for event in events] == ["QUEUED", "RUNNING", 1, 2, 3, 4]
    assert [line.sequence for line in store.lines("a", 0)] == [3, 4, 5]


def test_deleting_a_job_leaves_only_a_note_to_remove_its_files(store):
    add(store, "a", request_id="r", name="n")
    with pytest.raises(WrongState):
        store.delete("a", DELETION)
    store.change("a", Record.cancelled)
    store.delete("a", DELETION)
    assert (store.page([], "n", None, 5), sum(store.counts().values())) == (([], 0), 0)
    assert add(store, "b", request_id="r").id == "b"
    removed = []
    store.empty_trash(removed.append), store.empty_trash(removed.append)
    assert (removed, store.events("a", 0)) == (["a"], [])


def test_a_store_of_a_later_format_is_refused(backend):
    backend().write(Write(cells={"format": "3"}))
    with pytest.raises(JobError, match=r"format version 3.*upgrade"):
        Store(backend())


def test_an_allocation_is_stored_whole_or_not_at_all(store):
    add(store, "a"), add(store, "b")
    store.change("b", Record.cancelled)
    rule = partial(Record.claimed, server="server", seconds=60, grant=GRANT)
    with pytest.raises(Fenced):
        store.allocate(store.running(), {"a": rule, "b": rule})
    assert store.get("a").state == State.QUEUED


def test_the_queue_shows_what_another_server_has_changed(store, backend):
    add(store, "a")
    assert store.queue()[0].losses == 0
    other = Store(backend())
    claim(other, "a")
    other.change("a", lambda job, now: job.lost(now, "gone", retries=5))
    assert store.queue()[0].losses == 1


def test_each_user_has_a_part_of_the_queue_request_ids_and_a_list_of_their_own(store):
    add(store, "a", most=1, owner="ada", request_id="r", digest="one", name="n")
    add(store, "b", most=1, owner="bo", request_id="r", digest="another", name="n")
    with pytest.raises(ServerFull, match="1 jobs for ada"):
        add(store, "c", most=1, owner="ada")
    for name in ("", "n"):
        assert [job.id for job in store.page([], name, None, 5, "Bo")[0]] == ["b"]


def test_a_users_storage_follows_commits_and_deletions(store):
    for job_id in "ab":
        add(store, job_id, owner="ada", code_bytes=10)
        claim(store, job_id)
    for _ in range(2):
        store.report("a", 1, StatusUpdate(commit=commit("file")), unchanged)
    assert store.usage(["ada"])["ada"].stored_bytes == 21
    store.change("a", lambda job, now: job.finished(now, State.SUCCEEDED))
    store.delete("a", DELETION)
    assert [usage.stored_bytes for usage in store.usage(["ada", "bo"]).values()] == [10, 0]


def test_a_suspension_costs_no_retry_even_if_its_runner_dies_and_a_pause_overrides_it(store):
    suspend = partial(Record.suspended, token=1, why="for job b")
    for job_id in "ab":
        add(store, job_id), claim(store, job_id), store.change(job_id, suspend)
    job = store.change("a", lambda job, now: job.lost(now, "gone", retries=0))
    assert (job.state, job.losses, job.reason) == (State.QUEUED, 0, "it was suspended for job b")
    assert [note.text for note in store.history("a")] == [
        "submitted by admin",
        "started on 1 CPU",
        "suspended for job b",
        "queued again at step 0",
    ]
    store.change("b", Record.paused)
    job = store.change("b", Record.stopped)
    assert (job.state, job.reason) == (State.PAUSED, "")


def test_finished_jobs_expire_unless_another_job_continues_from_them(store):
    for job_id, age in (("old", 100), ("parent", 100), ("new", 10)):
        add(store, job_id)
        store.change(job_id, lambda job, now, age=age: job.finished(now - age, State.SUCCEEDED))
    add(store, "child", parent="parent"), store.change("child", Record.paused)
    delete_expired(store, 50)
    assert [job.id for job in store.page([], "", None, 9)[0]] == ["child", "new", "parent"]
    assert str(store.audit.page(None, 1)[0]) == "(server) deleted job old: it had been finished for 50s"


def test_servers_with_pools_of_their_own_each_say_once_why_a_job_waits(store):
    add(store, "a", demand=Demand(least_gpus=1))
    servers = {name: Explainer(store) for name in ("first", "second")}
    for name, explainer in [*servers.items()] * 5:
        situation = read_situation(store, Stock(name, cpus=1), store.running())
        explainer.explain(situation, plan(situation).reasons)
    assert len(store.events("a", 0)) == 3
