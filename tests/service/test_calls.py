"""One server, and what its clients see."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status
from rig import (
    ROOT,
    command,
    environment,
    rows,
    small_job,
    summary,
    timeless_rows,
    toy,
    train,
    write_job,
)
from servers import QUICK_JOB, Server, free_port

import trouper
from trouper.client.downloads import save
from trouper.v1 import job_service_pb2 as pb

Code = grpc.StatusCode


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server("--max-job-cpus", "4", folder=tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="module")
def finished(server):
    job_id = server.client.submit(QUICK_JOB, name="finished")
    assert server.client.wait(job_id)["state"] == "SUCCEEDED"
    return job_id


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as caught:
        list(answer) if isinstance(answer := call(request), grpc.Call) else None
    return caught.value


def test_the_commands_take_a_job_on_ray_to_the_weights_that_it_gets_here(server):
    job = write_job({**QUICK_JOB, "resources": {}})
    done = server.command("submit", job, "seed=5", "--wait", "--name", "=<b>\u00e9")
    assert (done.returncode, "/256 steps | return" in done.stderr) == (0, True), done.stderr
    (job_id,) = done.stdout.splitlines()
    found = json.loads(server.command("jobs", "get", job_id, "--json").stdout)
    assert (found["state"], found["name"], found["progress"]["total_steps"]) == ("SUCCEEDED", "=<b>\u00e9", 256)
    assert re.search(
        rf"{job_id} +=<b>\u00e9 +SUCCEEDED +ppo on CartPole-v1 +2\d\d", server.command("jobs", "list").stdout
    )
    assert re.search(r"ppo on CartPole-v1, (1 actor|up to \d actors), ", server.command("jobs", "logs", job_id).stdout)
    assert server.command("jobs", "download", job_id, "--out", "fetched").returncode == 0
    expected = train(QUICK_JOB, "here", seed=5).weights_sha256
    assert summary("fetched")["weights_sha256"] == found["summary"]["weights_sha256"] == expected
    assert timeless_rows("fetched") == timeless_rows("here") == timeless_rows(found["run_folder"])
    longer = trouper.resume("fetched", overrides={"steps": 320, "resources.actors": 0}, progress=False)
    assert longer.weights_sha256 == train(QUICK_JOB, "longer", seed=5, steps=320).weights_sha256
    assert server.command("jobs", "delete", job_id).returncode == 0
    assert not Path(found["run_folder"]).parent.exists()
    gone = server.command("jobs", "get", job_id)
    assert (gone.returncode, "there is no job" in gone.stderr) == (2, True)


def test_grpcurl_submits_and_watches_as_the_docs_show(server, program):
    program("grpcurl")
    (script,) = re.findall(r"```sh\n(grpcurl .*?)```", (ROOT / "docs/service.md").read_text(), re.DOTALL)
    script = script.replace("localhost:50051", server.address)
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert re.search(r"trouper.v1.JobService.*\"episode_return\".*JOB_STATE_SUCCEEDED", done.stdout, re.DOTALL)


def test_fifty_submissions_at_once_with_one_request_id_make_one_job(server):
    request = pb.SubmitJobRequest(job=json.dumps(QUICK_JOB), request_id="once", name="fifty")
    with ThreadPoolExecutor(50) as pool:
        answers = list(pool.map(server.stub.SubmitJob, [request] * 50))
    (job,) = server.client.list(name="fifty")
    assert ({answer.job.id for answer in answers}, sum(answer.created for answer in answers)) == ({job["id"]}, 1)
    request.priority = 1
    assert refusal(server.stub.SubmitJob, request).code() == Code.ALREADY_EXISTS
    server.stub.CancelJob(pb.CancelJobRequest(id=job["id"]))


def test_a_watch_goes_on_from_any_sequence_number(server, finished):
    events = [event for event in server.client.watch(finished) if "progress" not in event]
    assert [event["sequence"] for event in events] == list(range(1, len(events) + 1))
    assert events[-1]["change"]["state"] == "SUCCEEDED"
    logged = rows(server.client.download(finished, "run", paths="metrics.jsonl"))
    sent = [event["row"]["values"] for event in events if "row" in event]
    assert sent == [{name: value for name, value in row.items() if value is not None} for row in logged]
    assert os.listdir("run") == ["metrics.jsonl"]
    for after in (3, len(events)):
        assert [event for event in server.client.watch(finished, after=after) if "progress" not in event] == events[
            after:
        ]
    past = pb.WatchJobRequest(id=finished, after_sequence=len(events) + 1)
    assert refusal(server.stub.WatchJob, past).code() == Code.OUT_OF_RANGE


def test_pages_follow_one_another_under_the_same_filters(server):
    ids = [server.client.submit(QUICK_JOB, overrides={"seed": seed}, name="paged") for seed in range(5)][::-1]
    for job_id in ids:
        server.stub.CancelJob(pb.CancelJobRequest(id=job_id))
    first = server.stub.ListJobs(pb.ListJobsRequest(name="paged", page_size=3))
    second = server.stub.ListJobs(pb.ListJobsRequest(name="paged", page_token=first.next_page_token))
    assert ([job.id for job in (*first.jobs, *second.jobs)], second.next_page_token) == (ids, "")
    assert [job["id"] for job in server.client.list(name="paged", limit=2)] == ids[:2]
    assert server.client.list(name="paged", states="paused") == []
    for bad in ({"page_token": first.next_page_token}, {"page_token": "x"}, {"page_size": -1}, {"states": [77]}):
        assert refusal(server.stub.ListJobs, pb.ListJobsRequest(**bad)).code() == Code.INVALID_ARGUMENT


def test_validating_gives_the_resolved_job_and_stores_nothing(server):
    done = server.command("submit", "env=Pendulum-v1", "--validate-only", "--name", "only validated")
    assert (done.returncode, done.stdout) == (0, command("check", "env=Pendulum-v1").stdout), done.stderr
    assert server.client.list(name="only validated") == []


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"job": ""}, Code.INVALID_ARGUMENT, "is empty"),
        ({"job": "env: [unclosed"}, Code.INVALID_ARGUMENT, "job:1"),
        ({"job": "env: !!python/object/apply:os.getcwd []"}, Code.INVALID_ARGUMENT, "job:1"),
        ({"job": "env: CartPole-v1\nstepz: 5"}, Code.INVALID_ARGUMENT, "job:2.*steps"),
        ({"job": "env: CartPole-v1\n" + "\u00e9" * 5000 + ": 1"}, Code.INVALID_ARGUMENT, "job:2"),
        ({"job": "env: CartPol-v1"}, Code.INVALID_ARGUMENT, "CartPole"),
        ({"job": "env: CartPole-v1\n" + "#" * 300_000}, Code.INVALID_ARGUMENT, "256 KiB"),
        ({"job": "#" * 10_000_000}, Code.RESOURCE_EXHAUSTED, "larger than max"),
        ({"job": "env: CartPole-v1\nresources: {actors: 5}"}, Code.INVALID_ARGUMENT, "--max-job-cpus"),
        ({"job": "env: CartPole-v1\nresources: {device: cuda}"}, Code.INVALID_ARGUMENT, "device=cpu"),
        ({"job": "env: CartPole-v1", "name": "\x1b[2J"}, Code.INVALID_ARGUMENT, "printable"),
        ({"job": "env: CartPole-v1", "priority": 1001}, Code.INVALID_ARGUMENT, "priority"),
        ({"job": "env: {factory: 'os:getcwd'}"}, Code.PERMISSION_DENIED, "--allow-module os"),
        ({"job": "env: CartPole-v1", "code": b"x"}, Code.PERMISSION_DENIED, "--allow-code"),
    ],
)
def test_a_bad_submission_gets_its_code_and_its_cause(server, fields, code, words):
    error = refusal(server.stub.SubmitJob, pb.SubmitJobRequest(**{"name": "refused", **fields}))
    assert (error.code(), bool(re.search(words, error.details()))) == (code, True), error.details()
    assert server.client.list(name="refused") == []


def test_a_refusal_names_its_key_in_the_details_and_its_line_at_the_command(server):
    Path("job.yaml").write_text("steps: 5\nenv: evil:Env-v0\n")
    (server.folder / "evil.py").write_text("open('imported', 'w')")
    status = rpc_status.from_call(refusal(server.stub.SubmitJob, pb.SubmitJobRequest(job="env: evil:Env-v0")))
    assert status.details[0].Unpack(info := ErrorInfo())
    assert status.details[1].Unpack(bad := BadRequest())
    assert (info.reason, bad.field_violations[0].field) == ("NOT_ALLOWED", "job.env.id")
    done = server.command("submit", "job.yaml")
    assert (done.returncode, done.stdout, "job.yaml:2: env.id imports 'evil'" in done.stderr) == (2, "", True)
    assert not (server.folder / "imported").exists()


def test_bytes_that_are_no_message_are_an_invalid_argument(server):
    raw = server.channel.unary_unary("/trouper.v1.JobService/SubmitJob")
    assert refusal(raw, b"\xff\xff\xff").code() == Code.INVALID_ARGUMENT


def test_a_job_whose_env_keeps_failing_fails_with_its_traceback_and_is_not_retried(server):
    done = server.command("submit", write_job(small_job(toy("Faulty", fault="reward", at=30))), "--wait")
    assert (done.returncode, "is FAILED" in done.stderr, "reward" in done.stderr) == (1, True, True), done.stderr
    assert server.client.get(done.stdout.strip())["attempts"] == 1


def test_calls_that_a_jobs_state_forbids_change_nothing(server, finished):
    for name in ("CancelJob", "PauseJob", "ResumeJob"):
        call, request = getattr(server.stub, name), getattr(pb, f"{name}Request")
        assert refusal(call, request(id=finished)).code() == Code.FAILED_PRECONDITION
    assert server.client.get(finished)["state"] == "SUCCEEDED"
    for name in ("GetJob", "WatchJob", "ReadJobLogs", "CancelJob", "PauseJob", "ResumeJob", "DeleteJob", "DownloadJob"):
        for absent in ("j0", "", "../" + finished):
            assert (
                refusal(getattr(server.stub, name), getattr(pb, f"{name}Request")(id=absent)).code() == Code.NOT_FOUND
            )


@pytest.mark.parametrize("path", ["..", "../../../jobs.sqlite", "/etc/passwd", "checkpoints/../../x", "a\\b", "", "\0"])
def test_a_download_path_cannot_leave_the_run_folder(server, finished, path):
    error = refusal(server.stub.DownloadJob, pb.DownloadJobRequest(id=finished, paths=[path]))
    assert error.code() == Code.INVALID_ARGUMENT


def test_a_link_or_damage_on_the_servers_storage_is_never_downloaded(server, finished):
    file = Path(server.client.get(finished)["run_folder"], "events.jsonl")
    kept = file.rename(file.with_name("kept"))
    try:
        file.symlink_to(server.folder / "data" / "jobs.sqlite")
        assert refusal(server.stub.DownloadJob, pb.DownloadJobRequest(id=finished)).code() == Code.DATA_LOSS
        file.unlink()
        file.write_text("damaged")
        with pytest.raises(trouper.RunError, match=r"events\.jsonl is damaged"):
            server.client.download(finished, "run")
    finally:
        kept.replace(file)
    assert os.listdir() == []


def test_a_download_neither_writes_where_a_server_says_nor_over_the_users_files(server, finished):
    with pytest.raises(trouper.RunError, match="outside the run folder"):
        save(lambda: [pb.DownloadJobResponse(path="../../../escaped", data=b"x")], Path("run"))
    assert os.listdir() == []
    Path("mine").touch()
    with pytest.raises(trouper.JobError, match="not an empty folder"):
        server.client.download(finished, ".")


def test_it_is_healthy_and_keeps_its_port_to_itself(server):
    for name in ("", "trouper.v1.JobService"):
        answer = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest(service=name))
        assert answer.status == answer.SERVING
    second = command("serve", "--listen", server.address, "--data", "data")
    assert (second.returncode, "choose another --listen" in second.stderr) == (2, True), second.stderr


def test_clients_import_neither_torch_nor_ray(server):
    script = (
        "import sys, trouper, trouper.cli.app; client = trouper.Client(); client.cancel(client.submit('sac-pendulum'));"
        "sys.exit(str({'torch', 'ray'} & set(sys.modules) or '') or None)"
    )
    done = subprocess.run([sys.executable, "-c", script], env=environment(TROUPER_SERVER=server.address))
    assert done.returncode == 0


def test_with_no_server_the_command_says_how_to_get_one():
    done = command("jobs", "list", "--server", f"127.0.0.1:{free_port()}")
    assert (done.returncode, "trouper serve" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_waiting_for_a_job_shows_its_warnings_and_whether_it_is_exact(server):
    job = small_job("CartPole-v1", tracking={"info": ["absent"]}, rollout={"order": "arrival", "lag": 1})
    shown = server.command("submit", write_job(job), "--wait").stderr
    assert "warning: the env's info never held a number under: absent" in shown
    assert "not exact: rollout.order is arrival" in shown
