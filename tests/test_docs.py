import re
from pathlib import Path

import pytest
from rig import TESTS, rows, train

from trouper import Job
from trouper.algorithms.settings import ALGORITHMS

DOCS = TESTS.parent / "docs"


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_key_is_in_the_reference(algorithm):
    keys = []
    for name, section in Job(env="X", algorithm=algorithm, evaluation={}, league={}).model_dump().items():
        prefix = "" if name in ("env", "algorithm") else f"{name}."
        keys += [prefix + key for key in section] if section and isinstance(section, dict) else [name]
    reference = "".join((DOCS / page).read_text() for page in ("jobs.md", "replay.md", "gpus.md", "leagues.md"))
    assert [key for key in keys if f"`{key}`" not in reference] == []


def write_files_of(page):
    for name, code in re.findall(r"```\w+\n# (\S+)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        Path(name).write_text(code)


def test_the_guides_own_tensor_env_learns():
    write_files_of("tensor-envs.md")
    assert train("job.yaml", **{"resources.actors": 0}).mean_return > -5  # standing still gives -15


@pytest.mark.long
def test_the_guides_own_agents_learn():
    write_files_of("agents.md")
    assert train("job.yaml", **{"resources.actors": 0}).mean_return > 0.9  # guessing gives 0.5


def test_the_guides_own_env_learns():
    write_files_of("environments.md")
    assert train("job.yaml", **{"resources.actors": 0}).mean_return > -8  # walking straight there gives -6
    assert rows("run")[-1]["final_info/arrived"] == 1
