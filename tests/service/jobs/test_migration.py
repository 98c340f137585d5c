"""A store of format 1 is built here cell by cell. tests/released has those that the release wrote."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from trouper.service.jobs import migration
from trouper.service.jobs.backend import FIRST, Write
from trouper.service.jobs.errors import Outage
from trouper.service.jobs.record import State
from trouper.service.jobs.store import Store

JOBS = 25


@pytest.fixture
def old(backend, monkeypatch):
    monkeypatch.setattr(migration, "_JOBS_A_WRITE", 4)
    write = Write(cells={"format": "1", "number": str(JOBS)})
    for number in range(1, JOBS + 1):
        job_id, state = f"j{number}", "SUCCEEDED" if number % 5 else "QUEUED"
        job = {"id": job_id, "number": number, "state": state, "ended": 100 if number % 5 else None, "events": 1}
        write.cells[f"job/{job_id}"] = json.dumps(job)
        write.cells[f"text/{job_id}"] = "{env: CartPole-v1, continue_from: 'job:j1'}"
        write.cells[f"commit/{job_id}"] = json.dumps({"files": {"a": {"key": "a", "size": 10, "sha256": ""}}})
        write.added += [(name, -number, job_id) for name in ("jobs/any/", f"jobs/{state}/")]
        write.added += [("queue", number, job_id)] * (state == "QUEUED")
    backend().write(write)
    return backend


def require_whole(store):
    assert len(store.page([], "", None, 99, "admin")[0]) == JOBS
    assert [(job.id, job.parent) for job in store.queue()] == [(f"j{n}", "j1") for n in range(5, JOBS + 1, 5)]
    assert (store.count(State.QUEUED, "admin"), len(store.ended_before(200, FIRST))) == (5, 20)
    assert store.usage(["admin"])["admin"].stored_bytes == 10 * JOBS


def test_servers_that_start_together_migrate_each_job_once(old):
    with ThreadPoolExecutor(4) as pool:
        for store in pool.map(Store, [old() for _ in range(4)]):
            require_whole(store)


def test_a_migration_that_is_cut_short_goes_on_and_keeps_the_old_servers_out(old):
    dying, writes = old(), []

    def write(own, real=dying.write):
        if len(writes) == 3:
            raise Outage("the server has died")
        writes.append(own)
        return real(own)

    dying.write = write
    with pytest.raises(Outage):
        Store(dying)
    assert not old().write(Write({"format": "1"}, {"job/late": "{}"}))
    require_whole(Store(old()))
