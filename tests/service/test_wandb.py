import json
import shutil
from pathlib import Path

import psutil
import pytest
from rig import TENSOR_CARTPOLE, rows, small_job, toy, train
from servers import free_port
from wandb.proto.wandb_internal_pb2 import Record

import trouper
from trouper.api.training import Launch, train_draft
from trouper.spec.draft import Draft
from trouper.telemetry.observer import Observer

KEY = "0123456789abcdef" * 2 + "01234567"
_BLOCK, _HEADER = 32768, 7


@pytest.fixture(autouse=True)
def kept_on_this_machine(monkeypatch, tmp_path):
    variables = {"MODE": "offline", "BASE_URL": f"http://127.0.0.1:{free_port()}", "ERROR_REPORTING": "false"}
    for name, value in {**variables, "API_KEY": KEY, "CONFIG_DIR": str(tmp_path / "config")}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


def records(file):
    """An offline run is a LevelDB log: blocks of pieces, each with a checksum, a length and a kind."""
    content, at, pieces = file.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces += content[at + _HEADER : (at := at + _HEADER + size)]
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""
        at += -at % _BLOCK * (-at % _BLOCK < _HEADER)


def read_back(file):
    found = {"history": []}
    for record in records(file):
        if (kind := record.WhichOneof("record_type")) == "history":
            items = record.history.item
            found[kind].append({".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items})
        else:
            found[kind] = getattr(record, kind)
    return found


def test_an_offline_run_holds_the_config_metrics_video_and_policy_and_goes_on_after_a_resume():
    job = small_job(TENSOR_CARTPOLE, shards=1, envs=1, length=10, steps=150, checkpoint={"every_steps": 100})
    train(job, **{"tracking.wandb": {"project": "tests", "video": False}})
    shutil.rmtree(max(Path("run/checkpoints").glob("step-*")))
    trouper.resume("run", overrides={"tracking.wandb.video": True}, progress=False)
    first, second = map(read_back, sorted(Path("run/wandb").glob("offline-run-*/*.wandb")))

    assert (second["run"].run_id, second["run"].project) == (first["run"].run_id, "tests")
    config = {item.key: json.loads(item.value_json) for item in first["run"].config.update}
    assert config["env"]["id"] == "CartPole-v1"
    assert [row["env_steps"] for row in first["history"]] == [row["env_steps"] for row in rows("run")]
    *again, video = second["history"]
    assert [row["env_steps"] for row in again] == [110, 120, 130, 140, 150]
    assert [row["value_loss"] for row in again] == [row["value_loss"] for row in rows("run")[-5:]]
    assert next(Path("run/wandb").glob(f"*/files/{video['video.path']}")).stat().st_size > 1000
    for entry in second["artifact"].manifest.contents:
        Path("policy", entry.path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(entry.local_path, Path("policy", entry.path))
    state = [0.1, 0.2, 0.0, -0.1]
    assert trouper.load_policy("policy").value(state) == trouper.load_policy("run").value(state)
    assert not any(KEY.encode() in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_training_goes_on_when_the_tracker_is_killed():
    class Killer(Observer):
        killed = 0

        def row(self, row):
            for child in psutil.Process().children():
                if child.status() != psutil.STATUS_ZOMBIE and "trouper.telemetry.wandb_tracker" in child.cmdline():
                    child.kill()
                    self.killed += 1

    job = small_job("CartPole-v1")
    result = train_draft(Draft.of({**job, "tracking": {"wandb": True}}), "run", Launch(observer=(killer := Killer())))
    assert (result.weights_sha256, killer.killed > 0) == (train(job, "untracked").weights_sha256, True)


@pytest.mark.long
def test_with_wandb_out_of_reach_the_run_is_kept_offline(capfd):
    result = train(small_job("CartPole-v1"), **{"tracking.wandb": {"mode": "online", "video": False}})
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert [row["env_steps"] for row in read_back(file)["history"]][-1] == result.env_steps
    assert "wandb sync" in capfd.readouterr().err


def test_wandb_gets_no_credential_and_takes_its_own_project_and_a_long_tag(monkeypatch, caplog):
    monkeypatch.setenv("WANDB_PROJECT", "from-the-variable")
    env = toy("Guarded", url="https://me:open-sesame@x.example", token="hunter-two")
    train(small_job(env, tracking={"wandb": {"video": False, "tags": ["x" * 70]}}))
    sent = read_back(next(Path("run/wandb").glob("offline-run-*/*.wandb")))
    assert (sent["run"].project, list(sent["run"].tags)) == ("from-the-variable", ["x" * 64])
    assert (len(sent["artifact"].manifest.contents), "tags of up to 64" in caplog.text) == (4, True)
    contents = b"".join(path.read_bytes() for path in Path("run/wandb").rglob("*") if path.is_file())
    assert (b"x.example" in contents, b"sesame" in contents, b"hunter" in contents) == (True, False, False)
