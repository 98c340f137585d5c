"""A real cluster, from outside. `make test-compose` and `make test-k8s` run these, in order, on one deployment."""

import json
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import pytest
from dashboards import every_query
from deployments import WITH_GRAFANA, WORKER_CPUS, Compose, Kubernetes, in_one_process
from giving_way import give_way_twice
from rig import KUHN, rows, wait_until
from servers import fetch

import trouper

DEPLOYMENT = {"compose": Compose, "k8s": Kubernetes}.get(os.environ.get("TROUPER_TEST_DEPLOYMENT"))
pytestmark = pytest.mark.skipif(not DEPLOYMENT, reason="`make test-compose` and `make test-k8s` run it")

PATIENCE = 900
# The clock ends each, so that it is in mid-job for as long on any machine.
TIMED = {"steps": 10**9, "stop": {"minutes": 1.5}}
PPO = {"env": "CartPole-v1", "checkpoint": {"every_steps": 20_000}, "evaluation": {"every_steps": 20_000}, **TIMED}
ONE_ACTOR = {"resources": {"actors": 1}, **TIMED}
JOBS = {
    "job": PPO,
    "replay": {
        "env": "Pendulum-v1",
        "algorithm": {"name": "sac", "warmup_steps": 200},
        "network": {"hidden": [32, 32]},
        "checkpoint": {"every_steps": 500},
        **ONE_ACTOR,
    },
    "league": {
        "env": KUHN,
        "league": {"scheme": "alphastar", "snapshot_every_steps": 5000},
        "evaluation": {"every_steps": 5000},
        "checkpoint": {"every_steps": 5000},
        **ONE_ACTOR,
    },
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("overlays"))
        cluster = DEPLOYMENT()
        cluster.remove()
        try:
            cluster.up()
            cluster.client = trouper.Client(f"127.0.0.1:{cluster.ports['api']}", token=cluster.token())
            yield cluster
        finally:
            with suppress(AssertionError):
                print(cluster.logs())
            cluster.remove()


def query(cluster, text):
    answer = fetch(f"http://127.0.0.1:{cluster.ports['prometheus']}/api/v1/query?query={quote(text)}")
    return [s for s in json.loads(answer)["data"]["result"] if s["value"][1] != "NaN"] if answer else []


def await_workers(cluster, count):
    wait_until(lambda: query(cluster, f"trouper_pool_cpus == {count * WORKER_CPUS}"), PATIENCE, pause=1)


def events(cluster, job_id, kind):
    with tempfile.TemporaryDirectory() as folder, suppress(trouper.JobError):  # It may have stored nothing yet.
        found = rows(cluster.client.download(job_id, folder, paths="events.jsonl"), "events")
        return [event for event in found if event["event"] == kind]
    return []


def nodes_of_actors(cluster, job_id):
    return {event["node"] for event in events(cluster, job_id, "started") if event["role"] == "actor"}


def await_checkpoint(cluster, job_id, restarts):
    """One that holds new training, after this many restarts or more. Gives how many there have been."""

    def summary():
        job = cluster.client.get(job_id)
        assert job["state"] in ("QUEUED", "RUNNING"), job
        return job["summary"] if job["summary"] and job["summary"]["restarts"] >= restarts else None

    first = wait_until(summary, PATIENCE, pause=0.5)
    return wait_until(lambda: (s := summary())["env_steps"] > first["env_steps"] and s, PATIENCE, pause=0.5)["restarts"]


def require_weights_of_one_process(cluster, job_id, job):
    done = cluster.client.wait(job_id, timeout=PATIENCE)
    assert (done["state"], done["summary"]["exact"]) == ("SUCCEEDED", True), (done, list(cluster.client.logs(job_id)))
    summary = done["summary"]
    print(f"{done['algorithm']} on {done['env']}: {summary}")
    assert summary["weights_sha256"] == in_one_process({**job, "stop": {}, "steps": summary["env_steps"]})


def test_three_jobs_fill_every_panel_outlive_each_fault_and_get_the_weights_of_one_process(cluster):
    await_workers(cluster, 2)
    ids = {name: cluster.client.submit(job, name=name) for name, job in JOBS.items()}
    empty = {
        key: text.replace("$job", ids.get(key[0], "")).replace("$__rate_interval", "1m")
        for key, text in every_query().items()
    }

    def every_panel_has_had_data():
        running = cluster.client.list(states="RUNNING")
        for key in [key for key, text in empty.items() if running and query(cluster, text)]:
            del empty[key]
        assert not (empty and cluster.client.list(states=["SUCCEEDED", "FAILED"])), empty
        return not empty

    wait_until(every_panel_has_had_data, PATIENCE, pause=2)
    restarts = await_checkpoint(cluster, ids["job"], 0)
    assert nodes_of_actors(cluster, ids["job"]) == cluster.workers()
    assert len(cluster.workers()) == 2
    for fault, is_a_restart in cluster.faults(min(cluster.workers())):
        fault()
        restarts = await_checkpoint(cluster, ids["job"], restarts + is_a_restart)
    for job_id in ids.values():
        cluster.client.wait(job_id, timeout=PATIENCE)
        for event in events(cluster, job_id, "started"):
            assert event["node"].startswith("api") == (event["role"] in ("runner", "parameter_server")), event
    for name, job_id in ids.items():
        require_weights_of_one_process(cluster, job_id, JOBS[name])


def test_a_worker_that_joins_in_mid_job_is_given_shards(cluster):
    cluster.scale(1)
    await_workers(cluster, 1)
    job = {**PPO, "rollout": {"shards": 6, "envs_per_shard": 4}, "stop": {"minutes": 1}}
    await_checkpoint(cluster, job_id := cluster.client.submit(job), 0)
    (first,) = nodes_of_actors(cluster, job_id)
    cluster.scale(2)
    moved = wait_until(lambda: await_checkpoint(cluster, job_id, 0) or events(cluster, job_id, "moved"), PATIENCE)
    assert {event["node"] for event in moved} == cluster.workers() - {first}
    require_weights_of_one_process(cluster, job_id, job)


def test_a_job_shrinks_is_suspended_and_grows_for_urgent_ones_and_gets_the_weights_of_one_process(cluster):
    cluster.scale(1)
    await_workers(cluster, 1)
    job = {**PPO, "rollout": {"shards": WORKER_CPUS - 1, "envs_per_shard": 4}, "stop": {"minutes": 1.5}}
    with trouper.Client(f"127.0.0.1:{cluster.ports['api']}", token=cluster.client.users.add("ada")) as ada:
        await_checkpoint(cluster, job_id := ada.submit(job), 0)
    urgent = {"env": "CartPole-v1", "steps": 10**9, "resources": {"actors": 1}}
    give_way_twice(cluster.client, job_id, WORKER_CPUS, urgent, PATIENCE)
    require_weights_of_one_process(cluster, job_id, job)


def test_a_worker_that_is_told_to_stop_hands_its_shards_over(cluster):
    cluster.scale(2)
    await_workers(cluster, 2)
    job = {**PPO, "rollout": {"shards": 4, "envs_per_shard": 4}, "stop": {"minutes": 0.7}}
    await_checkpoint(cluster, job_id := cluster.client.submit(job), 0)
    (learner,) = (event["node"] for event in events(cluster, job_id, "started") if event["role"] == "learner")
    cluster.stop(min(nodes_of_actors(cluster, job_id) - {learner}))
    require_weights_of_one_process(cluster, job_id, job)
    assert (bool(events(cluster, job_id, "moved")), events(cluster, job_id, "lost")) == (True, [])


@pytest.mark.skipif(DEPLOYMENT is not Kubernetes, reason="it is a Kubernetes Job")
def test_kubectl_alone_trains_a_job(cluster):
    cluster.apply("k8s/submit")
    cluster.kubectl("wait", "--for=condition=Complete", "job/submit", f"--timeout={PATIENCE}s")
    (job_id,) = re.findall(r"trouper jobs download (\w+)", cluster.kubectl("logs", "job/submit"))
    assert cluster.client.get(job_id)["state"] == "SUCCEEDED"


@pytest.mark.skipif(not WITH_GRAFANA, reason="GRAFANA=0")
def test_grafana_has_the_dashboards(cluster):
    found = json.loads(fetch(f"http://127.0.0.1:{cluster.ports['grafana']}/api/search?tag=trouper"))
    assert {page["uid"] for page in found} == {f"trouper-{name}" for name, _ in every_query()}


def test_jobs_policies_and_the_token_outlast_the_containers(cluster):
    job = {"env": "CartPole-v1", "steps": 5000}
    done = cluster.client.wait(cluster.client.submit(job), timeout=PATIENCE)
    running = cluster.client.submit(timed := {**PPO, "stop": {"minutes": 0.3}})
    await_checkpoint(cluster, running, 0)
    before = cluster.client.list(states="SUCCEEDED")
    cluster.down()
    cluster.up()
    assert [job for job in cluster.client.list(states="SUCCEEDED") if job["id"] != running] == before
    assert trouper.load_policy(cluster.client.download(done["id"], Path("run"))).act([0, 0, 0, 0]) in (0, 1)
    require_weights_of_one_process(cluster, running, timed)
    assert "retry" not in json.dumps(list(cluster.client.watch(running)))  # It had time to save.
    with pytest.raises(trouper.JobError, match="token is wrong"):
        trouper.Client(f"127.0.0.1:{cluster.ports['api']}", token="wrong").list()
