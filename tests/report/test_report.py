"""`trouper report`, with its page in a real browser."""

import csv
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from rig import KUHN, command, rows, small_job, summary, train
from scipy import stats

from trouper import JobError
from trouper.report.page import write_report
from trouper.report.statistics import estimate, interquartile_mean

AWKWARD = ["<script>", "=1+1", "<img src=x onerror=console.error(1)>", '$\\frac{$ & "it\'s"', "@SUM(1),-2", "走行"]
JOB = small_job("CartPole-v1", steps=128, algorithm={"epochs": 1}, tracking={"tensorboard": False})


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


def browse(chromium, file):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--enable-logging=stderr", "--user-data-dir=profile"]
    flags += ["--disable-quic", "--no-first-run", "--disable-component-update", "--disable-sync"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    return subprocess.run(
        [chromium, *flags, Path(file).absolute().as_uri()], capture_output=True, text=True, timeout=120
    )


def table(name):
    with open(f"files/{name}.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=30))
def test_the_interquartile_mean_is_scipys(scores):
    assert interquartile_mean(np.array(scores)) == pytest.approx(stats.trim_mean(scores, 0.25), abs=1e-6)


def test_the_interval_is_scipys_percentile_bootstrap():
    scores = np.random.default_rng(1).exponential(size=(3, 20))
    theirs = stats.bootstrap(
        [scores], lambda x, axis: stats.trim_mean(x, 0.25, axis), axis=1, method="percentile", rng=0
    )
    assert np.array(estimate(scores)[1:]) == pytest.approx(np.array(theirs.confidence_interval), abs=0.05)


def test_twenty_runs_open_in_a_browser_and_their_names_stay_text(program):
    names = AWKWARD + [f"run{i}" for i in range(len(AWKWARD), 19)]
    for i, name in enumerate(names):
        train(JOB, f"runs/{name}", seed=i, **{"algorithm.lr": [1e-3, 1e-2][i % 2], "checkpoint.keep": 1 + i})
    train(small_job(KUHN, league={"snapshot_every_steps": 64}), "runs/<b>league")
    done = command("report", "runs", "--out", "report.html", "--export", "files")
    assert (done.stdout, done.stderr) == ("wrote report.html, on 20 runs\n", "")

    Path("faulty.html").write_text(Path("report.html").read_text("utf-8") + "<script>1</script>", "utf-8")
    assert "CONSOLE" in browse(program("chromium"), "faulty.html").stderr
    shown = browse(program("chromium"), "report.html")
    assert "CONSOLE" not in shown.stderr
    page = Page(shown.stdout)
    assert set(names) <= set(page.texts)
    assert "The league of <b>league" in page.texts
    assert (page.tags.count("img"), {"script", "b"} & set(page.tags)) == (len(list(Path("files").glob("*.png"))), set())
    assert all(link.startswith("data:") for link in page.links)
    assert all(imread(path).std() > 0.05 for path in Path("files").glob("*.png"))

    cells = [cell for name in ("runs", "groups", "curves") for row in table(name) for cell in row.values()]
    assert {"'=1+1", "'@SUM(1),-2", "<script>"} <= set(cells)
    assert not [cell for cell in cells if re.match(r"[=+@]|-\D", cell)]
    groups = {row["group"]: row for row in table("groups") if row["env"] == "CartPole-v1" and row["low"]}
    assert {label: row["runs"] for label, row in groups.items()} == {"lr=0.001": "10", "lr=0.01": "9"}
    finals = [rows(f"runs/{name}")[-1]["episode_return"] for name in names[::2]]
    assert float(groups["lr=0.001"]["interquartile_mean"]) == pytest.approx(stats.trim_mean(finals, 0.25))


def test_a_trunk_and_its_branch_are_not_two_samples():
    train(JOB, "runs/trunk", **{"stop.at_step": 64})
    train(JOB, "runs/branch", continue_from="runs/trunk")
    train(JOB, "runs/other", seed=1)
    write_report(["runs"], Path("report.html"), export=Path("files"))
    groups = {row["run"]: row["group"] for row in table("runs")}
    assert groups["trunk"] != groups["branch"] == groups["other"]


def test_final_scores_are_of_finished_runs_and_each_seed_counts_once():
    scores = [train(JOB, f"runs/{seed}", seed=seed).mean_return for seed in range(2)]
    train(JOB, "runs/killed", seed=2)
    Path("runs/killed/summary.json").write_text(json.dumps(summary("runs/killed") | {"status": "running"}))
    shutil.copytree("runs/0", "runs/again")
    Path("runs/1/metrics.jsonl").write_text("".join(Path("runs/1/metrics.jsonl").read_text().splitlines(True)[:2]))
    write_report(["runs"], Path("report.html"), export=Path("files"))
    (group,) = table("groups")
    assert (float(group["interquartile_mean"]), group["finished_seeds"]) == (pytest.approx(np.mean(scores)), "2")
    runs = {row["run"]: row for row in table("runs")}
    assert (runs["killed"]["episode_return"], float(runs["1"]["episode_return"])) == ("", scores[1])
    assert "cut off" in runs["1"]["status"]

    write_report(["runs/0", "runs/again"], Path("report.html"), export=Path("files"))
    assert [(row["runs"], row["low"], row["high"]) for row in table("groups")] == [("2", "", "")]
    assert not [text for text in Page(Path("report.html").read_text()).texts if text.startswith("[")]


def test_a_report_says_which_runs_are_not_exact_and_why():
    train(JOB, "runs/fixed")
    train(JOB, "runs/arrival", **{"rollout.order": "arrival", "rollout.lag": 1})
    write_report(["runs"], Path("report.html"), export=Path("files"))
    assert {row["run"]: row["exact"] for row in table("runs")} == {"fixed": "True", "arrival": "False"}
    assert {"(1 not exact)", "rollout.order is arrival"} <= set(Page(Path("report.html").read_text()).texts)


def test_a_pair_that_has_not_played_has_no_win_rate():
    train(small_job(KUHN, league={"scheme": "alphastar", "snapshot_every_steps": 64}))
    payoff = json.loads(command("league", "run", "--json").stdout)["payoff"]
    assert (payoff[0][1] is None, payoff[1][2], payoff[2][1]) == (False, None, None)
    assert command("league", "run").stdout.splitlines()[-1].split("|")[1].split()[1:] == ["-"] * (len(payoff) - 1)


def test_unfinished_damaged_and_namesake_runs_leave_the_rest_whole(caplog):
    train(JOB, "a/run")
    for name in ("b/run", "torn", "empty", "damaged"):
        shutil.copytree("a/run", name)
    with open("torn/metrics.jsonl", "a") as file:
        file.write(json.dumps({"env_steps": 999, "episode_return": "text"}) + '\n{"env_st')
    Path("empty/metrics.jsonl").unlink()
    Path("damaged/job.yaml").write_text("[")
    assert write_report([".", "a/run"], Path("report.html"), ["value_loss"], Path("files")) == 4
    assert sorted(row["run"] for row in table("runs")) == ["a/run", "b/run", "empty", "torn"]
    assert "leaving out damaged" in caplog.text


@pytest.mark.parametrize(
    ("place", "out", "metric", "message"),
    [
        ("nowhere", "report.html", "kl", "holds no run"),
        ("run", "report.png", "kl", "takes an .html file"),
        ("run", "report.html", "episode_retrun", "did you mean episode_return"),
    ],
)
def test_a_bad_call_names_its_cure(place, out, metric, message):
    train(JOB)
    with pytest.raises(JobError, match=message):
        write_report([place], Path(out), [metric])
