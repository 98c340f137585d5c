"""The sweep file, and what each strategy proposes from given scores."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import ROOT, command

from trouper import JobError
from trouper.sweep.checking import check_sweep, is_sweep_file
from trouper.sweep.definition import Definition
from trouper.sweep.population import Population
from trouper.sweep.search import Search
from trouper.sweep.space import Dimension
from trouper.sweep.state import SweepState

RATES = "space: {algorithm.lr: {low: 1e-7, high: 1e-1, log: true}}"


def define(text, job="job: {env: CartPole-v1, steps: 1000, algorithm: {lr: 1e-7}}\n"):
    Path("sweep.yaml").write_text(job + text)
    return Definition(Path("sweep.yaml"))


def closeness(trial):
    return -abs(math.log10(trial.settings["algorithm.lr"]) + 3)


def played(strategy, score, rounds=1000):
    sweep_state = SweepState(fixed={})
    while rounds and (proposed := strategy.propose(sweep_state.trials)):
        rounds -= 1
        for trial in proposed:
            sweep_state.add(trial)
            trial.score, trial.env_steps = score(trial), trial.keys.get("stop.at_step", 1000)
            trial.state = "failed" if trial.score is None else "succeeded"
            trial.reason = "at_step" if trial.env_steps < 1000 else "steps"
            trial.rungs = {} if trial.score is None else dict.fromkeys(range(1, 11), trial.score)
    return sweep_state.trials


def test_a_grid_takes_dotted_or_nested_keys_and_numbers_as_jobs_do():
    found = define("grid:\n  algorithm: {lr: [3e-4, 1e-3]}\n  network.hidden: [[8], [8, 8], [8]]\n  steps: [1k]")
    jobs = [found.job(cell) for cell in found.cells]
    assert [(job.algorithm.lr.start, job.network.hidden, job.steps) for job in jobs] == [
        (lr, hidden, 1000) for lr in (3e-4, 1e-3) for hidden in [(8,), (8, 8)]
    ]


def test_the_job_may_be_a_recipe_or_a_file_beside_the_sweep():
    assert define("", "job: sac-pendulum").job({}).algorithm.name == "sac"
    Path("project").mkdir()
    Path("project/base.yaml").write_text("env: Acrobot-v1")
    Path("project/sweep.yaml").write_text("job: base.yaml")
    job = Definition(Path("project/sweep.yaml"), ["steps=5"]).job({})
    assert (job.env.id, job.steps) == ("Acrobot-v1", 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [1]", r"sweep.yaml:2: unknown key 'seed'.*did you mean seeds"),
        ("seeds: [1, 1]", "lists a seed twice"),
        ("grid:\n  algorithm.rl: [1]", r"sweep.yaml:3.*rl"),
        ("grid: {algorithm.gamma: [0.9, 2]}", "algorithm.gamma must be at most 1"),
        ("grid: {algorithm.lr: 3e-4}", "grid.algorithm.lr must be a list"),
        ("grid: {algorithm.lr: []}", "no values for grid.algorithm.lr"),
        ("search: {trials: 3}", "search.space is required"),
        ("search: {space: {algorithm.lr: {low: 0, high: 1, log: true}}}", "with log, above 0"),
        ("search: {space: {algorithm.gamma: {low: 0.5, high: 2}}}", "algorithm.gamma must be at most 1"),
        (f"search: {{{RATES}}}\npopulation: {{{RATES}}}", "not both"),
        (f"grid: {{algorithm: [bc], dataset: [a-v0]}}\nsearch: {{{RATES}}}", "give the job `evaluation`"),
        (f"grid: {{stop.at_step: [5]}}\npopulation: {{{RATES}}}", "sets stop.at_step itself"),
        ("population: {space: {network.hidden: [[8], [9]]}}", "can't change network.hidden as it goes on"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(text, message):
    with pytest.raises(JobError, match=message):
        define(text)


@given(st.floats(1e-6, 1e3), st.floats(1.001, 1e4), st.booleans(), st.integers(0, 99), st.sampled_from([0.5, 1.25]))
def test_drawn_and_nudged_values_stay_in_range(low, ratio, log, seed, factor):
    dimension = Dimension(low=low, high=low * ratio, log=log)
    value = dimension.draw(np.random.default_rng(seed))
    nudged = dimension.nudged(value, factor)
    assert dimension.holds(value)
    assert dimension.holds(nudged)
    assert nudged >= value if factor > 1 else nudged <= value


@pytest.mark.parametrize(("goal", "sign"), [("max", 1), ("min", -1)])
def test_a_search_starts_from_the_job_and_closes_in(goal, sign):
    found = define(f"goal: {goal}\nseeds: [1, 2]\nsearch: {{trials: 25, {RATES}}}")
    trials = played(Search(found, {}), lambda trial: sign * closeness(trial))
    assert (len(trials), trials[0].settings) == (50, {"algorithm.lr": 1e-7})
    assert np.median([closeness(trial) for trial in trials[30:]]) > -0.9  # At random it is -1.5.


def test_a_search_finds_whole_numbers_and_takes_lists():
    found = define(
        "search:\n  trials: 8\n  space: {algorithm.epochs: {low: 1, high: 9}, network.hidden: [[8], [4, 4]]}"
    )
    jobs = [found.job(trial.values) for trial in played(Search(found, {}), lambda trial: 0.0)]
    assert len({job.algorithm.epochs for job in jobs}) > 2
    assert {job.network.hidden for job in jobs} == {(8,), (4, 4)}


def test_a_search_prunes_below_the_median_and_not_early():
    search = Search(define(f"search: {{{RATES}}}"), {})
    *done, newest = trials = played(search, closeness, rounds=6)
    middle, newest.state = np.median([trial.score for trial in done]), "running"
    for rungs, score, hopeless in [(4, middle - 0.1, [newest]), (4, middle + 0.1, []), (2, -99, [])]:
        newest.rungs = dict.fromkeys(range(1, rungs + 1), score)
        assert search.hopeless(newest, trials) == hopeless


def test_a_search_in_which_all_fails_gives_up():
    assert len(played(Search(define(f"search: {{trials: 99, {RATES}}}"), {}), lambda trial: None)) == 10


def test_a_population_replaces_its_laggards_and_its_failures():
    population = Population(define(f"population: {{size: 8, {RATES}}}"), {})
    trials = played(population, lambda trial: None if (trial.generation, trial.member) == (2, 5) else closeness(trial))
    assert (len(trials), trials[0].settings, trials[-1].env_steps) == (80, {"algorithm.lr": 1e-7}, 1000)
    for start in range(8, 80, 8):
        ranked = sorted(trials[start - 8 : start], key=lambda trial: 99 if trial.score is None else -trial.score)
        for rank, before in enumerate(ranked):
            after = trials[start + before.member]
            assert after.parent in ([before.name] if rank < 6 else [leader.name for leader in ranked[:2]])
            assert after.settings == before.settings or rank >= 6
    assert np.mean([trial.score for trial in trials[-8:]]) > np.mean([trial.score for trial in trials[:8]]) + 0.5


def test_check_takes_a_sweep_and_tries_each_of_its_values():
    sweep = "job: {env: CartPole-v1}\nseeds: [1, 2]\ngrid:\n  env: [CartPole-v1, Acrobot-v1]\n  algorithm: [ppo, dqn]\n"
    Path("sweep.yaml").write_text(sweep)
    done = command("check", "sweep.yaml", "steps=5k")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "# 8 runs"), done.stderr
    Path("again.yaml").write_text(done.stdout)
    assert Definition(Path("again.yaml")).job({}).steps == 5000
    Path("sweep.yaml").write_text(sweep.replace("Acrobot", "Acrobat"))
    with pytest.raises(JobError, match=r"sweep.yaml:4: .*did you mean Acrobot-v1"):
        check_sweep(Path("sweep.yaml"), [])
    for example in (ROOT / "examples/sweeps").iterdir():
        assert is_sweep_file(str(example))
        Path("again.yaml").write_text(check_sweep(example, []))
        assert Definition(Path("again.yaml")).space == Definition(example).space
