import subprocess
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from rig import command, environment, small_job, toy
from servers import Server

import trouper
from trouper.v1 import job_service_pb2 as pb

TOKEN = "token-of-a-test"
TELLTALE = """
import os, toy_envs
from pathlib import Path

class Telltale(toy_envs.Counter):
    def __init__(self):
        super().__init__()
        print("environment:", dict(os.environ))

    def step(self, action):
        if os.path.exists("data") and any(Path("data").rglob("checkpoints/step-*")) and not os.path.exists("raised"):
            Path("raised").touch()
            raise RuntimeError(f"refused the key {os.environ['WANDB_API_KEY']}")
        return super().step(action)
"""


@pytest.mark.parametrize(
    ("flags", "token", "words"),
    [
        (["--listen", "0.0.0.0:0"], "", "needs a token"),
        (["--listen", "[::]:0"], " \n", "needs a token"),
        (["--listen", "50051"], "", "HOST:PORT"),
        (["--token-file", "absent"], "", "can't be read"),
        ([], "two words", "one word"),
        (["--tls-cert", __file__], "", "go together"),
        (["--tls-cert", __file__, "--tls-key", __file__], "", "PEM certificate"),
        (["--redis", "http://:hunter22@127.0.0.1"], "", "--redis takes a URL"),
        (["--redis", "redis://:hunter22@127.0.0.1:1?foo=1"], "", "--redis takes a URL"),
        (["--runs", "s3://key:hunter22@bucket"], "", "no password"),
        (["--allow-module", "my_envs:make"], "", "a module's name"),
    ],
)
def test_a_server_with_unsound_flags_does_not_start(flags, token, words):
    done = command("serve", "--data", "data", *flags, env=environment(TROUPER_TOKEN=token))
    assert (done.returncode, words in done.stderr, "hunter22" in done.stderr) == (2, True, False), done.stderr


def test_every_call_but_health_needs_the_token_and_no_secret_is_stored_or_logged(redis_server):
    Path("telltale.py").write_text(TELLTALE)
    secrets = {"TROUPER_TOKEN": TOKEN, "TROUPER_REDIS": redis_server.url, "WANDB_API_KEY": "wandb-key-of-a-test"}
    with Server("--allow-module", "telltale", **secrets) as server:
        for method in pb.DESCRIPTOR.services_by_name["JobService"].methods:
            for given in (None, "Bearer wrong", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", "Bearer ", TOKEN):
                metadata, request = given and [("authorization", given)], getattr(pb, method.input_type.name)()
                with pytest.raises(grpc.RpcError) as caught:
                    list(getattr(server.stub, method.name)(request, metadata=metadata))
                assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        asked = [reflection_pb2.ServerReflectionRequest(list_services="")]
        with pytest.raises(grpc.RpcError, match="needs a token"):
            list(reflection_pb2_grpc.ServerReflectionStub(server.channel).ServerReflectionInfo(iter(asked)))
        answer = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.SERVING
        for token, words in (("", "needs a token"), ("wrong", "token is wrong")):
            done = server.command("jobs", "list", TROUPER_TOKEN=token)
            assert (done.returncode, words in done.stderr) == (2, True)

        job_id = server.client.submit(small_job({"factory": "telltale:Telltale"}, checkpoint={"every_steps": 64}))
        assert server.client.wait(job_id)["state"] == "SUCCEEDED"
        logs = server.command("jobs", "logs", job_id, TROUPER_TOKEN=f"{TOKEN}\n").stdout
        assert ("'WANDB_API_KEY': '[hidden]'" in logs, "TROUPER_TOKEN" in logs) == (True, False)
        written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
        assert b"environment:" in written  # in Redis's log
        assert "refused the key [hidden]" in (server.client.download(job_id, "run") / "events.jsonl").read_text()
        for secret in (TOKEN, redis_server.PASSWORD, secrets["WANDB_API_KEY"]):
            assert secret.encode() not in written


def test_a_server_with_tls_answers_only_clients_that_trust_it(program):
    for name in ("ours", "other"):
        words = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.pem"
        names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run([program("openssl"), *words.split(), *names.split()], check=True, capture_output=True)
    Path("token").write_text(f"{TOKEN}\r\n")
    with Server("--tls-cert", "ours.pem", "--tls-key", "ours.key", "--token-file", "token") as server:
        done = server.command("jobs", "list", "--json", "--ca", "ours.pem", TROUPER_TOKEN=TOKEN)
        assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
        for ca in (None, "other.pem"):
            with (
                trouper.Client(server.address, token=TOKEN, ca=ca) as client,
                pytest.raises(ConnectionError, match="--ca"),
            ):
                client.list()


def test_a_job_names_only_allowed_variables_and_other_clients_see_no_credential():
    variables = {"LOGIN": "third-secret", "SECRET_KEY": "first-secret", "DATABASE_URL": "db://me:second-secret@x"}
    with Server("--allow-variable", "LOGIN", **variables) as server:
        with pytest.raises(trouper.JobError, match="--allow-variable SECRET_KEY"):
            server.client.submit(small_job(toy("Blabs", login="${env:SECRET_KEY}", password="fourth-secret")))
        job = server.client.wait(
            server.client.submit(small_job(toy("Blabs", login="${env:LOGIN}", password="fourth-secret")))
        )
        assert "RuntimeError: [hidden] [hidden] [hidden] db://me:[hidden]@x" in job["reason"]
        assert "-secret" not in repr([job, list(server.client.logs(job["id"])), server.log])
