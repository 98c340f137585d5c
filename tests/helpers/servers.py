"""Real servers on loopback, for the job service's tests."""

import os
import re
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import grpc
import psutil
import redis
from rig import TROUPER, command, environment, small_job, toy, wait_until

import trouper
from trouper.v1.job_service_pb2_grpc import JobServiceStub

QUICK_JOB = small_job("CartPole-v1")
# Minutes long while the file `slow` exists, and a second without it.
HELD_JOB = small_job(
    toy("Held"), length=4, steps=2560, checkpoint={"every_steps": 256}, algorithm={"epochs": 1, "minibatches": 1}
)


def free_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        return reserved.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fetch(url):
    try:
        return build_opener(ProxyHandler({})).open(url, timeout=30).read().decode()
    except OSError:
        return ""


class Daemon:
    """A process that a test may kill and start again."""

    def __init__(self, words, folder, **variables):
        self.words, self.folder, self.variables = [*map(str, words)], Path(folder), variables
        self.log_file = self.folder / f"{type(self).__name__}-{os.urandom(3).hex()}.log"

    def ready(self):
        return listens(self.port)

    def start(self):
        with self.log_file.open("a") as log:
            self.since = log.tell()
            self.process = psutil.Popen(
                self.words, cwd=self.folder, env=environment(**self.variables), stdout=log, stderr=log
            )
        wait_until(lambda: self.process.poll() is not None or self.ready())
        assert self.process.poll() is None, self.log
        return self

    @property
    def log(self):
        return self.log_file.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, failure, *_):
        if failure:
            print(self.log)
        with suppress(psutil.Error):
            for child in self.process.children():
                child.kill()
        with suppress(psutil.Error):
            self.kill()


class Redis(Daemon):
    PASSWORD = "redis-password-of-a-test"

    def __init__(self, program, folder, *settings):
        self.port = free_port()
        self.url = f"redis://:{self.PASSWORD}@127.0.0.1:{self.port}"
        options = ["--port", self.port, "--bind", "127.0.0.1", "--appendonly", "yes", "--requirepass", self.PASSWORD]
        super().__init__([program, *options, "--save", "", *settings], folder)

    def ready(self):
        return "Ready to accept connections" in self.log[self.since :]

    def tell(self, *words):
        with redis.Redis.from_url(self.url, decode_responses=True, protocol=2) as client:
            return client.execute_command(*words)


class Relay:
    """Passes connections on to a port, as a load balancer does. It can lose the answer to a request."""

    def __init__(self, target):
        self.target, self.loses_answer_to = target, None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self.target))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError), source:
            while data := source.recv(2**16):
                if self.loses_answer_to and self.loses_answer_to in data:
                    self.loses_answer_to = None
                    source.shutdown(socket.SHUT_WR)
                sink.sendall(data)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Server(Daemon):
    """`trouper serve`, which keeps its port when it is started again."""

    def __init__(self, *flags, folder=".", data="data", host="127.0.0.1", **variables):
        self.address = f"127.0.0.1:{(port := free_port())}"
        words = [*TROUPER, "serve", "--listen", f"{host}:{port}", "--data", data, "--allow-module", "toy_envs", *flags]
        super().__init__(words, folder, **variables)
        self.client = trouper.Client(self.address, token=variables.get("TROUPER_TOKEN"))
        self.channel = grpc.insecure_channel(self.address)
        self.stub = JobServiceStub(self.channel)

    def ready(self):
        return "serving jobs at" in self.log[self.since :]

    @property
    def metrics_address(self):
        return re.findall(r"serving metrics at http://(\S+)/metrics", self.log)[-1]

    def command(self, *words, **variables):
        return command(*words, env=environment(TROUPER_SERVER=self.address, **variables))

    def until(self, job_id, condition):
        return wait_until(lambda: condition(job := self.client.get(job_id)) and job)

    def in_mid_job(self, job_id, attempt=1):
        """Waits until that attempt has trained, and stored a checkpoint."""
        first = self.until(job_id, lambda job: job["attempts"] == attempt and job["runner"])
        before = (first["summary"] or {}).get("env_steps", 0) * (attempt > 1)
        return self.until(job_id, lambda job: job["summary"] and job["summary"]["env_steps"] > before)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def __exit__(self, *failure):
        self.client.close()
        self.channel.close()
        super().__exit__(*failure)
