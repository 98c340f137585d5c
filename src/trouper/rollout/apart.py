"""Evaluating in a new process, for a simulator that can't be built twice in one.

Usage: python -m trouper.rollout.apart FILE

FILE holds the arguments, and then the result. It is not standard output, to which simulators print.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from trouper.envs.watchdog import SECONDS_TO_BUILD, watchdog
from trouper.errors import RunError
from trouper.rollout.evaluation import Film, Score, Trial, evaluate
from trouper.rollout.matches import evaluate_company
from trouper.rollout.recording import Recorder, Sink
from trouper.rollout.setup import Setup
from trouper.weights import Weights


def evaluate_anywhere(setup: Setup, trial: Trial, weights: Weights, film: Film | None = None) -> Score:
    """In this process, if it can hold the env."""
    if setup.agent_spec or trial.source.fits_here:
        return _watched(setup, trial, weights, film)
    with tempfile.TemporaryDirectory(prefix="trouper-") as folder:
        (file := Path(folder, "evaluation")).write_bytes(pickle.dumps((setup, trial, weights)))
        # In a session of its own, where a terminal's Ctrl-C doesn't reach it.
        done = subprocess.run([sys.executable, "-P", "-m", __name__, file], capture_output=True, start_new_session=True)
        result = pickle.loads(file.read_bytes())
    if isinstance(result, Score):
        return result
    if isinstance(result, RunError):
        raise result
    output = done.stderr.decode(errors="replace")[-2000:]
    raise RunError(
        f"the process that evaluates {trial.source.settings.name} ended with status {done.returncode}\n{output}"
    )


def record(setup: Setup, trial: Trial, weights: Weights, sink: Sink) -> Score:
    """Evaluates in this process, and gives the `sink` each episode."""
    with watchdog(setup.timeout_s + SECONDS_TO_BUILD), trial.source.builder.process_state.active():
        return evaluate(setup, trial, weights, recorder=Recorder(sink))


def _watched(setup: Setup, trial: Trial, weights: Weights, film: Film | None = None) -> Score:
    with watchdog(setup.timeout_s + SECONDS_TO_BUILD), trial.source.builder.process_state.active():
        return (evaluate_company if setup.agent_spec else evaluate)(setup, trial, weights, film)


def main() -> None:
    file = Path(sys.argv[1])
    result: Score | RunError
    try:
        result = _watched(*pickle.loads(file.read_bytes()))
    except RunError as error:
        result = RunError(str(error))
    file.write_bytes(pickle.dumps(result))
    os._exit(0)  # A simulator may hang as the interpreter shuts down.


if __name__ == "__main__":
    main()
