"""What can be checked of the deployment files without an engine or a cluster."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml
from dashboards import MONITORING, every_query
from deployments import run
from rig import ROOT, environment

OVERLAYS = ["base", *(f"overlays/{folder.name}" for folder in sorted((ROOT / "k8s/overlays").iterdir())), "submit"]
NEED_NO_ATTENTION = {"secrets"}  # which runs once


@pytest.fixture
def compose(program):
    plugin = (
        shutil.which("docker") and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    words = ["docker", "compose"] if plugin else [program("docker-compose")]
    return lambda *files: json.loads(run(*words, *(f"--file={f}" for f in files), "config", "--format=json", cwd=ROOT))


@pytest.fixture
def rendered(program):
    return lambda folder: list(yaml.safe_load_all(run(program("kubectl"), "kustomize", ROOT / "k8s" / folder)))


@pytest.mark.parametrize("overrides", [[], ["deploy/compose.gpu.yml"]])
def test_compose_publishes_on_loopback_only_and_looks_after_each_service(compose, overrides):
    services = compose("docker-compose.yml", *overrides)["services"]
    assert services.keys() == {folder.name for folder in (ROOT / "services").iterdir() if folder.is_dir()}
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == ["127.0.0.1"] * 3
    for name in services.keys() - NEED_NO_ATTENTION:
        assert (services[name]["restart"], "healthcheck" in services[name]) == ("unless-stopped", True), name
    mounts = [volume for service in services.values() for volume in service["volumes"]]
    assert not [volume for volume in mounts if volume["type"] == "bind"]  # A checkout may be private to its owner.
    for name in (name for name, service in services.items() if "wget" in str(service.get("healthcheck"))):
        assert services[name]["environment"]["http_proxy"] == "", name
    assert [volume["source"] for volume in services["ray-worker"]["volumes"]] == ["ray-secrets"]
    assert (
        len({service["image"] for service in services.values() if service.get("image", "").startswith("trouper")}) == 1
    )
    assert ("cuda" in json.dumps(services["secrets"]["build"])) == bool(overrides)


@pytest.mark.parametrize("folder", OVERLAYS)
def test_each_overlay_renders_restricted_pods_whose_volumes_exist(rendered, folder):
    found = rendered(folder)
    names = {(item["kind"], item["metadata"]["name"]) for item in found}
    assert {item["metadata"].get("namespace") for item in found if item["kind"] != "Namespace"} == {"trouper"}
    assert "Secret" not in {kind for kind, _ in names}
    pods = [(item["kind"], item["spec"]["template"]["spec"]) for item in found if item["kind"] in ("Deployment", "Job")]
    assert pods
    for kind, pod in pods:
        assert (pod["securityContext"]["runAsNonRoot"], "seccompProfile" in pod["securityContext"]) == (True, True)
        for container in pod["containers"] + pod.get("initContainers", []):
            context = container["securityContext"]
            assert (context["allowPrivilegeEscalation"], context["capabilities"]) == (False, {"drop": ["ALL"]})
            assert all({"cpu", "memory"} <= container["resources"][part].keys() for part in ("requests", "limits"))
        assert kind == "Job" or {"readinessProbe", "livenessProbe"} <= pod["containers"][0].keys()
        for volume in pod.get("volumes", ()):
            assert "configMap" not in volume or ("ConfigMap", volume["configMap"]["name"]) in names
            claim = volume.get("persistentVolumeClaim")
            assert not claim or ("PersistentVolumeClaim", claim["claimName"]) in names


def test_compose_and_kubernetes_run_the_same_images_and_dashboards(compose, rendered):
    found, services = rendered("base"), compose("docker-compose.yml")["services"]
    deployments = {item["metadata"]["name"]: item["spec"]["template"] for item in found if item["kind"] == "Deployment"}
    images = {name: template["spec"]["containers"][0]["image"] for name, template in deployments.items()}
    for name, service in services.items():
        if "image" not in service:
            service["image"] = re.search(r"FROM (\S+)", (ROOT / "services" / name / "Dockerfile").read_text())[1]
    assert images == {name: services[name]["image"] for name in services.keys() - NEED_NO_ATTENTION}
    files = {name for item in found if item["kind"] == "ConfigMap" for name in item["data"]}
    assert files >= {file.name for file in MONITORING.glob("dashboards/*")}


@pytest.mark.parametrize("folder", ["base", "overlays/local"])
def test_redis_stays_within_its_pod_and_the_api_asks_for_its_disk(rendered, folder):
    deployments = (item for item in rendered(folder) if item["kind"] == "Deployment")
    containers = {item["metadata"]["name"]: item["spec"]["template"]["spec"]["containers"][0] for item in deployments}
    arguments, limit = containers["redis"]["args"], containers["redis"]["resources"]["limits"]["memory"]
    assert 2 * int(arguments[arguments.index("--maxmemory") + 1].removesuffix("gb")) <= int(limit.removesuffix("Gi"))
    assert "ephemeral-storage" in containers["api"]["resources"]["requests"]


def test_the_kuberay_example_fits_its_overlay_and_the_image():
    folder = ROOT / "k8s/overlays/kuberay"
    cluster = yaml.safe_load((folder / "raycluster.example.yaml").read_text())
    name, spec = cluster["metadata"]["name"], cluster["spec"]
    assert f"{name}-head-svc.{cluster['metadata']['namespace']}:6379" in (folder / "api.yaml").read_text()
    assert f"ray=={spec['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    assert (spec["authOptions"]["mode"], spec["headGroupSpec"]["rayStartParams"]["memory"]) == ("token", "0")
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        container = group["template"]["spec"]["containers"][0]
        ports = {str(container[probe]["tcpSocket"]["port"]) for probe in ("readinessProbe", "livenessProbe")}
        assert ports == {group["rayStartParams"]["node-manager-port"]}


def test_the_alerts_fire_when_they_should_and_each_is_tested_and_explained(program):
    run(program("promtool"), "check", "config", MONITORING / "prometheus.yml")
    run(program("promtool"), "test", "rules", MONITORING / "alerts_test.yml")
    for name in re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text()):
        assert f"alertname: {name}\n" in (MONITORING / "alerts_test.yml").read_text()
        assert f"`{name}`" in (ROOT / "docs/operations.md").read_text()


def test_the_committed_dashboards_are_the_generated_ones_and_their_queries_parse(program):
    run(sys.executable, MONITORING / "make_dashboards.py", ".")
    made = {file.name: file.read_text() for file in Path().iterdir()}
    assert made == {file.name: file.read_text() for file in MONITORING.glob("dashboards/*")}, "run `make dashboards`"
    rules = [
        {"record": f"r{i}", "expr": text.replace("$__rate_interval", "1m")}
        for i, text in enumerate(every_query().values())
    ]
    Path("rules.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    run(program("promtool"), "check", "rules", "rules.yml")


def test_secrets_are_random_and_made_once():
    def made(folder):
        Path(folder).mkdir(exist_ok=True)
        run(sys.executable, ROOT / "deploy/container/make_secrets.py", "files", folder)
        return {str(file.relative_to(folder)): file.read_text() for file in Path(folder).glob("*/*")}

    first = made("a")
    assert len(set(first.values()) | set(made("b").values())) == 12
    Path("a/redis/url").unlink()
    assert made("a") == first
    assert first["redis/password"] in first["redis/url"]


def test_a_containers_ray_head_contacts_nothing_but_itself(program):
    """In namespaces with no way out, so that it never could. The head would ask which cloud it is on as it starts."""
    closed = [program("unshare"), "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*closed, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    trace = "strace -f --seccomp-bpf -o trace -e trace=connect,sendto,sendmmsg"
    script = f"""
        ip link set lo up && hostname localhost
        {trace} python "$0" head >log 2>&1 &
        until grep -qs 'has started' log; do sleep 0.5; done; sleep 2; cat trace
    """
    path = ":".join(str(Path(name).parent) for name in (sys.executable, program("ip"), program("strace")))
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        variables = {"HOME": short, "RAY_TMPDIR": short, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        variables = environment(**variables, RAY_AUTH_TOKEN="0" * 32, PATH=f"{path}:{os.environ['PATH']}")
        trace = run(*closed, "timeout", "120", "sh", "-c", script, ROOT / "deploy/container/node.py", env=variables)
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert {address.removeprefix("::ffff:") for address in addresses} - {"::1"} == {"127.0.0.1"}
    assert "htons(53)" not in trace  # A name server may be on loopback.
