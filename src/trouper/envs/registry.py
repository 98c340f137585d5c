"""Finding a Gymnasium id, and the extra that it needs."""

import re
from contextlib import suppress
from dataclasses import replace

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from trouper.errors import JobError
from trouper.extras import import_extra
from trouper.user_code import suggest

_KEY = ("env", "id")
_SURELY_ATARI = re.compile(r"^ALE/|NoFrameskip-v", re.IGNORECASE)


def find_registration(name: str) -> EnvSpec:
    if (spec := _look_up(name)) is None:
        try:
            import_extra("ale_py", "atari", name, _KEY)  # which registers its games
        except JobError:
            if _SURELY_ATARI.search(name):
                raise
    if (spec := spec or _look_up(name)) is None:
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


def _look_up(name: str) -> EnvSpec | None:
    spec = gymnasium.registry.get(name)
    with suppress(gymnasium.error.Error):
        namespace, stem, version = registration.parse_env_id(name)
        if spec is None and version is None:
            latest = registration.find_highest_version(namespace, stem)
            spec = gymnasium.registry.get(registration.get_env_id(namespace, stem, latest))
    return spec
