"""Jobs that hold lambdas, arrays and a script's own classes."""

import json
import pickle
import pickletools
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from level_envs import Walk
from rig import command, environment, small_job, train
from torch import nn

import trouper
from trouper.digests import digest_of

SCRIPT = """
from __future__ import annotations
import json, pickle, sys
from functools import partial
import gymnasium as gym, numpy as np, torch, trouper
from trouper.algorithms import ActorCriticConfig
from trouper.optim import Adam

SCALE = 2.0

class Env(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Discrete(2)
    def __init__(self, table, bonus=0):
        self.table, self.bonus = table, bonus
    def set_bonus(self, bonus):
        self.bonus = bonus
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = int(self.np_random.integers(5))
        return self.table[self.row], {}
    def step(self, action):
        self.row += 1
        return self.table[self.row], SCALE * action + self.bonus, self.row == 9, False, {}

class Halved(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 2

class Encoder(torch.nn.Module):
    def __init__(self, shapes, gains):
        super().__init__()
        self.linear = torch.nn.Linear(3, 8)
        self.register_buffer("gains", torch.tensor(gains))
    def forward(self, parts):
        return self.linear(parts["obs"] * self.gains)

class Config(ActorCriticConfig):
    weight: float = 0.5

class Reinforce:
    def __init__(self, model, config: Config):
        self.model, self.config, self.optimizer = model, config, Adam(model, 0.01)
    @trouper.compiled
    def step(self, batch):
        loss = -batch.mean(self.model(batch.inputs).policy.log_prob(batch.actions) * batch.returns)
        self.optimizer.step(self.config.weight * loss)
        return {"loss": loss}
    def update(self, rollout):
        return trouper.mean_metrics([self.step(batch) for batch in rollout.minibatches(1, returns=rollout.rewards)])

class Bonus:
    count = 0
    def on_round(self, run):
        self.count += 1
        run.call_envs("set_bonus", self.count)

table = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
objects = {"env.kwargs.table": table, "network.encoder_kwargs.gains": np.float32([1, 2, 3])}
job = {
    "env": {"factory": Env, "wrappers": [Halved]}, "algorithm": {"name": Reinforce, "weight": 0.25},
    "network": {"encoder": Encoder}, "steps": 192, "rollout": {"shards": 2, "envs_per_shard": 2, "length": 8},
}
if sys.argv[1] == "train":
    results = [
        trouper.train(job, out, overrides=objects | more, callbacks=[Bonus()], progress=False)
        for out, more in (("whole", {"resources.actors": 0}), ("run", {"resources.actors": 2, "stop.at_step": 96}))
    ]
else:
    more = {"stop": {}, "resources.actors": 0}
    results = [trouper.resume("run", overrides=objects | more, callbacks=[Bonus()], progress=False)]
    policy = trouper.load_policy("run", overrides=objects)
    pickle.dump((policy, table, policy.act_batch(table)), open("../policy.pickle", "wb"))
    assert trouper.evaluate(policy, episodes=2).mean_return >= 0
print(json.dumps([[result.weights_sha256, result.inexact_reasons] for result in results]))
"""


def is_a_pickle(content):
    """Its first byte alone doesn't tell, since a file of arrays or of events begins with a length."""
    try:
        return content.startswith(pickle.PROTO) and bool(list(pickletools.genops(content)))
    except ValueError:
        return False


def python(*words, folder="."):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, cwd=folder, env=environment())
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.long
def test_what_a_program_with_no_file_defines_trains_on_ray_and_resumes_exactly():
    Path("work").mkdir()
    (whole, reasons), _ = json.loads(python("-c", SCRIPT, "train", folder="work"))
    assert json.loads(python("-c", SCRIPT, "resume", folder="work")) == [[whole, []]] == [[whole, reasons]]
    assert is_a_pickle(Path("policy.pickle").read_bytes())
    stored = [path.read_bytes() for path in Path("work").rglob("*") if path.is_file()]
    assert not any(b"cloudpickle" in content or is_a_pickle(content) for content in stored)
    refused = command("resume", "work/run", "steps=999")
    assert refused.returncode == 2
    assert "algorithm.name is Reinforce, which a script or a notebook defined" in refused.stderr
    check = "import pickle; p, x, wanted = pickle.load(open('policy.pickle', 'rb')); print(*(p.act_batch(x) == wanted))"
    assert set(python("-c", check).split()) == {"True"}


def test_a_lambda_and_a_partial_train_as_the_classes_behind_them_do():
    named = {
        "factory": "level_envs:Walk",
        "kwargs": {"length": 7},
        "wrappers": [{"TimeLimit": {"max_episode_steps": 5}}],
    }
    given = {"factory": lambda: Walk(7), "wrappers": [partial(gym.wrappers.TimeLimit, max_episode_steps=5)]}
    on_ray = train(trouper.Job(**small_job(given)), "given", **{"resources.actors": 2})
    assert on_ray.weights_sha256 == train(small_job(named), "named").weights_sha256
    assert "factory: ${object:lambda at env.factory}" in Path("given/job.yaml").read_text()
    again = {"env.factory": given["factory"], "env.wrappers": given["wrappers"], "steps": 320, "resources.actors": 0}
    assert trouper.resume("given", overrides=again, progress=False).exact


def test_a_resume_names_every_missing_object_and_notices_one_that_has_changed():
    def make(lengths):
        return Walk(int(lengths[0]))

    def resume(steps, **more):
        return trouper.resume("run", overrides={"steps": steps, **more}, progress=False)

    train(small_job({"factory": make, "kwargs": {"lengths": np.array([5, 6])}}))
    with pytest.raises(trouper.JobError, match=r"(?s)env.factory was a Python object \(make\).*'env.kwargs.lengths'"):
        resume(300)
    with pytest.raises(trouper.JobError, match="also takes env="):
        trouper.evaluate("run")
    assert trouper.evaluate("run", env=lambda: Walk(3), episodes=2).lengths == [3, 3]
    assert trouper.load_policy("run").act(np.zeros(2)) in (0, 1)
    assert resume(300, env={"factory": make, "kwargs": {"lengths": np.array([5, 6])}}).exact
    changed = resume(400, **{"env.factory": make, "env.kwargs.lengths": np.array([5, 7])})
    assert "env.kwargs.lengths has changed" in changed.inexact_reasons[0]


def test_a_network_that_was_an_object_is_passed_again_to_load_and_export_its_policy(caplog):
    def body(inputs):
        return nn.Linear(inputs, 5)

    train(small_job(Walk, network={"body": body}))
    with pytest.raises(trouper.JobError, match=r"overrides=\{'network.body': \.\.\.}"):
        trouper.load_policy("run")
    with pytest.raises(trouper.JobError, match="can't be changed"):
        trouper.load_policy("run", overrides={"network.body": body, "normalize.observations": False})
    assert "other code" not in caplog.text
    with pytest.raises(trouper.JobError, match="don't fit"):
        trouper.load_policy("run", overrides={"network.body": lambda inputs: nn.Linear(inputs, 6)})
    assert "network.body has other code" in caplog.text
    assert trouper.evaluate(trouper.load_policy("run", overrides={"network.body": body}), episodes=1).lengths == [11]


def test_an_object_that_no_other_process_can_have_trains_in_this_one_only():
    lock = threading.Lock()
    job = small_job(lambda: lock.locked() or Walk())
    with pytest.raises(trouper.JobError, match=r"env.factory.*can't be sent.*resources.actors to 0"):
        train(job, **{"resources.actors": 2})
    assert train(job).status == "succeeded"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": Walk()}, "env is a Walk.*pass a class or a function"),
        ({"seed": object()}, "seed can't be a"),
        ({"algorithm": {"lr": lambda done: 1e-3}}, "algorithm.lr"),
    ],
)
def test_an_object_where_none_can_stand_is_refused(keys, message):
    with pytest.raises(trouper.JobError, match=message):
        train(small_job("CartPole-v1") | keys)


def test_a_server_is_sent_no_object():
    with pytest.raises(trouper.JobError, match=r"env.factory is an object of this program"):
        trouper.Client("127.0.0.1:1").submit({"env": lambda: Walk()})


def test_the_callers_settings_of_torch_change_nothing_and_come_back():
    wanted = train(small_job("CartPole-v1"), "usual").weights_sha256
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            assert train(small_job("CartPole-v1")).weights_sha256 == wanted
            assert (torch.is_grad_enabled(), torch.get_default_dtype()) == (False, torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)


def defined(source):
    exec(source, variables := {"__name__": "__main__", "np": np})
    return digest_of(variables["make"]).hash


CELL = """
CONFIG, TABLE, UNUSED = {"names": {"a", "b"}, "gain": 1.5}, np.arange(3), 1
class Env:
    size = 4
    @property
    def gain(self):
        return [CONFIG[key] for key in CONFIG]
make = lambda: (Env(), TABLE)
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("1.5", "2.5", True),
        ('"b"', '"c"', True),
        ("arange(3)", "arange(1, 4)", True),
        ("size = 4", "size = 5", True),
        ("in CONFIG]", "in CONFIG if key]", True),
        ("3), 1", "3), 2", False),
        ("class Env:", "# a comment\n\nclass Env:", False),
    ],
)
def test_a_digest_follows_the_code_and_the_values_that_an_object_uses(old, new, counts):
    assert (defined(CELL.replace(old, new)) != defined(CELL)) == counts
