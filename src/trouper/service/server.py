"""Putting a server together, and running it until it is told to stop."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from trouper import bundles
from trouper.addresses import Address
from trouper.errors import JobError, RunError
from trouper.secrecy import Secrets
from trouper.service.gate import SERVICE, Gate
from trouper.service.jobs.admission import Admission
from trouper.service.jobs.errors import Outage
from trouper.service.jobs.housekeeping import keep_house
from trouper.service.jobs.memory_limit import MemoryLimit
from trouper.service.jobs.pool import Pool
from trouper.service.jobs.scheduler import Scheduler
from trouper.service.jobs.server_context import ServerContext, work_folder
from trouper.service.metrics import ServerMetrics
from trouper.service.security import credentials_of, secrets_of, token_of
from trouper.service.servicer import MOST_DOWNLOADS, MOST_SUBMISSIONS, MOST_WATCHERS, JobService
from trouper.service.settings import Settings
from trouper.service.stores import agreed_archive, opened_store
from trouper.service.users.access import Authenticator
from trouper.telemetry.prometheus import RunningJobs, serving
from trouper.v1.job_service_pb2_grpc import add_JobServiceServicer_to_server

log = logging.getLogger(__name__)

_THREADS = MOST_WATCHERS + MOST_DOWNLOADS + MOST_SUBMISSIONS + 100
_SECONDS_TO_DRAIN = 2
_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would share the port in silence
    "grpc.max_receive_message_length": bundles.MOST_BYTES + 2**20,
    # Pings find the watchers whose laptops have been closed.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}


def serve(settings: Settings, announce: Callable[[str], None]) -> None:
    """Returns after SIGINT or SIGTERM, once its running jobs have saved and are back in the queue."""
    _start_log(Secrets())
    address, credentials = Address.parse(settings.listen, "--listen"), credentials_of(settings)
    _start_log(secrets := secrets_of(settings, token := token_of(settings, address)))
    if settings.ray not in (None, "auto"):
        Address.parse(settings.ray or "", "--ray")
    with ExitStack() as exits:
        stop = exits.enter_context(_stop_signal())
        context, dead = _open_context(exits, settings, secrets)
        if not token and context.store.users.all():
            raise JobError(
                "this job store has users, and a server with no token would take each of them for its admin; set "
                "TROUPER_TOKEN or --token-file"
            )
        context.memory.start()
        authenticator = Authenticator(token, context.store.users)
        exported, metrics = RunningJobs(), ServerMetrics(context.store, pool := Pool(context))
        server = grpc.server(
            ThreadPoolExecutor(_THREADS),
            interceptors=[Gate(authenticator, secrets, metrics)],
            options=list(_OPTIONS.items()),
            maximum_concurrent_rpcs=_THREADS,
        )
        checks = _Health(server)
        scheduler = Scheduler(context, pool, exported, dead, checks.report)
        service: Any = JobService(context, Admission(context, pool), authenticator.needs_tokens, scheduler.wake)
        add_JobServiceServicer_to_server(service, server)  # The gate gives its methods a `Call` for a context.
        reflection.enable_server_reflection([SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        lines = [f"serving jobs at {_bind(server, address, credentials)}"]
        if settings.metrics:
            where = exits.enter_context(serving(settings.metrics, exported, metrics))
            lines.append(f"serving metrics at http://{where}/metrics")
        _describe(settings, context, pool)
        server.start()
        scheduler.start()
        threading.Thread(target=keep_house, args=[context, stop], name="housekeeping", daemon=True).start()
        announce("\n".join(lines))
        stop.wait()
        log.info("stopping: running jobs save and go back in the queue. A second signal stops at once")
        checks.enter_graceful_shutdown()
        scheduler.stop()
        service.follower.leaving.set()
        server.stop(_SECONDS_TO_DRAIN).wait()


def _open_context(exits: ExitStack, settings: Settings, secrets: Secrets) -> tuple[ServerContext, list[str]]:
    data = settings.data.expanduser().absolute()
    try:
        data.mkdir(0o700, parents=True, exist_ok=True)
        store = exits.enter_context(opened_store(settings.redis, data, settings.allow_volatile_redis))
        archive = agreed_archive(store, settings.runs, data, settings.allow_volatile_redis)
        work, dead = exits.enter_context(work_folder(data / "work"))
    except OSError as error:
        raise JobError(f"can't keep the server's data in {data}: {error.strerror}; choose another --data") from None
    except Outage as outage:
        raise RunError(secrets.hidden(str(outage))) from None
    limits, memory = settings.limits, MemoryLimit(settings.limits.runner_bytes)
    return ServerContext(store, archive, work, settings.ray, settings.permissions, limits, secrets, memory), dead


def _bind(server: grpc.Server, address: Address, credentials: grpc.ServerCredentials | None) -> Address:
    try:
        port = (
            server.add_secure_port(str(address), credentials) if credentials else server.add_insecure_port(str(address))
        )
    except RuntimeError:
        raise JobError(
            f"can't listen at {address}: it is taken, or not this machine's; choose another --listen"
        ) from None
    return Address(address.host, port)


def _describe(settings: Settings, context: ServerContext, pool: Pool) -> None:
    log.info(
        f"jobs are kept in {'Redis' if settings.redis else settings.data}, and run folders in {context.archive.url}"
    )
    if (stock := pool.stock).problem:
        log.warning(f"jobs will wait: {stock.problem}")
    else:
        log.info(f"they share the {stock.cpus} CPUs and {stock.gpus} GPUs of {stock.name}")


class _Health(health.HealthServicer):
    """It serves while the scheduler can use the store. A full one counts, or no call could come in to make room."""

    def __init__(self, server: grpc.Server) -> None:
        super().__init__()
        self._healthy: bool | None = None
        self.report(True)
        health_pb2_grpc.add_HealthServicer_to_server(self, server)

    def report(self, healthy: bool) -> None:
        if healthy != self._healthy:
            self._healthy, answers = healthy, health_pb2.HealthCheckResponse
            for name in ("", SERVICE.full_name):
                self.set(name, answers.SERVING if healthy else answers.NOT_SERVING)


@contextmanager
def _stop_signal() -> Iterator[threading.Event]:
    stop = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if stop.is_set():
            os._exit(128 + number)  # Runners end with their server.
        stop.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _start_log(secrets: Secrets) -> None:
    class Scrubbed(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return secrets.hidden(super().format(record))

    (handler := logging.StreamHandler()).setFormatter(Scrubbed("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    logger = logging.getLogger("trouper")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
