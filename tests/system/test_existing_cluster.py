import socket
import subprocess
import sys
from pathlib import Path

import pytest
from rig import command, environment, rows, small_job, summary, toy, train, write_job

from trouper.runtime import embedded
from trouper.runtime.embedded import embedded_head


@pytest.mark.long
def test_a_job_with_more_actors_than_cpus_runs_on_an_existing_cluster_and_leaves_it_usable():
    job = small_job(toy("Wanderer"), shards=3, algorithm="impala")
    expected = train(job, "inline").weights_sha256
    with embedded_head(workers=2, gpus=0, bytes_in_flight=0) as head:
        words = ["train", write_job(job), "--ray", head.address()]
        refused = command(*words, "resources.actors=1", env=environment(RAY_AUTH_TOKEN="wrong"))
        assert (refused.returncode, "RAY_AUTH_TOKEN" in refused.stderr) == (2, True), refused.stderr
        too_large = ("algorithm=sac", "replay.capacity=1e12", "resources.actors=1")
        refused = command(*words, *too_large, env=environment(RAY_AUTH_TOKEN=head.token))
        assert (refused.returncode, "the cluster's nodes have" in refused.stderr) == (2, True), refused.stderr
        for actors, count in (("3", 3), ("auto", 2)):
            done = command(
                *words, f"resources.actors={actors}", "--out", actors, env=environment(RAY_AUTH_TOKEN=head.token)
            )
            assert done.returncode == 0, done.stderr
            assert ("will share 2 CPUs" in done.stderr) == (count == 3)
            assert summary(actors)["weights_sha256"] == expected
            assert sum(event.get("role") == "actor" for event in rows(actors, "events")) == count


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_an_address_where_nothing_listens_is_refused(closed_port):
    done = command("train", "ppo-cartpole", "--ray", f"127.0.0.1:{closed_port}")
    assert (done.returncode, "no Ray cluster answers" in done.stderr) == (2, True)


def test_a_cluster_without_tokens_gets_rays_advice_on_how_to_join_it(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with monkeypatch.context() as patch:
        patch.setitem(embedded._SETTINGS, "RAY_AUTH_MODE", "disabled")
        with embedded_head(workers=2, gpus=0, bytes_in_flight=0) as head:
            words = ["train", write_job(small_job("CartPole-v1")), "resources.actors=1", "--ray", head.address()]
            refused = command(*words, env=environment(RAY_AUTH_MODE="token", HOME=str(Path.cwd())))
            assert (refused.returncode, "set RAY_AUTH_MODE=disabled" in refused.stderr) == (2, True), refused.stderr
            assert command(*words).returncode == 0


def test_the_embedded_ray_wants_its_token_even_if_tokens_are_switched_off_around_it(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    words = ["train", write_job(small_job("CartPole-v1")), "resources.actors=1"]
    with embedded_head(workers=2, gpus=0, bytes_in_flight=0) as head:
        assert command(*words, "--ray", head.address(), env=environment(HOME=str(Path.cwd()))).returncode == 2
    assert command(*words).returncode == 0


def test_a_program_that_has_joined_ray_as_a_client_is_refused_before_it_trains():
    program = """
import ray, trouper
from ray.util.client.ray_client_helpers import ray_start_client_server
with ray_start_client_server(ray_connect_handler=lambda *args, **kwargs: ray.init(address=ADDRESS)):
    trouper.train({"env": "CartPole-v1", "steps": 256}, "run")
"""
    with embedded_head(workers=2, gpus=0, bytes_in_flight=0) as head:
        variables = environment(RAY_AUTH_TOKEN=head.token, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        words = [sys.executable, "-c", program.replace("ADDRESS", repr(head.address()))]
        done = subprocess.run(words, env=variables, capture_output=True, text=True, timeout=120)
    assert "JobError: this process has joined Ray by a ray:// address" in done.stderr
    assert not Path("run").exists()
