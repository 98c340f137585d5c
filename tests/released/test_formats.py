"""What earlier releases stored still opens, whole. A sample is never changed to make these pass."""

import json
import shutil
from pathlib import Path

import pytest
from rig import command, rows, summary
from servers import Daemon, Server, free_port

import trouper
from trouper.api.evaluation import evaluate_run
from trouper.api.league import standings
from trouper.report.page import write_report
from trouper.storage.run_folder import RunFolder


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def expected(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("run", ["ppo", "sac", "league"])
def test_a_run_folder_and_its_checkpoint_load_and_resume(expected, run):
    policy, observation = trouper.load_policy(run), expected[run]["observation"]
    output = policy.act(observation) if run == "sac" else policy.probabilities(observation)
    assert output == pytest.approx(expected[run]["output"], abs=1e-5)
    assert RunFolder(run).checkpoints.policy(None).weights.sha256() == summary(run)["weights_sha256"]
    assert evaluate_run(run, ["evaluation.episodes=1"]).episodes == 1
    before, players = rows(run), standings(run)["players"] if run == "league" else []
    result = trouper.resume(run, overrides={"steps": 160}, progress=False)
    assert result.env_steps >= 160
    assert not [reason for reason in result.inexact_reasons if "replay" in reason or "could not be" in reason]
    assert rows(run)[: len(before)] == before
    assert rows(run)[-1].get("replay_size") == (160 if run == "sac" else None)
    assert not players or {own["name"] for own in players} < {own["name"] for own in standings(run)["players"]}


def test_a_sweep_is_found_complete(expected):
    (trial,) = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    done = command("sweep", "sweep-file.json", "--out", "sweep", "--json")
    assert (done.stderr, json.loads(done.stdout)[0]["runs"][0]["weights_sha256"]) == ("", trial["weights_sha256"])
    assert write_report(["sweep", "ppo", "sac", "league"], Path("report.html")) == 4


def stored(events):
    return [event for event in events if "progress" not in event]


def assert_store_is_whole(server, facts):
    client = server.client
    jobs = {job["name"]: job for job in client.list()}
    for old in facts["jobs"]:
        assert jobs[old["name"]].items() >= {key: old[key] for key in old.keys() - {"run_folder"}}.items()
    done = jobs["done"]
    assert client.list(owner="admin") == list(jobs.values())
    assert stored(client.watch(done["id"])) == stored(facts["events"])
    assert list(client.logs(done["id"])) == facts["logs"]
    weights = RunFolder(client.download(done["id"], "download")).checkpoints.policy(None).weights
    assert weights.sha256() == done["summary"]["weights_sha256"]
    stored_bytes = sum(path.stat().st_size for path in Path("download").rglob("*") if path.is_file())
    assert client.users.list()[0]["use"]["storage_bytes"] == done["stored_bytes"] == stored_bytes
    if "users" in facts:  # from format version 2 on
        with trouper.Client(server.address, token=facts["token"]) as member:
            assert member.get(done["id"])["history"] == facts["history"]
        assert (client.users.list(), client.users.log()) == (facts["users"], facts["changes"])
    client.resume(jobs["paused"]["id"])
    assert client.wait(jobs["paused"]["id"])["state"] == "SUCCEEDED"


def test_a_job_store_in_sqlite_opens_and_its_paused_job_goes_on(expected):
    with Server(data="sqlite", TROUPER_TOKEN="sample") as server:
        assert_store_is_whole(server, expected["sqlite"])


def test_a_job_store_in_redis_does_too(expected, program):
    port = free_port()
    store = Daemon([program("redis-server"), "--port", port, "--bind", "127.0.0.1", "--dir", "redis"], ".")
    store.port = port
    with (
        store,
        Server(
            "--redis", f"redis://127.0.0.1:{port}", "--allow-volatile-redis", data="redis", TROUPER_TOKEN="sample"
        ) as server,
    ):
        assert_store_is_whole(server, expected["redis"])
