"""Calling a run's callbacks between rounds, in such a way that a resume gives what an undisturbed run would.

A callback may stop the run or fail in the middle of a round's calls. The checkpoint then holds every callback's state
from before that call, and the calls from there on. A resume begins by making those again.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trouper.arrays import Array, State
from trouper.callbacks.run import Requests, Round, Run
from trouper.envs.calls import EnvCall
from trouper.envs.faults import failing_the_run
from trouper.envs.state import values
from trouper.envs.state.keeper import describe_unsaved
from trouper.errors import RetryableError, RunError
from trouper.experience import Totals
from trouper.storage.checkpoints import SavedPolicy
from trouper.training.callback import Callback
from trouper.training.counters import Counters
from trouper.training.incidents import Incidents
from trouper.training.plan import Plan
from trouper.training.shared_variables import SharedVariables
from trouper.training.worker_group import WorkerGroup

log = logging.getLogger(__name__)

PolicyMaker = Callable[[SavedPolicy, str | None, Callable[[], State]], Any]
"""Makes a `Policy` from the weights, the name of one of several, and a way to get the learner's state."""


@dataclass
class _Record:
    """What the runner knows of one callback."""

    callback: Callback
    has_called_envs: bool = False
    is_original: bool = True  # whether it has been in the run from step 0, with the code that it has now


def has_failed_call(saved: State | None) -> bool:
    """Whether the callbacks' part of a checkpoint holds a call that raised, which a resume must make again."""
    return bool(saved and saved["has_failed"])


class CallbackRunner:
    _workers: WorkerGroup
    _counters: Counters

    def __init__(self, plan: Plan, folder: Path, incidents: Incidents, make_policy: PolicyMaker) -> None:
        self._plan, self._folder, self._incidents, self._make_policy = plan, folder, incidents, make_policy
        self._shared = SharedVariables(plan)
        self._records: list[_Record] = []
        self._round = Round(dict, [])
        self._checked: set[tuple[Any, ...]] = set()  # the calls that the envs are known to take
        self._frozen: dict[str, list[Array]] | None = None  # the states to save, once they are not the latest
        self._frozen_logs: dict[str, float] = {}  # what the round's earlier calls had logged by then
        self._to_repeat: list[tuple[str, str, dict[str, Any]]] = []  # a callback, its hook, and the metrics then
        self._last_step = 0  # that the callbacks have seen
        self.stop_reason: str | None = None
        self.failure: RunError | None = None

    def begin(self, workers: WorkerGroup, counters: Counters, saved: State | None) -> None:
        """Call it when the workers have started, with the callbacks' part of their checkpoint."""
        self._workers, self._counters, self._last_step = workers, counters, counters.env_steps
        self._frozen, self._to_repeat, self.stop_reason, self.failure = None, [], None, None
        before = dict(saved["each"]) if saved else {}
        self._records = [self._restored(callback, before.get(callback.name)) for callback in self._plan.callbacks]
        records = {record.callback.name: record for record in self._records}
        for name in sorted(before.keys() - records.keys()):
            workers.hosts.calls.cancel(name, workers.hosts.learned)
            if before[name]["has_called_envs"]:
                self._incidents.rebuilt([f"the callback {name} is gone"])
        returns, logs, to_repeat = values.unpack(saved["to_repeat"]) if saved else ([], {}, [])
        for name, hook, metrics in to_repeat:
            self._round = Round(metrics.copy, returns, logs)
            self._call([records[name]] if name in records else [], hook)
        self._round = Round(lambda: counters.row({}), [])
        self._call([record for name, record in records.items() if name not in before], "on_start")
        for callback in self._plan.callbacks:
            if list(callback.hooks) == ["on_evaluation"] and not self._plan.job.evaluation:
                log.warning(f"the callback {callback.name} is never called, since the job has no `evaluation`")
        if self.failure:
            raise self.failure
        if self.stop_reason:
            log.warning(f"this run is complete at step {counters.env_steps:,}; change its callbacks to go on")

    @property
    def has_called_envs(self) -> bool:
        return any(record.has_called_envs for record in self._records)

    def after_round(self, totals: Totals, rates: Totals, returns: Array) -> None:
        if self._records:
            self._round = Round(lambda: self._counters.row(totals | rates), returns.tolist())
            self._call(self._records, "on_round")

    def after_evaluation(self, scores: dict[str, float], is_scheduled: bool) -> None:
        """One that is made only because the run ends must leave no trace, since a longer run would not have made it."""
        if not self._records:
            return
        if not is_scheduled and self._frozen is None:
            self._freeze(self._states(), self._round.logs)
        self._round.metrics |= scores
        self._call(self._records, "on_evaluation", counts=is_scheduled)

    def end(self) -> None:
        """Call it after the last checkpoint."""
        self._call(self._records, "on_end", counts=False)
        if self.failure:
            raise self.failure

    def state(self) -> State | None:
        if not self._records:
            return None
        states = self._states() if self._frozen is None else self._frozen
        each = {
            record.callback.name: {
                "digest": record.callback.digest,
                "variables": self._variables_of(record.callback),
                "state": states[record.callback.name],
                "has_called_envs": record.has_called_envs,
                "is_original": record.is_original,
            }
            for record in self._records
        }
        to_repeat = values.pack((self._round.returns, self._frozen_logs, self._to_repeat))
        return {"each": each, "to_repeat": to_repeat, "has_failed": bool(self.failure)}

    def leave(self, on_disk: SavedPolicy | None, saved: State | None) -> None:
        """Takes the callbacks back to the last checkpoint, since the caller may pass the same objects to a resume."""
        if self._records and not (on_disk and on_disk.env_steps == self._last_step):
            for callback in self._plan.callbacks:
                with suppress(Exception):  # It must not hide what has ended the run.
                    callback.load(saved["each"].get(callback.name, {}).get("state") if saved else None)

    def unsaved(self) -> str:
        """Says what the last `state` left out of a callback that may call the envs, and so change the weights."""
        callers = (own for own in self._records if own.has_called_envs or "call_envs" in own.callback.reach.words)
        return describe_unsaved([name for record in callers for name in record.callback.unsaved])

    def _restored(self, callback: Callback, saved: State | None) -> _Record:
        with self._blaming(callback, "load_state_dict"):
            loss = callback.load(saved["state"]) if saved else callback.load(None) if self._records else ""
        if not saved:
            return _Record(callback, is_original=not self._counters.rounds)
        if saved["digest"] != callback.digest:
            loss = f"the callback {callback.name} has changed"
        elif not callback.is_saved:
            loss = f"the state of the callback {callback.name} was not saved; give it a state_dict"
        elif saved["variables"] != callback.variables():
            loss = f"a module's or a class's variable that the callback {callback.name} uses was not saved"
        if saved["has_called_envs"]:
            self._incidents.rebuilt([loss])
        return _Record(callback, saved["has_called_envs"], saved["is_original"] and not loss)

    def _variables_of(self, callback: Callback) -> str | None:
        """None says that they are not known as they were before the calls that a resume makes again."""
        is_repeated = any(name == callback.name for name, _, _ in self._to_repeat)
        return None if is_repeated and callback.has_changed_variables() else callback.variables()

    def _freeze(self, states: dict[str, list[Array]], logs: dict[str, float]) -> None:
        self._frozen, self._frozen_logs = states, dict(logs)

    def _call(self, records: list[_Record], hook: str, counts: bool = True) -> None:
        for record in (record for record in records if hook in record.callback.hooks):
            if not self.failure:
                self._call_one(record, hook, counts)
            if counts and self._frozen is not None and hook != "on_start":
                self._to_repeat.append((record.callback.name, hook, self._round.metrics | {}))

    def _call_one(self, record: _Record, hook: str, counts: bool) -> None:
        callback, counters, requests = record.callback, self._counters, Requests()
        self._last_step = counters.env_steps
        counts_so_far = counters.env_steps, counters.rounds, counters.episodes
        run = Run(self._plan.job, self._folder, *counts_so_far, self._round, requests, self._policy)
        is_saving = counts and self._frozen is None
        earlier_state, earlier_logs = self._state_of(callback) if is_saving else [], dict(self._round.logs)
        try:
            with self._shared.unchanged_by(callback), self._blaming(callback, hook), closing(requests):
                callback.call(hook, run)
            self._require_possible(callback, hook, requests)
        except RetryableError:
            raise
        except RunError as error:
            self.failure = error
        else:
            self._round.logs |= requests.logs
            counters.logged |= requests.logs
            self.stop_reason = self.stop_reason or (requests.stop_reason if counts else None)
        if not is_saving:
            return
        if self.failure or self.stop_reason:
            others = (other for other in self._plan.callbacks if other is not callback)
            states = {other.name: self._state_of(other) for other in others}
            self._freeze(states | {callback.name: earlier_state}, earlier_logs)
        else:
            self._schedule(record, requests.calls)

    def _require_possible(self, callback: Callback, hook: str, requests: Requests) -> None:
        """A call that no env can take must not reach a checkpoint, from where every resume would make it."""
        start = f"the callback {callback.name}, step {self._counters.env_steps:,}: "
        if hook == "on_start" and requests.stop_reason:
            raise RunError(f"{start}on_start can't stop the run; do that in on_round")
        if hook == "on_end" and (requests.calls or requests.logs):
            raise RunError(f"{start}the run is over in on_end, so it can't log or call envs")
        for call in requests.calls:
            args, kwargs = values.unpack(call.arguments)
            attribute = args[:1] if call.method == "set_wrapper_attr" else ()
            if (key := (call.method, repr(attribute), len(args), *kwargs)) not in self._checked:
                if problem := self._workers.hosts.problem_with(call):
                    raise RunError(f"{start}it can't call {call.method} on {problem}")
                self._checked.add(key)

    def _schedule(self, record: _Record, calls: list[EnvCall]) -> None:
        name = record.callback.name
        if calls and not (record.is_original or record.has_called_envs):
            self._incidents.rebuilt([f"the callback {name} calls the envs, and is not as it was at step 0"])
        for call in calls:
            record.has_called_envs = True
            self._workers.call_envs(name, call)

    def _state_of(self, callback: Callback) -> list[Array]:
        if not callback.is_saved:
            return []
        with self._blaming(callback, "state_dict"):
            return callback.state()

    def _states(self) -> dict[str, list[Array]]:
        return {callback.name: self._state_of(callback) for callback in self._plan.callbacks}

    def _policy(self, name: str | None) -> Any:
        workers, version = self._workers, self._workers.version

        def learner_state() -> State:
            if workers.version != version or not workers.is_open:
                raise ValueError("the critics of this policy have trained on since; ask for q_values in the callback")
            return workers.learner_state()

        saved = self._plan.saved_policy(workers.weights(), self._counters.env_steps, None, self._folder)
        return self._make_policy(saved, name, learner_state)

    def _blaming(self, callback: Callback, method: str) -> AbstractContextManager[None]:
        return failing_the_run(f"the callback {callback.name}", lambda: f"step {self._counters.env_steps:,}", method)
