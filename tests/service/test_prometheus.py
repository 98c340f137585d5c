import json
import re
import subprocess
from pathlib import Path
from urllib.error import URLError
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import pytest
from rig import KUHN, TESTS, replay_job, small_job, toy, wait_until
from servers import HELD_JOB, Daemon, Server, free_port, listens

import trouper
from trouper.api.training import Launch, train_draft
from trouper.spec.draft import Draft
from trouper.telemetry.observer import Observer

NAME = 'a "name" with \\ and {x="y"}'


def fetch(url):
    try:
        return build_opener(ProxyHandler({})).open(url, timeout=30).read().decode()
    except URLError:
        return ""


@pytest.fixture
def names_in(program):
    """Of a scrape's metrics, which promtool must find clean and the docs must list."""

    def names(text):
        done = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
        assert (done.returncode, done.stdout + done.stderr) == (0, "")
        found, docs = set(re.findall(r"# TYPE trouper_(\w+)", text)), (TESTS.parent / "docs/monitoring.md").read_text()
        assert len(found) == text.count("# TYPE")
        assert [name for name in found if f"`trouper_{name}`" not in docs] == []
        return found

    return names


def test_prometheus_scrapes_a_running_job_whose_series_go_when_it_ends(program, names_in):
    Path("slow").touch()
    with Server("--metrics", "127.0.0.1:0", "--cpus", "1") as server:
        scrapes = [{"job_name": "trouper", "static_configs": [{"targets": [server.metrics_address]}]}]
        Path("config.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": scrapes}))
        address = f"127.0.0.1:{(port := free_port())}"
        prometheus = Daemon(
            [
                program("prometheus"),
                "--config.file=config.yml",
                "--storage.tsdb.path=tsdb",
                f"--web.listen-address={address}",
            ],
            ".",
        )
        prometheus.port = port

        def query(text):
            answer = fetch(f"http://{address}/api/v1/query?query={quote(text)}")
            return json.loads(answer)["data"]["result"] if answer else []

        with prometheus:
            job_id, waiting = server.client.submit(HELD_JOB, name=NAME), server.client.submit(HELD_JOB)
            wait_until(
                lambda: query(f'trouper_loss{{job_id="{job_id}", kind="value"}} and on() trouper_episode_return')
            )
            assert [series["metric"]["name"] for series in query("trouper_job_info")] == [NAME]
            assert query("trouper_queue_depth")[0]["value"][1] == "1"
            assert query('trouper_rpc_duration_seconds_count{method="SubmitJob", code="OK"}')[0]["value"][1] == "2"
            assert names_in(fetch(f"http://{server.metrics_address}/metrics")) >= {
                *("steps_per_second", "episode_return", "loss", "policy_lag_rounds", "wait_ratio", "restarts_total"),
                *("checkpoint_age_seconds", "queue_depth", "rpc_duration_seconds"),
            }
            server.client.cancel(waiting), server.client.cancel(job_id)
            wait_until(lambda: not query('{job_id!=""}') and query('trouper_jobs{state="CANCELLED"} == 2'))


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (replay_job("sac", toy("Wanderer")), {"replay_size", "replay_samples_per_insert", "q_value", "loss"}),
        (small_job(KUHN, league={}, evaluation={"every_steps": 64}), {"league_rating", "league_win_ratio", "loss"}),
    ],
)
def test_a_run_serves_its_own_metrics_while_it_trains(job, expected, names_in):
    port, scrapes = free_port(), []

    class Scraper(Observer):
        def saved(self):
            scrapes.append(fetch(f"http://127.0.0.1:{port}/metrics"))

    train_draft(Draft.of(job), "run", Launch(progress=False, metrics=f"127.0.0.1:{port}", observer=Scraper()))
    assert names_in(scrapes[-1]) >= expected
    assert 'trouper_env_steps{job_id="run"}' in scrapes[-1]
    assert not listens(port)


def test_a_metrics_port_that_is_taken_is_refused_before_anything_is_written():
    from trouper.telemetry.prometheus import serving

    with serving("127.0.0.1:0") as taken, pytest.raises(trouper.JobError, match="another address"):
        trouper.train(small_job("CartPole-v1"), "run", metrics=str(taken))
    assert not Path("run").exists()
