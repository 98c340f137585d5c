"""Writes the Grafana dashboards into the given folder. `make dashboards` runs it."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueColorMode, BigValueGraphMode, BigValueTextMode, DataSourceRef
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, DashboardLinkType, VariableRefresh

SOURCE = DataSourceRef(type_val="prometheus", uid="prometheus")
_WIDTH = 24  # of Grafana's grid


@dataclass(frozen=True)
class Panel:
    title: str
    meaning: str
    queries: dict[str, str]  # by legend
    unit: str = "short"
    number: bool = False  # rather than a graph
    named: bool = False  # shows the legend in place of the number


def of_job(metric: str, *labels: str, only: str = "") -> str:
    """A job may move between replicas, and should stay one line."""
    return f'max by ({", ".join(("job_id", *labels))}) (trouper_{metric}{{job_id="$job"{only}}})'


def each_policy(title: str, meaning: str, metric: str, only: str = "") -> Panel:
    return Panel(title, meaning, {"{{policy}}": of_job(metric, "policy", only=only)})


def latency(quantile: float) -> str:
    calls = 'trouper_rpc_duration_seconds_bucket{method=~"GetJob|ListJobs"}'
    return f"histogram_quantile({quantile}, sum by (le) (rate({calls}[$__rate_interval])))"


def by_user(metric: str, *labels: str) -> str:
    """Every replica reports the same figures, which come from the store."""
    return f"max by ({', '.join(('user', *labels))}) ({metric})"


def hourly(counter: str, *labels: str) -> str:
    return by_user(f"increase({counter}[1h])", *labels)


MEAN_WAIT = f"{hourly('trouper_waited_seconds_total')} / clamp_min({hourly('trouper_starts_total')}, 1)"
RETURN = Panel("Return", "The mean of the last 100 training episodes.", {"training": of_job("episode_return")})
BUSY = Panel(
    "Busy",
    "The share of the time that each role's busiest worker works. The highest is the bottleneck.",
    {"{{role}}": f"1 - {of_job('wait_ratio', 'role')}"},
    "percentunit",
)
VALUE_LOSS = each_policy("Value loss", "It may rise while the returns do.", "loss", ', kind="value"')

CLUSTER = {
    "Is there room?": [
        [
            Panel("Workers", "Nodes that offer CPUs.", {"": "max(trouper_pool_nodes)"}, number=True),
            Panel("GPUs", "In the cluster.", {"": "max(trouper_pool_gpus)"}, number=True),
            Panel("Running", "Jobs.", {"": 'max(trouper_jobs{state="RUNNING"})'}, number=True),
            Panel("Queued", "`trouper jobs list` says why each waits.", {"": "max(trouper_queue_depth)"}, number=True),
            Panel("Alerts", "That fire now.", {"": 'count(ALERTS{alertstate="firing"}) or vector(0)'}, number=True),
        ],
        [
            Panel(
                "CPUs",
                "If they are all granted while jobs wait, add workers.",
                {"in the cluster": "max(trouper_pool_cpus)", "granted to jobs": "max(trouper_granted_cpus)"},
            ),
            Panel("Jobs", "In the store.", {"{{state}}": "max by (state) (trouper_jobs)"}),
        ],
    ],
    "Who uses it, and who waits?": [
        [
            Panel("CPUs by user", "Of running jobs.", {"{{user}}": by_user("trouper_user_cpus")}),
            Panel("GPUs by user", "Of running jobs.", {"{{user}}": by_user("trouper_user_gpus")}),
            Panel("Queued jobs by user", "", {"{{user}}": by_user("trouper_user_queued_jobs")}),
            Panel("Storage by user", "Run folders.", {"{{user}}": by_user("trouper_user_storage_bytes")}, "bytes"),
        ],
        [
            Panel(
                "Longest wait",
                "Of the jobs that are queued now.",
                {"{{user}}": by_user("trouper_longest_wait_seconds")},
                "s",
            ),
            Panel(
                "Mean wait",
                "Of the jobs that started or resumed in the last hour.",
                {"{{user}}": MEAN_WAIT},
                "s",
            ),
            Panel(
                "Pre-emptions",
                "In the last hour. `trouper jobs get` says what a job gave way to.",
                {"{{user}}, {{kind}}": hourly("trouper_preemptions_total", "kind")},
            ),
        ],
    ],
    "Are the jobs getting on?": [
        [
            Panel("Steps a second", "Env steps.", {"{{job_id}}": "max by (job_id) (trouper_steps_per_second)"}),
            Panel("Restarts", "Resumes and recoveries.", {"{{job_id}}": "max by (job_id) (trouper_restarts_total)"}),
            Panel(
                "Checkpoint age",
                "The training that a crash would cost.",
                {"{{job_id}}": "min by (job_id) (trouper_checkpoint_age_seconds)"},
                "s",
            ),
        ]
    ],
    "Is the API sound?": [
        [
            Panel("Replicas", "That can reach the store.", {"up": "sum(trouper_store_up)"}),
            Panel(
                "Calls a second",
                "By status code.",
                {"{{code}}": "sum by (code) (rate(trouper_rpc_duration_seconds_count[$__rate_interval]))"},
            ),
            Panel("Latency", "Of get and list.", {"median": latency(0.5), "99th percentile": latency(0.99)}, "s"),
        ]
    ],
}
JOB = {
    "Now": [
        [
            Panel("Job", "", {"{{algorithm}} on {{env}}": of_job("job_info", "algorithm", "env")}, named=True),
            Panel(
                "Done",
                "Of the job's steps.",
                {"": f"{of_job('env_steps')} / {of_job('target_env_steps')}"},
                "percentunit",
                number=True,
            ),
            Panel("Bottleneck", "", {"{{role}}": f"bottomk(1, {of_job('wait_ratio', 'role')})"}, named=True),
            Panel("Restarts", "Resumes and recoveries.", {"": of_job("restarts_total")}, number=True),
            Panel("Checkpoint age", "", {"": of_job("checkpoint_age_seconds")}, "s", number=True),
        ]
    ],
    "Is it learning?": [
        [
            RETURN,
            Panel("Evaluation", "For a job with an `evaluation` section.", {"return": of_job("eval_return")}),
            Panel("Episode length", "The mean of the last 100.", {"steps": of_job("episode_length")}),
        ],
        [
            VALUE_LOSS,
            each_policy("Explained variance", "Near 1, the critic predicts the returns.", "explained_variance"),
            each_policy("Entropy", "If it falls before the return rises, exploration ended early.", "entropy"),
            each_policy("KL of an update", "If it has spikes, lower algorithm.lr.", "kl"),
        ],
    ],
    "What is the bottleneck?": [
        [
            BUSY,
            Panel("Steps a second", "Env steps.", {"steps": of_job("steps_per_second")}),
            Panel("Policy lag", "How old the acting weights are.", {"rounds": of_job("policy_lag_rounds")}),
        ]
    ],
}
REPLAY = {
    "Is it learning?": [
        [RETURN, each_policy("Q value", "Far above any real return, the critic is diverging.", "q_value"), VALUE_LOSS]
    ],
    "What is the bottleneck?": [
        [
            BUSY,
            Panel(
                "Steps in, samples out",
                "Each second.",
                {"inserts": of_job("replay_inserts_per_second"), "samples": of_job("replay_samples_per_second")},
            ),
        ],
        [
            Panel("Size", "Steps that can be sampled.", {"steps": of_job("replay_size")}),
            Panel("Samples for each insert", "The achieved ratio.", {"ratio": of_job("replay_samples_per_insert")}),
        ],
    ],
}
LEAGUE = {
    "Is it learning?": [
        [
            Panel(
                "Ratings",
                "Elo, relative to the main player. The oldest snapshot sinks as that improves.",
                {"{{player}}": of_job("league_rating", "player")},
            ),
            Panel(
                "Win rate against the pool",
                "If the worst stays under a half, the main player has forgotten something.",
                {"mean": of_job("league_win_ratio"), "worst": of_job("league_worst_win_ratio")},
                "percentunit",
            ),
        ],
        [
            Panel("Exploitability", "For small OpenSpiel games. 0 is unbeatable.", {"main": of_job("exploitability")}),
            Panel("Pool", "Snapshots.", {"snapshots": of_job("league_snapshots")}),
            each_policy("Entropy", "A game of hidden information needs some.", "entropy"),
        ],
    ],
    "What is the bottleneck?": [[BUSY, Panel("Steps a second", "Env steps.", {"steps": of_job("steps_per_second")})]],
}
# Each with its title, and the metric that the jobs in its menu have.
DASHBOARDS = {
    "cluster": ("Cluster", None, CLUSTER),
    "job": ("Training job", "trouper_job_info", JOB),
    "replay": ("Replay", "trouper_replay_size", REPLAY),
    "league": ("League", "trouper_league_snapshots", LEAGUE),
}


def built(panel: Panel, number: int, width: int) -> stat.Panel | timeseries.Panel:
    shown: stat.Panel | timeseries.Panel
    if single := panel.number or panel.named:
        shown = stat.Panel().height(4).color_mode(BigValueColorMode.NONE).graph_mode(BigValueGraphMode.NONE)
        shown.text_mode(BigValueTextMode.NAME if panel.named else BigValueTextMode.VALUE)
        shown.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    else:
        shown = timeseries.Panel().height(8).legend(common.VizLegendOptions().show_legend(True))
    shown.id(number).title(panel.title).description(panel.meaning).unit(panel.unit).span(width).datasource(SOURCE)
    for letter, (legend, text) in zip("ABC", panel.queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(text).legend_format(legend)
        shown.with_target(query.instant() if single else query.range())
    return shown


def text_of(name: str) -> str:
    (title, metric, rows), number = DASHBOARDS[name], 0
    others = dashboard.DashboardLink("Dashboards").type(DashboardLinkType.DASHBOARDS).tags(["trouper"])
    page = dashboard.Dashboard(f"Trouper: {title}").uid(f"trouper-{name}").tags(["trouper"]).refresh("10s")
    page.time("now-30m", "now").tooltip(DashboardCursorSync.CROSSHAIR).link(others.keep_time(True))
    if metric:
        jobs = dashboard.QueryVariable("job").label("Job").datasource(SOURCE).query(f"label_values({metric}, job_id)")
        page.with_variable(jobs.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
    for question, lines in rows.items():
        page.with_row(dashboard.Row(question).id(number := number + 1))
        for line in lines:
            for i, panel in enumerate(line):
                width = _WIDTH * (i + 1) // len(line) - _WIDTH * i // len(line)
                page.with_panel(built(panel, number := number + 1, width))
    cast(Any, others.build()).placement = None  # or they would be folded into a menu
    return json.dumps(page.build(), cls=JSONEncoder, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    for name in DASHBOARDS:
        Path(sys.argv[1], f"{name}.json").write_text(text_of(name))
