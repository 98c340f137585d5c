"""The embedded Ray is private, quiet and tidy."""

import ipaddress
import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from rig import TROUPER, environment, rows, small_job, summary, toy, wait_until, write_job


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def endless_run():
    words = ["train", "env=CartPole-v1", "steps=1e9", "resources.actors=2", "--out", "run"]
    with psutil.Popen([*TROUPER, *words], env=environment(), start_new_session=True) as runner:
        try:
            yield runner
        finally:
            runner.kill() if alive(runner) else None


def scratch_folder(runner):
    (head,) = [child for child in runner.children() if "trouper.runtime.head" in child.cmdline()]
    return Path(head.cwd())


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.long_after_the_first
def test_it_listens_on_loopback_only_and_leaves_nothing_behind(ending):
    with endless_run() as runner:
        wait_until(lambda: rows("run"))
        processes, scratch = [runner, *runner.children(recursive=True)], scratch_folder(runner)
        assert {event["pid"] for event in rows("run", "events") if "pid" in event} <= {p.pid for p in processes}
        bound = [connection.laddr.ip for process in processes for connection in process.net_connections("inet")]
        assert len(bound) > 5
        assert all(map(is_loopback, bound)), bound
        os.killpg(runner.pid, ending)
        wait_until(lambda: not any(map(alive, processes)) and not scratch.exists(), 30)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_it_leaves_nothing_behind_when_stopped_as_it_starts(ending):
    with endless_run() as runner:
        wait_until(lambda: len(runner.children(recursive=True)) >= 3)
        processes, scratch = [runner, *runner.children(recursive=True)], scratch_folder(runner)
        runner.send_signal(ending)
        assert runner.wait(60) == (130 if ending == signal.SIGINT else -9)
        wait_until(lambda: not any(map(alive, processes)) and not scratch.exists(), 30)


@pytest.mark.long
@pytest.mark.parametrize("signals", [1, 2])
def test_ctrl_c_stops_a_run_whose_env_hangs_and_a_second_one_saves_nothing(signals):
    job = write_job(small_job(toy("Faulty", fault="hang", at=30), resources={"actors": 1}))
    with psutil.Popen([*TROUPER, "train", job, "--out", "run"], env=environment()) as runner:
        wait_until(Path("broken").exists)
        processes = runner.children(recursive=True)
        wait_until(lambda: rows("run"))
        runner.send_signal(signal.SIGINT)
        if signals == 2:
            time.sleep(1.2)  # One that came sooner would be taken for the same.
            runner.send_signal(signal.SIGINT)
    assert (runner.returncode, summary("run")["status"]) == (130, "interrupted")
    assert bool(summary("run")["weights_sha256"]) == (signals == 1)
    assert not any(map(alive, processes))


def test_it_contacts_no_other_address_prints_only_progress_and_writes_nothing_at_home(program, tmp_path):
    (tmp_path / "home").mkdir()
    trace = [program("strace"), "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=connect,sendto,sendmmsg,bind"]
    words = ["train", "env=CartPole-v1", "steps=5000", "resources.actors=1", "resources.learners=2", "--out", "run"]
    done = subprocess.run(
        [*trace, *TROUPER, *words], env=environment(HOME=str(tmp_path / "home")), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', Path("trace").read_text())
    assert len(addresses) > 10
    assert {address for address in addresses if not is_loopback(address)} == set()
    title, *progress = done.stderr.splitlines()
    assert title.startswith("ppo on CartPole-v1")
    assert all("steps/s" in line or "waiting for" in line for line in progress), done.stderr
    assert len(done.stdout.splitlines()) == 3
    assert list((tmp_path / "home").iterdir()) == []
