"""`trouper push` and hf://, with the Hub's real client and a local stand-in for its server."""

import json
import sys
import threading
from pathlib import Path

import pytest
import yaml
from hub_stand_in import TOKEN, Handler, Hub, Refusal
from huggingface_hub import ModelCard, constants
from rig import HELPERS, KUHN, command, replay_job, small_job, toy, train

import trouper
from trouper.api.evaluation import evaluate_run
from trouper.api.export import export
from trouper.api.league import standings, tournament
from trouper.api.sharing import push
from trouper.report.page import write_report

OBSERVATION = [0.1, 0.2, 0.0, -0.1]
PLANTED = """
import gymnasium, torch
open("imported", "w").close()
make = lambda: gymnasium.make("CartPole-v1")
wrap = lambda env: env
gymnasium.register("Planted-v0", make) if "Planted-v0" not in gymnasium.registry else None
class Encoder(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
    def forward(self, observations):
        return observations["obs"]
"""


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": ""}
        for name, value in (settings | {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": "home"}).items():
            monkeypatch.setenv(name, value)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}).items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()


def pushed(job, repo="me/run", out="run", code=None):
    result = train(job, out)
    return result, str(push(out, repo, None, False, code))


def test_the_commands_push_a_run_with_its_card_and_score_it(hub):
    result = train(small_job("CartPole-v1", evaluation={"episodes": 2}))
    done = command("push", "run", "me/cartpole")
    assert done.stdout == f"hf://me/cartpole@{list(hub.commits['me/cartpole'])[-1]}\n", done.stderr
    card = ModelCard(hub.files("me/cartpole")["README.md"].decode())
    assert (card.data.library_name, card.data.pipeline_tag) == ("trouper", "reinforcement-learning")
    assert card.data.eval_results[0].metric_value == pytest.approx(result.mean_return, abs=1e-3)
    assert result.weights_sha256 in card.text
    assert json.loads(command("eval", "hf://me/cartpole", "--json").stdout) == evaluate_run("run").as_dict()


def test_every_reader_of_runs_takes_an_address():
    job = small_job("CartPole-v1")
    pushed(job)
    local, shared = (trouper.load_policy(run).probabilities(OBSERVATION) for run in ("run", "hf://me/run"))
    assert (local == shared).all()
    assert export("hf://me/run", Path("policy.onnx"))
    assert write_report(["hf://me/run", "run"], Path("report.html")) == 2
    warm = [train(job, str(i), **{"network.init_from": run}) for i, run in enumerate(["run", "hf://me/run"])]
    assert warm[0].weights_sha256 == warm[1].weights_sha256
    assert "hf://me/run@" in Path("1/job.yaml").read_text()
    further = trouper.resume("hf://me/run", "further", overrides={"steps": 512, "resources.actors": 0}, progress=False)
    assert further.weights_sha256 == train(job, "straight", steps=512).weights_sha256


def test_a_league_and_a_frozen_policy_come_from_the_hub():
    pushed(small_job(KUHN, league={"snapshot_every_steps": 64}))
    assert standings("hf://me/run") == standings("run")
    assert tournament("run", ["hf://me/run"], 4, False)["payoff"] == tournament("run", ["run"], 4, False)["payoff"]
    jobs = [small_job(KUHN, policies={"player_0": {"frozen": run}}) for run in ("run", "hf://me/run")]
    assert train(jobs[0], "a").weights_sha256 == train(jobs[1], "b").weights_sha256


def test_a_later_push_replaces_the_run_and_an_address_keeps_its_commit(hub):
    first, address = pushed(small_job("CartPole-v1"), out="first")
    second, _ = pushed(small_job("CartPole-v1", steps=64), out="second")
    assert len({name.split("/")[1] for name in hub.files("me/run") if name.startswith("checkpoints/")}) == 1
    for run, result in ((address, first), ("hf://me/run", second)):
        assert trouper.load_policy(run).value(OBSERVATION) == trouper.load_policy(result.path).value(OBSERVATION)


def test_no_replay_or_local_path_is_published(hub, tmp_path):
    job = replay_job("dqn", "CartPole-v1", steps=64)
    train(job, "origin")
    pushed(job | {"network": {"init_from": "origin"}})
    assert not [name for name, content in hub.files("me/run").items() if str(tmp_path).encode() in content]
    assert not trouper.resume(
        "hf://me/run", "more", overrides=["steps=128", "resources.actors=0"], progress=False
    ).exact


@pytest.mark.parametrize(
    "keys",
    [
        {"env": {"factory": "planted:make"}},
        {"env": "planted:Planted-v0"},
        {"env": {"id": "CartPole-v1", "wrappers": ["planted:wrap"]}},
        {"network": {"encoder": "planted:Encoder"}},
    ],
)
def test_a_strangers_code_is_imported_only_with_consent(keys):
    Path("project").mkdir()
    Path("project/planted.py").write_text(PLANTED)
    Path("project/job.json").write_text(json.dumps(small_job("CartPole-v1", steps=32) | keys))
    pushed("project/job.json", code=Path("project"))
    Path("project/planted.py").rename("planted.py")  # where it would be found, if it were looked for
    Path("imported").unlink()
    del sys.modules["planted"]
    calls = [lambda: evaluate_run("hf://me/run"), lambda: trouper.resume("hf://me/run", "more", overrides=["steps=64"])]
    networks = [
        lambda: trouper.load_policy("hf://me/run"),
        lambda: export("hf://me/run", Path("policy.onnx")),
        lambda: train(small_job("CartPole-v1", steps=32, network={"init_from": "hf://me/run"}), "warm"),
    ]
    for call in calls + networks * ("network" in keys):
        with pytest.raises(trouper.JobError, match=r"would import or open 'planted:.*--trust-code"):
            call()
    if "network" not in keys:  # The policy needs none of it.
        assert trouper.load_policy("hf://me/run").act(OBSERVATION) in (0, 1)
        assert evaluate_run("hf://me/run", ["env=CartPole-v1"]).episodes
    write_report(["hf://me/run"], Path("report.html"))
    assert not Path("imported").exists()
    Path("planted.py").unlink()
    assert evaluate_run("hf://me/run", trust_code=True).episodes
    assert "cache" in sys.modules.pop("planted").__file__


def test_a_strangers_job_file_cannot_differ_from_its_checkpoint(hub):
    pushed(small_job("CartPole-v1"))
    Path("planted.py").write_text(PLANTED)
    job = yaml.safe_load(hub.files("me/run")["job.yaml"]) | {"env": {"factory": "planted:make"}}
    hub.commit("me/run", hub.files("me/run") | {"job.yaml": yaml.dump(job).encode()})
    trouper.resume("hf://me/run", "more", overrides=["steps=300", "resources.actors=0"], progress=False)
    assert not Path("imported").exists()


def test_what_goes_wrong_is_said_plainly(hub, monkeypatch):
    train(small_job("CartPole-v1", steps=32))
    hub.commit("me/other", {"model.bin": b"precious"})
    push("run", "me/public", None, False, None)
    push("run", "me/secret", None, True, None)
    assert trouper.load_policy("hf://me/secret")
    for call, message in [
        (lambda: push("run", "me/other", None, False, None), "holds something other than a Trouper run"),
        (lambda: push("run", "me/public", None, True, None), "exists and is public"),
        (lambda: push("run", "nameless", None, False, None), "write hf://OWNER/NAME"),
        (lambda: trouper.load_policy("hf://me/other"), "holds no Trouper run"),
        (lambda: trouper.load_policy("hf://me/none"), "doesn't exist, or your token"),
        (lambda: trouper.load_policy("hf://me/public@v9"), "no such revision"),
    ]:
        with pytest.raises(trouper.JobError, match=message):
            call()
    assert hub.files("me/other") == {"model.bin": b"precious"}
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", "no-token")
    with pytest.raises(trouper.JobError, match="hf auth login"):
        push("run", "me/new", None, False, None)


def test_credentials_give_way_to_variables_which_need_consent(hub, monkeypatch, caplog):
    monkeypatch.setenv("PYTHONPATH", str(HELPERS))
    pushed(small_job(toy("Guarded", url="https://me:open-sesame@x.example", token="hunter-two")))
    assert not [name for name, content in hub.files("me/run").items() if b"sesame" in content or b"hunter" in content]
    assert "env.kwargs.token names ${env:TOKEN}, env.kwargs.url names ${env:URL_SECRET}" in caplog.text
    with pytest.raises(trouper.JobError, match=r"'URL_SECRET'.*--trust-code"):
        evaluate_run("hf://me/run")
    monkeypatch.setenv("TOKEN", "mine")
    monkeypatch.setenv("URL_SECRET", "open-sesame")
    assert evaluate_run("hf://me/run", trust_code=True).episodes
    monkeypatch.setenv("POSTGRES_PASSWORD", "trouper")
    monkeypatch.setenv("SORT_KEY", "episode_return")
    push("run", "me/run", None, False, None)
    Path("code").mkdir()
    Path("code/settings.py").write_text("TOKEN = 'hunter-two'")
    with pytest.raises(trouper.JobError, match=r"code/settings\.py holds the value of the job's token"):
        push("run", "me/run", None, False, Path("code"))


def test_when_the_hub_fails_a_cached_run_is_used_only_if_it_was_asked_for(monkeypatch):
    _, commit = pushed(small_job("CartPole-v1", steps=32))
    trouper.load_policy("hf://me/run")

    def fail(*_):
        raise Refusal(500, "InternalError")

    monkeypatch.setattr(Handler, "describe", fail)
    with pytest.raises(trouper.RunError, match="HF_HUB_OFFLINE=1"):
        trouper.load_policy("hf://me/run")
    assert trouper.load_policy(commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert trouper.load_policy("hf://me/run")
