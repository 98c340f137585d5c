"""The committed Compose and Kubernetes files, brought up under names and ports of their own."""

import json
import os
import shlex
import subprocess
from pathlib import Path

from rig import ROOT, wait_until
from servers import free_port, listens

NAME = "trouper-test"
IMAGE = os.environ.get("IMAGE") or "trouper:test"
WITH_GRAFANA = os.environ.get("GRAFANA") != "0"
WORKER_CPUS = 5  # as Ray counts them, so that three jobs run side by side on any machine


def run(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, timeout=3600, **options)
    assert done.returncode == 0, f"{shlex.join(map(str, words))}\n{done.stdout[-5000:]}\n{done.stderr[-5000:]}"
    return done.stdout


def in_one_process(job):
    """The weights that the image gives with no cluster."""
    script = "import json, sys, trouper; print(trouper.train(json.load(sys.stdin), '/tmp/run').weights_sha256)"
    alone = json.dumps({**job, "resources": {"actors": 0}})
    return run("docker", "run", "--rm", "-i", "--network=none", IMAGE, "python", "-c", script, input=alone).strip()


class Compose:
    def __init__(self):
        self.ports = {name: free_port() for name in ("api", "prometheus", "grafana")}
        names = {"api": "TROUPER_PORT", "prometheus": "PROMETHEUS_PORT", "grafana": "GRAFANA_PORT"}
        self.variables = {names[name]: str(port) for name, port in self.ports.items()}
        self.variables |= {"TROUPER_IMAGE": IMAGE, "WORKER_CPUS": str(WORKER_CPUS), "WORKERS": "2"}

    def compose(self, *words):
        return run("docker", "compose", "--project-name", NAME, *words, cwd=ROOT, env=os.environ | self.variables)

    def up(self):
        self.compose("up", "--build", "--detach", "--wait", *(() if WITH_GRAFANA else ("api", "prometheus")))

    def down(self):
        self.compose("down")

    def remove(self):
        self.compose("down", "--volumes", "--timeout=5")

    def token(self):
        return self.compose("exec", "-T", "api", "cat", "/secrets/api/token")

    def workers(self):
        """By the host names that events give."""
        return {container[:12] for container in self.compose("ps", "--quiet", "ray-worker").split()}

    def faults(self, worker):
        """Each comes with whether it costs a restart."""
        yield lambda: run("docker", "kill", worker), True

    def stop(self, worker):
        run("docker", "stop", "--time=35", worker)

    def scale(self, workers):
        self.compose("up", "--detach", "--no-recreate", "--no-deps", f"--scale=ray-worker={workers}", "ray-worker")

    def logs(self):
        return self.compose("logs", "--tail=60", "api", "ray-head", "ray-worker")


class Kubernetes:
    def __init__(self):
        self.ports = {name: free_port() for name in ("api", "prometheus", "grafana")}
        self._forwards = {}
        run("docker", "build", "--file", "deploy/Dockerfile", "--tag", IMAGE, ".", cwd=ROOT)
        if load := os.environ.get("LOAD_IMAGE"):
            run(*shlex.split(load), IMAGE)

    def kubectl(self, *words):
        return run("kubectl", "--namespace", NAME, *words)

    def apply(self, folder, **keys):
        (overlay := Path(folder.replace("/", "-")).absolute()).mkdir(exist_ok=True)
        name, _, tag = IMAGE.rpartition(":")
        keys |= {"resources": [os.path.relpath(ROOT / folder, overlay)], "namespace": NAME}
        keys |= {"images": [{"name": "trouper", "newName": name, "newTag": tag}]}
        (overlay / "kustomization.yaml").write_text(json.dumps(keys))
        self.kubectl("apply", "-k", overlay, "--warnings-as-errors")

    def up(self):
        cpus = {"op": "add", "path": "/spec/template/spec/containers/0/env/-"}
        cpus |= {"value": {"name": "NODE_CPUS", "value": str(WORKER_CPUS)}}
        patches = [{"target": {"kind": "Deployment", "name": "ray-worker"}, "patch": json.dumps([cpus])}]
        self.apply("k8s/overlays/local", patches=patches, replicas=[{"name": "grafana", "count": int(WITH_GRAFANA)}])
        self.kubectl("rollout", "status", "deployment", "--timeout=10m")
        for name in ("api", "prometheus", *["grafana"] * WITH_GRAFANA):
            self._forward(name)

    def _forward(self, name):
        self._stop_forwarding([name])
        ports = f"{self.ports[name]}:{'grpc' if name == 'api' else 'http'}"
        words = ["kubectl", "--namespace", NAME, "port-forward", f"service/{name}", ports]
        self._forwards[name] = subprocess.Popen(words, stdout=subprocess.DEVNULL)
        wait_until(lambda: listens(self.ports[name]))

    def _stop_forwarding(self, names):
        for process in filter(None, [self._forwards.pop(name, None) for name in list(names)]):
            process.kill()
            process.wait()

    def down(self):
        self._stop_forwarding(self._forwards)
        for which in ("api", "--all"):
            self.kubectl("delete", "deployments", which, "--cascade=foreground")

    def remove(self):
        self._stop_forwarding(self._forwards)
        self.kubectl("delete", "namespace", NAME, "--ignore-not-found")

    def token(self):
        return self.kubectl("exec", "deployment/api", "--container=api", "--", "cat", "/secrets/api/token")

    def workers(self):
        return set(self.kubectl("get", "pods", "-l", "app=ray-worker", "-o=jsonpath={.items[*].metadata.name}").split())

    def faults(self, worker):
        def delete_the_api():
            self.kubectl("delete", "pods", "-l", "app=api")
            self.kubectl("wait", "--for=condition=Ready", "pods", "-l", "app=api", "--timeout=5m")
            self._forward("api")

        yield lambda: self.stop(worker), False
        yield delete_the_api, True
        yield lambda: self.kubectl("delete", "pods", "-l", "app=ray-head"), True

    def stop(self, worker):
        self.kubectl("delete", "pod", worker)

    def scale(self, workers):
        self.kubectl("scale", "deployment/ray-worker", f"--replicas={workers}")

    def logs(self):
        pods = self.kubectl("get", "pods,events")
        return pods + self.kubectl(
            "logs",
            "-l",
            "app in (api, ray-head, ray-worker)",
            "--all-containers",
            "--prefix",
            "--tail=60",
            "--ignore-errors",
        )
