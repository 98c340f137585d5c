"""The first release's client works against today's server."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from rig import ROOT, environment, small_job, write_job
from servers import Server

RELEASE = "4f5fcd7"


def test_the_proto_has_changed_only_by_addition(program):
    words = [program("buf"), "breaking", ROOT / "proto", "--against", Path(__file__).with_name("proto")]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@pytest.mark.long
def test_each_command_of_the_released_client_works_with_a_members_token(program):
    words = [program("git"), "-C", ROOT, "archive", "--output", Path("old.tar").absolute(), RELEASE, "src"]
    if subprocess.run(words, capture_output=True).returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open("old.tar") as archive:
        archive.extractall("old", filter="data")
    with Server(TROUPER_TOKEN="token-of-a-test") as server:
        variables = {"TROUPER_SERVER": server.address, "TROUPER_TOKEN": server.client.users.add("ada")}

        def old(*words, status=0):
            command = [sys.executable, "-m", "trouper", *words]
            done = subprocess.run(
                command, env=environment(PYTHONPATH="old/src", **variables), capture_output=True, text=True
            )
            assert done.returncode == status, done.stderr
            return done.stderr if status else done.stdout.strip()

        assert "No such command" in old("users", "list", status=2)
        job_id = old("submit", write_job(small_job("CartPole-v1")), "--wait", "--name", "old")
        assert [job["id"] for job in json.loads(old("jobs", "list", "--json", "--name", "old"))] == [job_id]
        assert "SUCCEEDED" in old("jobs", "get", job_id)
        assert "ppo on CartPole-v1" in old("jobs", "logs", job_id)
        assert Path(old("jobs", "download", job_id), "summary.json").exists()
        endless = old("submit", "job.json", "steps=1e9", "--priority", "3")
        for verb in ("pause", "resume", "cancel", "delete"):
            old("jobs", verb, endless)
        assert "belongs to admin" in old("jobs", "cancel", server.client.submit("job.json"), status=2)
        assert server.client.get(job_id)["owner"] == "ada"
