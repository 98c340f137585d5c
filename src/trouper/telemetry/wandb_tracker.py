"""The process that talks to W&B. `wandb_feed` writes its standard input, a JSON message a line."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trouper.telemetry.observer import Row

_SECONDS_TO_CONNECT, _SECONDS_TO_FILM, _SECONDS_TO_FLUSH = 15, 120, 60
_STEP = "env_steps"


def _warn(message: str) -> None:
    key = os.environ.get("WANDB_API_KEY")
    print(f"warning: {message.replace(key, '[hidden]') if key else message}", file=sys.stderr, flush=True)


class Tracker:
    def __init__(self, run: str, id: str, settings: dict[str, Any], config: dict[str, Any]) -> None:
        self._folder, self._video, self._begun = Path(run), settings.pop("video"), False
        # An offline run's artifacts wait in the data folder, so that belongs to the run too.
        os.environ["WANDB_DATA_DIR"] = os.environ["WANDB_CACHE_DIR"] = str(self._folder / "wandb" / "staged")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._wandb: Any = wandb
        quiet = {"console": "off", "silent": True, "disable_git": True, "symlink": False, "x_disable_meta": True}
        options = {**settings, "id": id, "dir": run, "config": config}
        try:
            self._run = self._start(options, {**quiet, "init_timeout": _SECONDS_TO_CONNECT})
        except Exception as error:
            _warn(f"W&B can't be used now ({error}). The run is kept in the run folder's wandb/, for `wandb sync`")
            wandb.teardown()
            self._run = self._start({**options, "mode": "offline"}, quiet)
        if not self._run.offline and self._run.url:
            print(f"W&B: {self._run.url}", file=sys.stderr, flush=True)
        # W&B drops a row whose own step is below one that it has seen, as those after a rollback would be.
        self._run.define_metric("*", step_metric=_STEP)

    def _start(self, options: dict[str, Any], settings: dict[str, Any]) -> Any:
        return self._wandb.init(**options, resume="allow", allow_val_change=True, settings=settings)

    def begin(self, env_steps: int) -> None:
        """Sends the rows up to this step that W&B lacks, if it can say which those are."""
        if not (self._begun or self._run.offline):
            received = self._run.summary.get(_STEP, 0)
            for row in _rows(self._folder / "metrics.jsonl"):
                if received < row[_STEP] <= env_steps:
                    self.row(row)
        self._begun = True

    def row(self, row: Row) -> None:
        self._run.log({name: value for name, value in row.items() if value is not None})

    def end(self, status: str, policy: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            if status == "succeeded":
                self._send_policy(policy)
                if self._video:
                    self._send_video(Path(scratch, "policy.mp4"))
            self._run.summary["status"] = status
            limit = threading.Timer(_SECONDS_TO_FLUSH, self._give_up)
            limit.daemon = True
            limit.start()
            self._run.finish(exit_code=int(status != "succeeded"))

    def abandon(self) -> None:
        """The runner has died. Its successor may be logging to the same run by now, so W&B is told nothing."""
        if self._run.offline:
            self._run.finish()
        os.killpg(0, signal.SIGKILL)

    def _send_policy(self, policy: Path) -> None:
        summary = json.loads((self._folder / "summary.json").read_text())
        self._run.summary.update({key: summary[key] for key in ("weights_sha256", "restarts", "exact")})
        artifact = self._wandb.Artifact(f"policy-{self._run.id}", type="model")
        for file in policy.rglob("*"):
            if file.is_file() and file.name != "state.safetensors":
                artifact.add_file(str(file), str(file.relative_to(policy)))
        self._run.log_artifact(artifact)

    def _send_video(self, file: Path) -> None:
        """From another process, since rendering may crash."""
        command = [sys.executable, "-P", "-m", "trouper", "eval", str(self._folder), "--episodes=1", f"--video={file}"]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS_TO_FILM)
            problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        except subprocess.TimeoutExpired:
            problem = f"filming took over {_SECONDS_TO_FILM} s"
        if file.exists():
            self._run.log({"video": self._wandb.Video(str(file), format="mp4")})
        else:
            _warn(f"W&B gets no video ({problem}); tracking.wandb.video=false skips it")

    def _give_up(self) -> None:
        _warn("W&B did not take all of the run; `wandb sync` can send what is in the run folder's wandb/")
        os.killpg(0, signal.SIGKILL)


def _rows(path: Path) -> Iterator[Row]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return (json.loads(line) for line in lines if line.endswith("\n"))


def main() -> None:
    signal.signal(
        signal.SIGTERM, lambda *_: None
    )  # A scheduler may signal every process, and the runner has more to say.
    messages = (json.loads(line) for line in sys.stdin if line.endswith("\n"))
    try:
        tracker = Tracker(**next(messages))
        for message in messages:
            if "begin" in message:
                tracker.begin(message["begin"])
            elif "row" in message:
                tracker.row(message["row"])
            else:
                tracker.end(message["end"], Path(message["policy"]))
                return
        tracker.abandon()
    except Exception as error:
        _warn(f"W&B failed: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
