"""The store's records as the API's messages."""

from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from trouper.errors import JobError
from trouper.service.jobs.record import Event, Line, Record, State
from trouper.v1 import job_service_pb2 as pb

_NUMBERS = {state: pb.JobState.Value(f"JOB_STATE_{state}") for state in State}
_STATES = {number: state for state, number in _NUMBERS.items()}


def state_of(number: pb.JobState.ValueType) -> State:
    if number not in _STATES:
        raise JobError(f"no job has the state {number}; use JOB_STATE_{', JOB_STATE_'.join(State)}")
    return _STATES[number]


def job(record: Record, runs: str) -> pb.Job:
    lease = record.lease
    return pb.Job(
        id=record.id,
        name=record.name,
        state=_NUMBERS[record.state],
        reason=record.reason,
        stopping_as=_NUMBERS[record.stopping_as] if record.stopping_as else pb.JOB_STATE_UNSPECIFIED,
        priority=record.priority,
        env=record.env,
        algorithm=record.algorithm,
        create_time=_time(record.created),
        start_time=_time(record.started),
        end_time=_time(record.ended),
        attempts=record.attempts,
        runner=pb.Runner(node=lease.node, pid=lease.pid) if lease and lease.pid else None,
        progress=pb.Progress(**record.progress) if record.progress else None,
        summary=pb.Summary(**record.summary) if record.summary else None,
        run_folder=record.folder and f"{runs}/{record.folder}",
    )


def event(stored: Event) -> pb.WatchJobResponse:
    message = pb.WatchJobResponse(sequence=stored.sequence, time=_time(stored.time))
    if stored.state:
        message.change.state, message.change.reason = _NUMBERS[stored.state], stored.reason
    elif row := stored.row:
        message.row.env_steps = row["env_steps"]
        message.row.values.update({name: value for name, value in row.items() if isinstance(value, int | float)})
    return message


def progress(figures: dict[str, Any], sequence: int, now: float) -> pb.WatchJobResponse:
    return pb.WatchJobResponse(sequence=sequence, time=_time(now), progress=pb.Progress(**figures))


def line(stored: Line) -> pb.ReadJobLogsResponse:
    time = _time(stored.time)
    return pb.ReadJobLogsResponse(sequence=stored.sequence, time=time, attempt=stored.attempt, text=stored.text)


def _time(seconds: float | None) -> Timestamp | None:
    return None if seconds is None else Timestamp(seconds=int(seconds), nanos=int(seconds % 1 * 1000) * 10**6)
