"""A server on an existing Ray, with object storage."""

import json
import os
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from rig import HELPERS, command, environment, small_job, summary, train, wait_until
from servers import HELD_JOB, QUICK_JOB, Daemon, Server, free_port

import trouper
from trouper.errors import NoCluster
from trouper.runtime.cluster import connected
from trouper.runtime.embedded import embedded_head
from trouper.service.jobs.assignment import Assignment
from trouper.service.jobs.runner import _on_the_cluster

SHIPPED = """
from pathlib import Path
import toy_envs

def make():
    return toy_envs.Counter(length=int(Path(__file__).with_name("length.txt").read_text()))
"""


@pytest.mark.long
def test_submitted_code_reaches_the_workers_of_an_existing_cluster(monkeypatch):
    Path("code/shipped").mkdir(parents=True)
    Path("code/shipped/__init__.py").write_text(SHIPPED)
    Path("code/shipped/length.txt").write_text("7")
    job = small_job({"factory": "shipped:make"})
    expected = train(job, module_paths=["code"]).weights_sha256
    monkeypatch.setenv("PYTHONPATH", str(HELPERS), prepend=os.pathsep)
    with (
        embedded_head(workers=2, gpus=0, bytes_in_flight=0) as head,
        Server("--ray", head.address(), "--allow-code", RAY_AUTH_TOKEN=head.token) as server,
    ):
        with pytest.raises(trouper.JobError, match="--allow-module shipped"):
            server.client.submit(job)
        too_large = server.client.submit(QUICK_JOB, overrides={"resources": {"device": "cuda"}}, priority=1)
        job_id = server.client.submit(job, overrides={"resources.actors": 1}, code="code")
        done = server.client.wait(job_id)
        assert (done["state"], done["reason"]) == ("SUCCEEDED", ""), list(server.client.logs(job_id))
        assert done["summary"]["weights_sha256"] == expected
        assert server.client.get(too_large)["reason"] == "it needs 1 GPU, and the cluster has 0"


def test_jobs_wait_for_a_cluster_that_is_down_and_say_so():
    with Server("--ray", f"127.0.0.1:{free_port()}") as server:
        job = server.until(server.client.submit(QUICK_JOB), lambda job: "no Ray cluster answers" in job["reason"])
        assert (job["state"], job["attempts"]) == ("QUEUED", 0)


def test_a_job_is_put_off_and_not_failed_if_its_cluster_shrinks_as_it_starts():
    with (
        embedded_head(workers=1, gpus=0, bytes_in_flight=0) as head,
        connected(head.address(), loopback=True, token=head.token) as cluster,
    ):
        task = Assignment.model_construct(ray="auto", pool_gpus=0, pool_memory=sum(cluster.memories()))
        counted = task.model_copy(update={"pool_gpus": 1})
        with (
            pytest.raises(NoCluster, match="a node left"),
            _on_the_cluster(counted, None, SimpleNamespace(begun=False)),
        ):
            pytest.fail("it began without its GPU")

        def refuse(begun, lost_bytes):
            with _on_the_cluster(own := task.model_copy(), None, SimpleNamespace(begun=begun)):
                vars(own)["pool_memory"] += lost_bytes
                raise trouper.JobError("no room")

        for begun, lost_bytes, expected in [(False, 1, "a node left"), (False, 0, "no room"), (True, 1, "no room")]:
            with pytest.raises(trouper.JobError, match=expected):
                refuse(begun, lost_bytes)


def test_servers_that_share_a_store_must_share_their_run_folders():
    with Server():
        done = command("serve", "--listen", "127.0.0.1:0", "--data", "data", "--runs", "elsewhere")
    assert (done.returncode, "storage that all its servers share" in done.stderr) == (2, True)


@pytest.mark.long
def test_a_job_resumes_from_object_storage(program, undisturbed):
    import s3fs

    key, secret, port = "key-of-a-test", "secret-of-a-test", free_port()
    words = [program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", "certs", "bucket"]
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    minio = Daemon(words, ".", MINIO_ROOT_USER=key, MINIO_ROOT_PASSWORD=secret, **quiet)
    minio.port, url = port, f"http://127.0.0.1:{port}"
    keys = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret, "AWS_EC2_METADATA_DISABLED": "true"}
    (slow := Path("slow")).touch()
    with minio, Server("--runs", "s3://team/runs", **key_for_a_prefix(url, key, secret)) as server:
        job_id = server.client.submit(HELD_JOB)
        os.kill(server.in_mid_job(job_id)["runner"]["pid"], signal.SIGKILL)
        slow.unlink()
        job = server.client.wait(job_id)
        assert job["run_folder"] == f"s3://team/runs/{job_id}/attempt-2", job
        found = summary(server.client.download(job_id, "run"))
        assert (found["weights_sha256"], found["restarts"]) == (undisturbed[0], 1)
        bucket = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=url, use_listings_cache=False)
        assert bucket.cat(f"{job['run_folder']}/summary.json") == Path("run/summary.json").read_bytes()
        server.client.delete(job_id)
        assert bucket.find(f"team/runs/{job_id}") == []
        words = ["serve", "--listen", "127.0.0.1:0", "--data", "other", "--runs", "s3://taem/runs"]
        mistyped = command(*words, env=environment(AWS_ENDPOINT_URL=url, **keys))
        assert "there is no bucket or folder at s3://taem/runs" in mistyped.stderr
        assert bucket.ls("") == ["team"]


def key_for_a_prefix(url, key, secret):
    """Makes the bucket, and gives the variables of a key that may touch only what is below team/runs."""
    import botocore.session

    access = {
        "endpoint_url": url,
        "aws_access_key_id": key,
        "aws_secret_access_key": secret,
        "region_name": "us-east-1",
    }
    session = botocore.session.get_session()
    session.create_client("s3", **access).create_bucket(Bucket="team")
    objects = {"Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"], "Resource": ["arn:aws:s3:::team/runs/*"]}
    listing = {
        "Action": ["s3:ListBucket"],
        "Resource": ["arn:aws:s3:::team"],
        "Condition": {"StringLike": {"s3:prefix": ["runs/*"]}},
    }
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **rule} for rule in (objects, listing)]}
    role = {"RoleArn": "arn:aws:iam:::role/runs", "RoleSessionName": "runs", "Policy": json.dumps(policy)}
    limited = session.create_client("sts", **access).assume_role(**role)["Credentials"]
    return {
        "AWS_ACCESS_KEY_ID": limited["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": limited["SecretAccessKey"],
        "AWS_SESSION_TOKEN": limited["SessionToken"],
        "AWS_ENDPOINT_URL": url,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@pytest.mark.parametrize("url", ["sftp://", "nonsense://runs"])
def test_storage_that_cannot_be_opened_is_refused_in_words(url):
    refusal = command("serve", "--listen", "127.0.0.1:0", "--data", "data", "--runs", url)
    assert (refusal.returncode, "can't be used" in refusal.stderr, "Traceback" in refusal.stderr) == (2, True, False)


@pytest.mark.long
def test_queued_jobs_reach_the_autoscaler_until_their_server_has_gone():
    from ray.autoscaler._private.constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL as CHANNEL
    from ray.experimental.internal_kv import _internal_kv_get

    def requested():
        return Counter(name for bundle in json.loads(_internal_kv_get(CHANNEL) or "[]") for name in bundle)

    with (
        embedded_head(workers=1, gpus=0, bytes_in_flight=0) as head,
        connected(address := head.address(), loopback=True, token=head.token),
        Server("--ray", address, RAY_AUTH_TOKEN=head.token) as server,
    ):
        resources = {"resources": {"device": "cuda", "actors": 2}}
        first, _ = (server.client.submit(QUICK_JOB, overrides=resources) for _ in range(2))
        wait_until(lambda: requested() == {"CPU": 6, "GPU": 2})
        server.client.cancel(first)
        wait_until(lambda: requested() == {"CPU": 3, "GPU": 1})
        server.kill()
        wait_until(lambda: not requested())
