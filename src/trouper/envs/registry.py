"""Finding a Gymnasium id, and the extra that it needs."""

import importlib
import re
import sys
import warnings
from contextlib import suppress
from dataclasses import replace

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from trouper.envs.refusals import OLD_GYM
from trouper.errors import JobError
from trouper.extras import import_extra
from trouper.hints import suggest

_KEY = ("env", "id")
_SURELY_ATARI = re.compile(r"^ALE/|NoFrameskip-v", re.IGNORECASE)
# The modules that register published envs, by how their ids start, and what to install for each.
_PUBLISHED = {
    ("MiniGrid-", "BabyAI-"): ("minigrid", "minigrid"),
    ("Foraging-",): ("lbforaging", "lbforaging"),
    ("rware-",): ("rware", "rware"),
    ("MinAtar/",): ("minatar.gym", "minatar"),
    ("popgym-",): ("popgym", "popgym"),
    ("PointMaze_", "AntMaze_", "Fetch", "HandReach", "HandManipulate"): ("gymnasium_robotics", "gymnasium-robotics"),
    ("dm_control/",): ("shimmy", "shimmy[dm-control]"),
}


def find_registration(name: str) -> EnvSpec:
    spec = _look_up(name) or _look_up_published(name)
    if spec is None:
        try:
            import_extra("ale_py", "atari", name, _KEY)  # which registers its games
        except JobError:
            if _SURELY_ATARI.search(name):
                raise
    if (spec := spec or _look_up(name)) is None:
        if name in getattr(sys.modules.get("gym.envs.registration"), "registry", ()):
            raise JobError(f"{name}: {OLD_GYM}", _KEY)
        hint = suggest(name, list(gymnasium.registry)) or "; write module:id if a module of yours registers it"
        raise JobError(f"no Gymnasium env is registered as {name!r}{hint}", _KEY)
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco."):
        import_extra("mujoco", "mujoco", name, _KEY)
    from_script = {
        field: registration.load_env_creator(entry)
        for field in ("entry_point", "vector_entry_point")
        if isinstance(entry := getattr(spec, field), str) and entry.startswith("__main__:")
    }
    return replace(spec, **from_script)  # type: ignore[arg-type]


def _look_up_published(name: str) -> EnvSpec | None:
    for starts, (module, package) in _PUBLISHED.items():
        if name.startswith(starts):
            try:
                with warnings.catch_warnings(action="ignore"):  # of there being no display
                    loaded = importlib.import_module(module)
                    if module == "minatar.gym":  # which leaves it to a plugin hook that Gymnasium no longer has
                        loaded.register_envs()
            except ModuleNotFoundError as error:
                message = f'{name} needs {error.name}, which is not installed; run: pip install "{package}"'
                raise JobError(message, _KEY) from None
    return _look_up(name)


def _look_up(name: str) -> EnvSpec | None:
    spec = gymnasium.registry.get(name)
    with suppress(gymnasium.error.Error):
        namespace, stem, version = registration.parse_env_id(name)
        if spec is None and version is None:
            latest = registration.find_highest_version(namespace, stem)
            spec = gymnasium.registry.get(registration.get_env_id(namespace, stem, latest))
    return spec
