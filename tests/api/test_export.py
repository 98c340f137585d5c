import os
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium import spaces
from rig import Rig, command, replay_job, small_job, task, toy, train
from task_envs import Console, Spaced

import trouper
from trouper.api.evaluation import evaluate_run
from trouper.api.export import export

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def doubles_in(file):
    import onnx

    graph = onnx.shape_inference.infer_shapes(onnx.load(file)).graph
    values = [
        own.name
        for own in (*graph.value_info, *graph.output)
        if own.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE
    ]
    return values + [own.name for own in graph.initializer if own.data_type == onnx.TensorProto.DOUBLE]


def exported(job):
    import onnxruntime

    train(job)
    export("run", Path("out/policy.onnx"))
    assert os.listdir("out") == ["policy.onnx"]
    session = onnxruntime.InferenceSession("out/policy.onnx")
    leaves = trouper.load_policy("run").saved.spaces.inputs
    if not any(leaf.dtype in ("float64", "int64") for leaf in leaves if leaf.kind == "real"):
        assert not doubles_in("out/policy.onnx")
    names = [output.name for output in session.get_outputs()]
    return trouper.load_policy("run"), lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


@pytest.mark.parametrize(
    "job",
    [
        small_job("Hopper-v5", algorithm={"lr": 0.01}),
        small_job(toy("Sign"), algorithm={"name": "impala", "lr": 0.01}, steps=1000),
        replay_job("sac", toy("Strict", actions="uneven")),
        replay_job("sac", "FrozenLake-v1"),
        small_job(task("Spot"), algorithm={"lr": 0.01}, normalize={"pixels": True}, steps=64),
        replay_job("td3", "Pendulum-v1", network={"encoder": "own_code:Habits"}),
        replay_job("dqn", task("Spot", shape=(2, 9, 9, 3), row_axis=1), algorithm={"distributional": True}),
    ],
    ids=lambda job: job["algorithm"].get("name", "ppo"),
)
def test_the_graph_acts_as_the_policy_on_raw_observations_in_any_batch(job):
    policy, run = exported(job)
    observations = Rig(job).collect()[0].observations["obs"].reshape(18, *policy._spaces.leaves[0].shape)
    expected = np.array([policy.act(observation) for observation in observations])
    for count in (1, 18):
        found = run({"obs": observations[:count]})["action"]
        assert (found.shape, found.dtype) == (expected[:count].shape, expected.dtype)
        np.testing.assert_allclose(found, expected[:count], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "width", "encoder"), [("lstm", 128, "nature"), ("gru", 64, "resnet")])
@pytest.mark.long_after_the_first
def test_a_recurrent_masked_dict_policy_matches_across_episode_starts_without_the_critics_keys(kind, width, encoder):
    network = {"memory": kind, "critic_only": ["cell"], "encoder": encoder}
    policy, run = exported(
        small_job(task("Console", where="obs", picture=True), network=network, algorithm={"lr": 3e-3})
    )
    env = Console(where="obs", picture=True)
    for seed in range(4):
        (observation, _), memory, over = env.reset(seed=seed), np.zeros((1, width), np.float32), False
        policy.reset()
        while not over:
            inputs = {f"obs.{key}": observation[key][None] for key in ("level", "view")}
            found = run({**inputs, "mask": observation["action_mask"][None] > 0, "memory": memory})
            action, memory = policy.act(observation), found.pop("next_memory")
            expected = {
                "aim": action["aim"],
                "gears": action["gears"],
                "rest.0": action["rest"][0],
                "rest.1": action["rest"][1],
            }
            assert list(found) == [f"action.{name}" for name in expected]
            for values, wanted in zip(found.values(), expected.values(), strict=True):
                np.testing.assert_allclose(values[0], wanted, atol=1e-5, rtol=0)
            observation, _, _, over, _ = env.step(action)


def test_unusual_dtypes_and_shapes_pass_through_the_graph():
    boxes = [
        spaces.Box(0, 9, shape, dtype) for shape, dtype in [((), np.float16), ((2,), np.uint16), ((2, 2), np.int64)]
    ]
    Spaced.GIVEN = (
        spaces.Tuple([*boxes, spaces.MultiBinary(2), spaces.MultiDiscrete([[2, 3]], start=[[-1, 4]])]),
        spaces.Tuple(boxes),
    )
    policy, run = exported(small_job(task("Spaced")))
    observation = Spaced.GIVEN[0].sample()
    found = run({f"obs.{i}": np.array([part]) for i, part in enumerate(observation)})
    np.testing.assert_equal([values[0] for values in found.values()], list(policy.act(observation)))


def test_a_wide_integer_box_exports_and_keys_that_collide_are_refused():
    Spaced.GIVEN = spaces.Box(0, 1, (3,)), spaces.Box(0, 10**6, (4,), np.int64)
    policy, run = exported(small_job(task("Spaced"), algorithm={"lr": 0.01}))
    assert run({"obs": np.ones((1, 3), "f")})["action"][0] == pytest.approx(policy.act([1, 1, 1]), abs=5)
    Spaced.GIVEN = Spaced.GIVEN[0], spaces.Dict({"a.b": spaces.Discrete(2), "a": spaces.Dict(b=spaces.Discrete(2))})
    train(small_job(task("Spaced")), "other")
    with pytest.raises(trouper.JobError, match="joined by dots"):
        export("other", Path("p.onnx"))


def test_the_command_names_the_ends_and_the_file_holds_no_paths():
    train(small_job("CartPole-v1"))
    done = command("export", "run", "--onnx", "p.onnx")
    assert (done.returncode, done.stderr) == (0, "")
    assert "input obs: tensor(float) ['batch', 4]\noutput action: tensor(int64) ['batch']" in done.stdout
    assert b".py" not in Path("p.onnx").read_bytes()


def test_a_graph_that_differs_from_the_policy_is_not_written():
    train(small_job("Pendulum-v1", network={"encoder": "own_code:Fickle"}))
    Path("p.onnx").write_text("earlier")
    with pytest.raises(trouper.RunError, match="nothing was written"):
        export("run", Path("p.onnx"))
    assert (sorted(os.listdir()), Path("p.onnx").read_text()) == (["p.onnx", "run"], "earlier")


def frames(file):
    reader = imageio_ffmpeg.read_frames(file)
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader])


@pytest.mark.parametrize(
    ("env", "file", "shape"),
    [
        ("CartPole-v1", "-a b:c.mp4", (400, 600)),
        ({"factory": "gymnasium.envs.classic_control:MountainCarEnv"}, "films/a.GIF", (400, 600)),
        ({"id": "ALE/Pong-v5", "kwargs": {"img_height": 16, "img_width": 16}}, "a.mp4", (210, 160)),
    ],
)
def test_a_video_shows_an_episode(env, file, shape):
    train(small_job(env, shards=1, envs=1, steps=1))
    evaluate_run("run", ["evaluation={episodes: 1, max_length: 7}"], video=Path(file))
    film = frames(str(Path(file).absolute()))
    assert film.shape[1:3] == shape
    assert len(film) >= 7
    assert (film[0] != film[-1]).any()


def test_a_video_that_cannot_be_made_says_why_and_leaves_no_file():
    train(small_job(toy("Counter")))
    for file, error, cause in [
        ("a.avi", trouper.JobError, r"\.mp4 or \.gif"),
        ("a.mp4", trouper.RunError, r"render\(\) must give"),
        ("run/job.yaml/a.gif", trouper.JobError, "can't write"),
    ]:
        with pytest.raises(error, match=cause):
            evaluate_run("run", video=Path(file))
    assert os.listdir() == ["run"]


def test_the_graph_has_the_opset_that_is_asked_for():
    import onnx

    train(small_job("Pendulum-v1", network={"memory": "gru"}))
    for opset in (11, 17, 21):
        export("run", "policy.onnx", opset=opset)
        onnx.checker.check_model(model := onnx.load("policy.onnx"), full_check=True)
        assert [own.version for own in model.opset_import if not own.domain] == [opset]
    with pytest.raises(trouper.JobError, match="opset must be from 11 to"):
        export("run", "policy.onnx", opset=99)
