import json
import re
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest
from dashboards import MONITORING, every_query, queries
from rig import KUHN, ROOT, replay_job, small_job, toy, wait_until
from servers import HELD_JOB, Daemon, Server, fetch, free_port, listens

import trouper
from trouper.api.training import Launch, train_draft
from trouper.spec.draft import Draft
from trouper.telemetry.observer import Observer

NAME = 'a "name" with \\ and {x="y"}'


@pytest.fixture
def names_in(program):
    """Of a scrape's metrics, which promtool must find clean and the docs must list."""

    def names(text):
        done = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
        assert (done.returncode, done.stdout + done.stderr) == (0, "")
        found, docs = set(re.findall(r"# TYPE trouper_(\w+)", text)), (ROOT / "docs/monitoring.md").read_text()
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


def test_runs_serve_their_own_metrics_and_with_a_servers_those_are_all_that_dashboards_and_alerts_name(names_in):
    port, scrapes, evaluation = free_port(), {}, {"every_steps": 64, "episodes": 1}

    class Scraper(Observer):
        def saved(self):
            scrapes[name] = fetch(f"http://127.0.0.1:{port}/metrics")

    jobs = {
        "job": small_job(toy("Wanderer"), evaluation=evaluation),
        "replay": replay_job("sac", toy("Wanderer"), checkpoint={"every_steps": 64}),
        "league": small_job(KUHN, league="alphastar", evaluation=evaluation),
    }
    for name, job in jobs.items():
        train_draft(Draft.of(job), name, Launch(progress=False, metrics=f"127.0.0.1:{port}", observer=Scraper()))
        assert f'trouper_env_steps{{job_id="{name}"}}' in scrapes[name]
        assert not listens(port)
    with Server("--metrics", "127.0.0.1:0") as server:
        server.client.list()
        exported = {name: names_in(scrape) for name, scrape in scrapes.items()}
        exported["cluster"] = exported["job"] | names_in(fetch(f"http://{server.metrics_address}/metrics"))
        exported["alerts"] = exported["cluster"]

    assert exported.keys() == {"alerts", *(page for page, _ in every_query())}
    for page, names in exported.items():
        text = (MONITORING / "alerts.yml").read_text() if page == "alerts" else " ".join(queries(page).values())
        named = set(re.findall(r"trouper_(\w+?)(?:_bucket|_count)?\b", text))
        assert len(named) > 5
        assert named - names == set(), page


def test_a_metrics_port_that_is_taken_is_refused_before_anything_is_written():
    from trouper.telemetry.prometheus import serving

    with serving("127.0.0.1:0") as taken, pytest.raises(trouper.JobError, match="another address"):
        trouper.train(small_job("CartPole-v1"), "run", metrics=str(taken))
    assert not Path("run").exists()
