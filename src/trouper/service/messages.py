"""The store's records as the API's messages."""

from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from trouper.errors import JobError
from trouper.service.jobs.outputs import Event, Line, Note
from trouper.service.jobs.record import Record, State
from trouper.service.users.audit import Entry
from trouper.service.users.standing import Standing
from trouper.service.users.user import Role, User
from trouper.v1 import job_service_pb2 as pb

_NUMBERS = {state: pb.JobState.Value(f"JOB_STATE_{state}") for state in State}
_STATES = {number: state for state, number in _NUMBERS.items()}
_ROLE_NUMBERS = {role: pb.Role.Value(f"ROLE_{role.name}") for role in Role}


def state_of(number: pb.JobState.ValueType) -> State:
    if number not in _STATES:
        raise JobError(f"no job has the state {number}; use JOB_STATE_{', JOB_STATE_'.join(State)}")
    return _STATES[number]


def role_of(number: pb.Role.ValueType) -> Role | None:
    role = next((role for role, own in _ROLE_NUMBERS.items() if own == number), None)
    if number and not role:
        raise JobError(f"no user has the role {number}; use ROLE_{', ROLE_'.join(role.name for role in Role)}")
    return role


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
        owner=record.owner,
        cpus=lease.grant.cpus if lease else 0,
        most_cpus=record.cpu_range[1],
        shrinks=record.shrinks,
        suspensions=record.suspensions,
        inexact_resume=record.inexact,
        stored_bytes=record.code_bytes + record.run_bytes,
    )


def note(stored: Note) -> pb.Note:
    return pb.Note(time=_time(stored.time), text=stored.text)


def user(stored: User) -> pb.User:
    quota, created = pb.Quota(**stored.quota.model_dump()), _time(stored.created or None)
    return pb.User(
        name=stored.name, role=_ROLE_NUMBERS[stored.role], quota=quota, create_time=created, removed=stored.is_removed
    )


def user_with_use(standing: Standing) -> pb.User:
    message, granted = user(standing.user), standing.granted
    counts = {"running": standing.running, "queued": standing.queued, "storage_bytes": standing.usage.stored_bytes}
    message.use.CopyFrom(pb.Use(cpus=granted.cpus, gpus=granted.gpus, **counts))
    return message


def change(entry: Entry) -> pb.Change:
    return pb.Change(time=_time(entry.time), **entry.model_dump(include={"user", "action", "target", "details"}))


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
