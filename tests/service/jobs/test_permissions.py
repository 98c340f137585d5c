from pathlib import Path

import pytest
from rig import small_job, train

from trouper.algorithms.configs import ALGORITHMS
from trouper.algorithms.configs.on_policy import AutoConfig
from trouper.league.settings import PolicySettings
from trouper.service.jobs.errors import NotAllowed
from trouper.service.jobs.permissions import Permissions
from trouper.spec.draft import Draft
from trouper.spec.job import Job

ENV = {"id": "CartPole-v1"}
GAME = {"source": "pettingzoo", "id": "classic/tictactoe-v3"}
IMPORTING = {
    "env.id": {"env": "mine:Maze-v0"},
    "env.factory": {"env": {"factory": "mine:make"}},
    "env.wrappers": {"env": {**ENV, "wrappers": ["mine.inner:Wrap"]}},
    "env.kwargs.entry_point": {"env": {**ENV, "kwargs": {"entry_point": "mine:make"}}},
    "algorithm.name": {"env": ENV, "algorithm": "mine:Rule"},
    "algorithm.symmetry": {"env": ENV, "algorithm": {"symmetry": "mine:Mirror"}},
    "network.encoder": {"env": ENV, "network": {"encoder": "mine:Net"}},
    **{f"network.{part}": {"env": ENV, "network": {part: "mine:Net"}} for part in ("body", "head", "memory")},
    **{f"network.{side}.body": {"env": ENV, "network": {side: {"body": "mine:Net"}}} for side in ("actor", "critic")},
    "policies.foe.scripted": {"env": GAME, "policies": {"me": {}, "foe": {"agents": ["b"], "scripted": "mine:play"}}},
    "evaluation.opponent": {"env": GAME, "league": {}, "evaluation": {"opponent": "mine:play"}},
    "rollout.shards": {"env": ENV, "rollout": {"shards": [{"envs": 2, "env": {"factory": "mine:make"}}]}},
}
NAMING_A_PATH = {
    "network.init_from": lambda path: {"env": ENV, "network": {"init_from": path}},
    "continue_from": lambda path: {"env": ENV, "continue_from": path},
    "dataset": lambda path: {"env": ENV, "algorithm": "bc", "dataset": ["pendulum/expert-v0", path]},
    "env.id": lambda path: {"env": {"source": "minari", "id": path}},
    "policies.foe": lambda path: {"env": GAME, "policies": {"me": {}, "foe": {"agents": ["b"], "frozen": path}}},
    "env.kwargs.xml_file": lambda path: {"env": {"id": "Ant-v5", "kwargs": {"xml_file": path}}},
    "env.kwargs.deep": lambda path: {"env": {**ENV, "kwargs": {"deep": [{"er": path}]}}},
}


def require(job, **allowed):
    Permissions(**allowed).require(Draft.of(job).job(), has_code=False)


@pytest.mark.parametrize("key", IMPORTING)
def test_a_key_that_imports_is_refused_unless_its_module_is_allowed(key):
    for modules in ((), ("min",), ("mine.other",)):
        with pytest.raises(NotAllowed, match=rf"^{key}.*--allow-module mine"):
            require(IMPORTING[key], modules=modules)
    require(IMPORTING[key], modules=("mine",))


@pytest.mark.parametrize("key", NAMING_A_PATH)
def test_a_path_must_lie_in_an_allowed_folder(key, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "link").symlink_to(tmp_path)
    for path in (tmp_path / "x", f"{allowed}-too/x", f"{allowed}/../x", allowed / "link" / "x", "allowed/x", "~/x"):
        with pytest.raises(NotAllowed, match=rf"^{key}.*--allow-path"):
            require(NAMING_A_PATH[key](str(path)), paths=(str(allowed),))
    require(NAMING_A_PATH[key](str(allowed / "x")), paths=(str(allowed),))


@pytest.mark.parametrize("name", ["RecordVideo", "gymnasium.wrappers:RecordVideo", "HumanRendering"])
def test_gymnasiums_wrappers_that_write_files_or_open_windows_are_refused(name):
    with pytest.raises(NotAllowed):
        require({"env": {**ENV, "wrappers": [name]}})


@pytest.mark.parametrize("factory", ["toy_envs:os.system", "toy_envs:__builtins__", "toy_envs.__main__:x"])
def test_an_allowed_module_is_no_way_into_others(factory):
    with pytest.raises(NotAllowed):
        require({"env": {"factory": factory}}, modules=("toy_envs",))


def test_what_an_allowed_module_only_imports_is_refused():
    permissions = Permissions(modules=("toy_envs",))
    permissions.require_definitions(Draft.of({"env": {"factory": "toy_envs:Counter"}}).job())
    with pytest.raises(NotAllowed, match="is defined in gymnasium"):
        permissions.require_definitions(Draft.of({"env": {"factory": "toy_envs:SyncVectorEnv"}}).job())


def test_an_allowed_path_is_no_way_to_import_code(tmp_path):
    with pytest.raises(NotAllowed, match="--allow-code"):
        require({"env": ENV, "module_paths": [str(tmp_path)]}, paths=(str(tmp_path),))
    Path("lib").mkdir()
    Path("lib/smuggled.py").write_text("from own_code import *")
    train(small_job("CartPole-v1", steps=1, network={"encoder": "smuggled:Habits"}, module_paths=["lib"]))
    job = Draft.of({"env": ENV, "network": {"init_from": str(tmp_path / "run")}}).job()
    for modules, words in (((), "--allow-module smuggled"), (("smuggled", "own_code"), "other folders")):
        with pytest.raises(NotAllowed, match=words):
            Permissions(paths=(str(tmp_path),), modules=modules).require_definitions(job)


def test_a_run_on_the_hub_must_be_of_an_allowed_owner_and_its_code_needs_the_operators_consent():
    job = {"env": ENV, "network": {"init_from": "hf://team/run@v1"}}
    for paths in ((), ("/",), ("hf://tea",), ("hf://team/other",)):
        with pytest.raises(NotAllowed, match="--allow-path hf://OWNER"):
            require(job, paths=paths)
    require(job, paths=("hf://team",))
    with pytest.raises(NotAllowed, match="--allow-code"):
        require({"env": ENV, "continue_from": {"run": "hf://team/run", "trust_code": True}}, paths=("hf://team",))


def test_code_needs_the_operators_consent():
    job = Draft.of(IMPORTING["env.factory"]).job()
    with pytest.raises(NotAllowed, match="--allow-code"):
        Permissions(modules=("mine",)).require(job, has_code=True)
    Permissions(code=True).require(job, has_code=True)


def test_every_recipe_is_allowed():
    from trouper.recipes import recipes

    assert len(recipes()) > 10
    for name in recipes():
        require(name)


def test_every_key_that_takes_free_text_has_been_judged():
    """A new one may import code or name a path. Judge it in `spec/reach.py`, and then add it here."""
    schemas = [model.model_json_schema() for model in (Job, PolicySettings, *ALGORITHMS.values())]
    sections = {
        name: s for schema in schemas for name, s in {schema["title"]: schema, **schema.get("$defs", {})}.items()
    }

    def is_free(schema):
        inner = [*schema.get("anyOf", []), schema.get("items"), schema.get("additionalProperties")]
        own = schema.get("type") == "string" and not {"enum", "const"} & schema.keys()
        return own or any(part is True or (part and is_free(part)) for part in inner)

    found = {
        f"{name}.{key}" for name, s in sections.items() for key, v in s.get("properties", {}).items() if is_free(v)
    }
    assert found == {
        *("EnvSettings.factory", "EnvSettings.id", "EnvSettings.kwargs", "WrapperSettings.name", "OwnConfig.name"),
        *("WrapperSettings.kwargs", "NetworkSettings.encoder", "NetworkSettings.encoder_kwargs", "InitSettings.run"),
        *("EvaluationSettings.opponent", "Job.module_paths", "LeagueSettings.sides", "NetworkSettings.critic_only"),
        *(f"WandbSettings.{key}" for key in ("entity", "group", "name", "project", "tags")),
        *("TrackingSettings.info", "FrozenSettings.run", "FrozenSettings.policy", "DatasetSettings.names"),
        *(f"{kind.__name__}.name" for kind in (*ALGORITHMS.values(), AutoConfig)),
        *(f"NetworkSettings.{part}{more}" for part in ("body", "head", "memory") for more in ("", "_kwargs")),
        *(f"{side}Settings.{key}" for side in ("Body", "Critic") for key in ("body", "body_kwargs")),
        *(
            "EnvOverlay.factory",
            "EnvOverlay.id",
            "EnvOverlay.kwargs",
            "CallbackSettings.name",
            "CallbackSettings.kwargs",
        ),
        *(f"PolicySettings.{key}" for key in ("agents", "kwargs", "scripted")),
        "PpoConfig.symmetry",
    }
