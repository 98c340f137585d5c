"""The docs' links lead somewhere, and their commands and code run as they are printed."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from rig import ROOT, rows, train
from typer.main import get_command

from trouper.cli.app import app
from trouper.spec.draft import Draft
from trouper.sweep.definition import Definition

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("trouper ")]


def write_files_of(page):
    for name, code in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page.read_text(), re.DOTALL):
        Path(name).write_text(code)


@pytest.mark.parametrize("name", ["keys", "choosing"])
def test_a_generated_page_is_that_of_the_schema(name):
    made = runpy.run_path(str(DOCS / f"make_{name}.py"))["page"]()
    assert (DOCS / f"{name}.md").read_text() == made, "run `make keys`"


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for target, anchor in re.findall(r"(?:\]\(|src=\")(?!http)([^)#\"]*)#?([^)\"]*)", page.read_text()):
            path = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor and path.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            broken += [f"{page.name}: {target}#{anchor}"] * (not path.exists() or anchor not in ["", *anchors])
    assert broken == []


def test_every_command_parses_and_every_example_is_valid():
    Path("examples").symlink_to(ROOT / "examples")
    for line in (line for page in PAGES for line in commands(page)):
        found, words = get_command(app), shlex.split(line.removesuffix("&").split(" & ")[0], comments=True)[1:]
        while hasattr(found, "commands"):
            found = found.commands[name := words.pop(0)]
        given = found.make_context(name, words).params
        if name == "train" and "job.yaml" not in given["words"]:
            keys = [word for word in given["words"] if "=" in word]
            assert Draft.of(next((word for word in given["words"] if "=" not in word), {})).override(keys).job()
    assert all(Definition(path).cells for path in Path("examples/sweeps").iterdir())


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/sweeps.md",
        *(
            pytest.param(f"docs/{name}.md", marks=pytest.mark.long)
            for name in (
                "offline",
                "runs",
                "python",
                "callbacks",
                "migrating",
                "extending",
                "networks",
                "algorithms",
                "parts",
            )
        ),
    ],
)
def test_a_pages_commands_and_python_run(page):
    write_files_of(page := ROOT / page)
    Path("examples").symlink_to(ROOT / "examples")
    lines = [line for line in commands(page) if "--ray" not in line]
    lines += [f"python -c {shlex.quote(code)}" for code in blocks(page, "python")]
    assert lines
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "MINARI_DATASETS_PATH": "minari"}
    for line in lines:
        done = subprocess.run(line, shell=True, env=os.environ | variables, capture_output=True, text=True, timeout=600)
        assert (line, done.returncode) == (line, 0), done.stderr


def test_the_guides_own_tensor_env_learns():
    write_files_of(DOCS / "tensor-envs.md")
    assert train("job.yaml", **{"resources.actors": 0}).mean_return > -5  # standing still gives -15
    mirrored = {"resources.actors": 0, "algorithm.symmetry": "mirror:Opposite", "steps": 20_000}
    assert train("job.yaml", "mirrored", **mirrored).mean_return > -8


@pytest.mark.long
def test_the_guides_own_agents_learn():
    write_files_of(DOCS / "agents.md")
    assert train("job.yaml", **{"resources.actors": 0}).mean_return > 0.9  # guessing gives 0.5


def test_the_guides_own_env_learns():
    write_files_of(DOCS / "environments.md")
    assert train("job.yaml", **{"resources.actors": 0}).mean_return > -8  # walking straight there gives -6
    assert rows("run")[-1]["final_info/arrived"] == 1
