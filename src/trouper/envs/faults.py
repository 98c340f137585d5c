"""Turning what goes wrong in a user's env or other code into a message that says where."""

import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from trouper.envs.batch import BadValue
from trouper.envs.watchdog import Hang
from trouper.errors import EnvFault, JobError, Key, RunError, WorkerLost, gpu_failure
from trouper.spaces import Mismatch

_PACKAGE = Path(__file__).parents[1]


@contextmanager
def failing_the_run(name: str, place: Callable[[], str], who: str = "the env", culprit: str = "") -> Iterator[None]:
    """Fails with the code's name and `place()`, and with its own traceback if it raised or hung.

    With a `culprit`, those two are an `EnvFault`. A bad value never is, since it would only come again.
    """
    try:
        yield
    except WorkerLost:
        raise
    except (BadValue, Mismatch, JobError, RunError) as error:
        raise RunError(f"{name}, {place()}: {error}") from None
    except (Exception, SystemExit, Hang) as error:
        if failure := gpu_failure(error):
            raise failure from error
        lines = [*traceback.format_list(_frames_outside(error)), *traceback.format_exception_only(error)]
        deed = "hung" if isinstance(error, Hang) else "raised an exception"
        message = f"{name}, {place()}: {who} {deed}\n{''.join(lines)}".rstrip()
        raise (EnvFault(message, culprit) if culprit else RunError(message)) from error


def blaming_a_shard(name: str, seed: int, shard: int, step: Callable[[], int]) -> AbstractContextManager[None]:
    who = f"the env, with the job's seed {seed},"
    return failing_the_run(name, lambda: f"shard {shard}, step {step()}", who, f"shard {shard}")


def note_episode(error: BaseException, env: int, seed: int, steps: int) -> None:
    error.add_note(f"This was env {env}, {steps:,} steps after reset(seed={seed}).")


@contextmanager
def refusing_the_job(name: str, doing: str, key: Key = ("env",)) -> Iterator[None]:
    """Refuses the job in one line, which names the innermost line of the env's code."""
    try:
        yield
    except JobError as error:
        error.key = error.key or key
        raise
    except (BadValue, Mismatch) as error:
        raise JobError(f"{name}: {error}", key) from None
    except (Exception, SystemExit, Hang) as error:
        where = "".join(f" (at {frame.filename}:{frame.lineno})" for frame in _own_frames(error)[-1:])
        raise JobError(f"{name} failed to {doing}: {type(error).__name__}: {error}{where}", key) from error


def refuse_reserved(kwargs: Collection[str], reserved: Collection[str]) -> None:
    if clash := set(kwargs) & set(reserved):
        raise Mismatch(f"its {min(clash)} is set by the trainer; remove it from env.kwargs")


def _own_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Those that aren't an installed library's, if there are any."""
    frames = _frames_outside(error)
    return [frame for frame in frames if "site-packages" not in Path(frame.filename).parts] or frames


def _frames_outside(error: BaseException) -> list[traceback.FrameSummary]:
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(_PACKAGE)
        and not frame.filename.startswith("<frozen")
        and Path(frame.filename).name != "contextlib.py"
    ]
