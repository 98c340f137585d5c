"""Writes the table of choosing.md, by asking each algorithm's config what it takes."""

import re
from collections.abc import Callable
from pathlib import Path

from trouper.actions import Action, Choices, MultiChoices, Ranges
from trouper.algorithms import OffPolicyConfig, TeamConfig
from trouper.algorithms.configs import ALGORITHMS
from trouper.algorithms.configs.base import AlgorithmConfig
from trouper.errors import JobError
from trouper.networks.settings import InitSettings, NetworkSettings
from trouper.recipes import recipes
from trouper.spec.draft import Draft

PAGE = Path(__file__).with_name("choosing.md")
ACTIONS: dict[str, Action] = {
    "Discrete": Choices(size=2),
    "bounded Box": Ranges(shape=(1,), dtype="float32", low=(-1,), high=(1,)),
    "unbounded Box": Ranges(shape=(1,), dtype="float32", low=(None,), high=(None,)),
    "nested": MultiChoices(shape=(2,), sizes=(2, 2), starts=(0, 0), dtype="int64"),
}
COLUMNS = (
    "`algorithm`",
    "Pick it for",
    "Learns from",
    "Actions",
    "Memory",
    "`critic_only`",
    "Several agents",
    "Recipe",
)


def takes(function: Callable[..., object], *arguments: object) -> bool:
    try:
        function(*arguments)
    except JobError:
        return False
    return True


def data(config: AlgorithmConfig) -> str:
    if not isinstance(config, OffPolicyConfig):
        return "Rollouts"
    if config.only_imitates:
        return "A dataset"
    return "A replay buffer" if config.online_by_default else "A dataset, and new steps if asked"


def agents(config: AlgorithmConfig) -> str:
    if isinstance(config, TeamConfig):
        return "only"
    return "" if isinstance(config, OffPolicyConfig) and not config.online_by_default else "yes"


def row(name: str) -> str:
    job = Draft.of({"env": "X", "algorithm": name}).job()
    config, network = job.algorithm, job.network
    if not takes(config.defaults_for, network, 0):
        config = config.model_copy(update={"teacher": InitSettings(run="X")})
    actions = [kind for kind, action in ACTIONS.items() if takes(config.fitted, action)]
    has_memory = takes(config.defaults_for, NetworkSettings(memory="gru"), 0)
    has_hidden_keys = takes(config.defaults_for, network.model_copy(update={"critic_only": ("key",)}), 0)
    cells = (
        f"[`{name}`](keys.md#algorithm-{name})",
        config.use,
        data(config),
        "Any" if len(actions) == len(ACTIONS) else ", ".join(actions),
        "its own" if network.memory != "none" else "yes" if has_memory else "",
        "yes" if has_hidden_keys else "",
        agents(config),
        f"`{recipe_of(name)}`",
    )
    return f"| {' | '.join(cells)} |\n"


def recipe_of(name: str) -> str:
    named = [own for own in recipes() if own.startswith(f"{name}-")]
    return max(named or (own for own in recipes() if Draft.of(own).job().algorithm.name == name), key=is_small)


def is_small(recipe: str) -> bool:
    return recipe.split("-")[1] in ("cartpole", "pendulum")


def page() -> str:
    table = f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|\n{''.join(map(row, ALGORITHMS))}"
    return re.sub(r"(?<=-->\n\n)(\|.*\n)+", lambda _: table, PAGE.read_text("utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
