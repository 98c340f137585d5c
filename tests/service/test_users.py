import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import grpc
import pytest
from rig import command, small_job
from servers import QUICK_JOB, Server, free_port

import trouper
from trouper.service.jobs.server_context import work_folder
from trouper.v1 import job_service_pb2 as pb

TOKEN = "token-of-a-test"
OK, NO, WHO = "OK", "PERMISSION_DENIED", "UNAUTHENTICATED"
CALLERS = ("the server's token", "admin", "owner", "member", "viewer", "removed", "renewed")
# What each of those gets. A job is the owner's, and so is a user that is named.
TABLE = {
    "SubmitJob": (OK, OK, OK, OK, NO, WHO, WHO),
    "GetJob": (OK, OK, OK, OK, OK, WHO, WHO),
    "ListJobs": (OK, OK, OK, OK, OK, WHO, WHO),
    "WatchJob": (OK, OK, OK, OK, OK, WHO, WHO),
    "ReadJobLogs": (OK, OK, OK, OK, OK, WHO, WHO),
    "DownloadJob": (OK, OK, OK, OK, OK, WHO, WHO),
    "CancelJob": (OK, OK, OK, NO, NO, WHO, WHO),
    "PauseJob": (OK, OK, OK, NO, NO, WHO, WHO),
    "ResumeJob": (OK, OK, OK, NO, NO, WHO, WHO),
    "DeleteJob": (OK, OK, OK, NO, NO, WHO, WHO),
    "AddUser": (OK, OK, NO, NO, NO, WHO, WHO),
    "UpdateUser": (OK, OK, NO, NO, NO, WHO, WHO),
    "RenewToken": (OK, OK, OK, NO, NO, WHO, WHO),
    "RemoveUser": (OK, OK, NO, NO, NO, WHO, WHO),
    "ListUsers": (OK, OK, OK, OK, OK, WHO, WHO),
    "ListChanges": (OK, OK, NO, NO, NO, WHO, WHO),
}
CHANGING = [name for name in TABLE if not re.match("Get|List|Watch|Read|Download", name)]
NUMBERS = count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its cluster is down, so jobs stay queued, but for one that had finished before."""
    folder = tmp_path_factory.mktemp("server")
    with Server(folder=folder) as first:
        finished = first.client.wait(first.client.submit(QUICK_JOB))["id"]
        first.stop()
    with Server("--ray", f"127.0.0.1:{free_port()}", folder=folder, TROUPER_TOKEN=TOKEN) as server:
        server.finished = finished
        yield server


def new_user(server, **settings):
    name = f"user{next(NUMBERS)}"
    return name, server.client.users.add(name, **settings)


def client_of(server, **settings):
    name, token = new_user(server, **settings)
    return name, trouper.Client(server.address, token=token)


def call(server, token, method, **fields):
    request = getattr(pb, f"{method}Request")(**fields)
    answer = getattr(server.stub, method)(request, metadata=[("authorization", f"Bearer {token}")])
    return list(answer) if isinstance(answer, grpc.Call) else answer


def test_the_table_has_every_call():
    assert set(TABLE) == set(pb.DESCRIPTOR.services_by_name["JobService"].methods_by_name)


@pytest.mark.parametrize("method", TABLE)
def test_each_call_is_for_its_roles_alone_and_a_refused_one_changes_nothing(server, method):
    users, found = server.client.users, []
    for caller in CALLERS:
        owner, owners_token = new_user(server)
        job_id = call(server, owners_token, "SubmitJob", job=json.dumps(QUICK_JOB)).job.id
        if method in ("ResumeJob", "DeleteJob"):
            server.client.pause(job_id)
        name, token = new_user(server, role=caller if caller in ("member", "viewer") else "admin")
        token = {"the server's token": TOKEN, "owner": owners_token}.get(caller, token)
        if caller in ("removed", "renewed"):
            call(server, token, "ListJobs")
            (users.remove if caller == "removed" else users.renew_token)(name)
        fields = {"id": job_id if method in CHANGING else server.finished} if "Job" in method else {"name": owner}
        fields = {
            "SubmitJob": {"job": json.dumps(QUICK_JOB)},
            "AddUser": {"name": f"new-{owner}"},
            "UpdateUser": {"name": owner, "role": "ROLE_ADMIN"},
        }.get(method, {} if method.startswith("List") else fields)
        last, before = users.log(limit=1), (server.client.get(job_id)["state"], len(users.list()))
        try:
            call(server, token, method, **fields)
            found.append(OK)
        except grpc.RpcError as error:
            found.append(error.code().name)
        if found[-1] == OK and method in CHANGING:
            who = {"the server's token": "admin", "owner": owner}.get(caller, name)
            assert [users.log(limit=2)[0]["user"], *users.log(limit=2)[1:]] == [who, *last]
        else:
            assert (users.log(limit=1), (server.client.get(job_id)["state"], len(users.list()))) == (last, before)
    assert tuple(found) == TABLE[method]


def test_the_commands_add_list_update_and_remove_a_user_whose_token_is_stored_nowhere(server):
    def run(*words, token=TOKEN, status=0):
        done = server.command(*words, TROUPER_TOKEN=token)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    limits = ["--max-cpus", "8", "--max-gpus", "0.5", "--max-storage", "2GiB", "--max-job-time", "90m"]
    (token,) = run("users", "add", "ada@lab", *limits, "--max-priority", "-1").splitlines()
    assert "--priority -1" in run("submit", "ppo-cartpole", "--priority", "1", token=token, status=2)
    assert re.search(r"ada@lab +member +0 of 8 +0 +0 +0 +0 B of 2.0 GiB +5 +1.5h", run(
        "users", "update", "ADA@lab", "--max-priority", "5", "--max-gpus", "none"
    ))  # fmt: skip
    with trouper.Client(server.address, token=token) as ada:
        job_id = ada.submit(QUICK_JOB, priority=5)
    assert re.search(r"ada@lab \(you\) +member +0 of 8 +0 +0 +1 ", run("users", "list", token=token))
    assert [job["id"] for job in json.loads(run("jobs", "list", "--owner", "ada@lab", "--json"))] == [job_id]
    assert "with 1 job still queued" in run("users", "remove", "ada@lab")
    assert ["ada@lab" in run("users", "list", *words) for words in ([], ["--all"])] == [False, True]
    assert "ada@lab (removed)  member  0 of 9" in run("users", "update", "ada@lab", "--max-cpus", "9")
    assert "no user" in run("users", "token", "ada@lab", status=2)
    assert "revoked" in run("jobs", "list", token=token, status=2)
    server.client.cancel(job_id)
    assert re.search(
        r"owner: +ada@lab.*submitted by ada@lab.*cancelled by admin", run("jobs", "get", job_id), re.DOTALL
    )
    assert re.search(
        rf"admin +cancelled job +{job_id}\n.*updated user +ada@lab +cpus=9\n.*removed user", run("users", "log")
    )
    assert f"admin cancelled job {job_id}" in server.log
    assert not [file for file in server.folder.rglob("*") if file.is_file() and token.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("Admin", {}, "a user admin already"),
        ("", {}, "letters, digits"),
        ("a b", {}, "letters, digits"),
        ('x"} 1\n', {}, "letters, digits"),
        ("ada\n", {}, "letters, digits"),
        ("ada", {"role": "root"}, "viewer, member, admin"),
        ("ada", {"cpus": -1}, "0 or more"),
        ("ada", {"gpus": float("nan")}, "0 or more"),
        ("ada", {"priority": 1001}, "-1000 to 1000"),
        ("ada", {"cores": 1}, "no limit 'cores'"),
        ("ada", {"cpus": 2**40}, "the limit cpus can't be"),
        ("ada", {"storage_bytes": 5e9}, "the limit storage_bytes can't be"),
        ("ada", {"job_seconds": "1h"}, "the limit job_seconds can't be '1h'"),
    ],
)
def test_a_bad_user_is_refused_in_words(server, name, settings, words):
    with pytest.raises(trouper.JobError, match=words):
        server.client.users.add(name, **settings)


def test_of_many_who_add_one_name_at_once_one_gets_a_token(server):
    def add(name):
        try:
            return server.client.users.add(name)
        except trouper.JobError:
            return None

    with ThreadPoolExecutor(10) as pool:
        tokens = list(pool.map(add, ["twin", "TWIN", *(f"single{i}" for i in range(4))] * 3))
    assert len([token for token in tokens if token]) == 5
    assert len([user for user in server.client.users.list() if re.match("twin|single", user["name"].lower())]) == 5


def test_a_submission_beyond_a_quota_is_refused_and_says_what_to_do(server):
    name, client = client_of(server, cpus=1, queued=1)
    with pytest.raises(trouper.JobError, match="needs 2 CPUs, and its owner's quota is 1; an admin can"):
        client.submit(small_job("CartPole-v1", resources={"actors": 2}))
    client.pause(paused := client.submit(QUICK_JOB))
    client.submit(QUICK_JOB)
    for refused in (lambda: client.submit(QUICK_JOB), lambda: client.resume(paused)):
        with pytest.raises(trouper.JobError, match=f"limit of 1 jobs for {name}"):
            refused()
    server.client.users.update(name, queued=None, storage_bytes=0)
    with pytest.raises(trouper.JobError, match="trouper jobs delete"):
        client.submit(QUICK_JOB)


def test_a_negative_limit_takes_a_job_that_gives_no_priority(server):
    _, client = client_of(server, priority=-5)
    assert client.get(client.submit(QUICK_JOB))["state"] == "QUEUED"
    with pytest.raises(trouper.JobError, match="a priority of -5 at most"):
        client.submit(QUICK_JOB, priority=-1)


def test_a_user_who_renews_a_token_can_use_the_new_one(server):
    name, client = client_of(server, role="viewer")
    with trouper.Client(server.address, token=client.users.renew_token()) as renewed:
        assert [user["name"] for user in renewed.users.list() if user["is_caller"]] == [name]


def test_a_job_is_not_deleted_while_another_is_to_continue_from_it(server):
    _, client = client_of(server)
    child = client.submit({**QUICK_JOB, "steps": 512, "continue_from": f"job:{server.finished}"})
    with pytest.raises(trouper.JobError, match=f"job {child} is to continue from"):
        server.client.delete(server.finished)


def test_revoking_a_token_ends_the_streams_that_it_has_open(server):
    name, client = client_of(server)
    events = client.watch(client.submit(QUICK_JOB))
    next(events)
    server.client.users.remove(name)
    with pytest.raises(trouper.JobError, match="revoked"):
        list(events)


def test_users_need_a_server_with_a_token():
    with Server() as server, pytest.raises(trouper.JobError, match="start it with TROUPER_TOKEN"):
        server.client.users.add("ada")
    with Server(TROUPER_TOKEN=TOKEN) as server:
        server.client.users.add("ada")
    (killed,) = Path("data/work").glob("[!.]*")
    refusal = command("serve", "--listen", "127.0.0.1:0", "--data", "data")
    assert (refusal.returncode, "has users" in refusal.stderr) == (2, True)
    with work_folder(Path("data/work")) as (_, dead):
        assert dead == [killed.name]  # So the next server takes its jobs over without waiting for their leases.
