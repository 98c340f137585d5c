"""What a league gets where its job is silent."""

import pytest
from rig import KUHN, SPREAD, rows, small_job, train

import trouper
from trouper.api.training import check
from trouper.spec.draft import Draft

CONTINUOUS = {**SPREAD, "kwargs": {"n_agents": 2}}


def resolved(job):
    return Draft.from_text(check(job), "the checked job").job()


@pytest.mark.parametrize(
    ("keys", "algorithm", "scheme", "average"),
    [
        ({"league": {}}, "mmd", "self_play", True),
        ({"league": {}, "algorithm": {"lr": 0.1}}, "mmd", "self_play", True),
        ({"league": {"average": False}}, "mmd", "self_play", False),
        ({"league": {}, "algorithm": "mmd"}, "mmd", "self_play", True),
        ({"league": {}, "algorithm": {"clip": 0.1}}, "ppo", "self_play", True),
        ({"league": {}, "env": CONTINUOUS}, "ppo", "self_play", True),
        ({"league": {}, "algorithm": "ppo"}, "ppo", "self_play", False),
        ({"league": {}, "network": {"hidden": [8], "memory": "gru"}}, "mmd", "self_play", False),
        ({"league": "fictitious"}, "ppo", "fictitious", False),
        ({"league": {"main_exploiters": 2}}, "ppo", "alphastar", False),
    ],
)
def test_the_defaults(keys, algorithm, scheme, average):
    given = {"env": KUHN, "network": {"hidden": [8]}, **keys}
    job = resolved(given)
    assert (job.algorithm.name, job.league.scheme, job.league.average) == (algorithm, scheme, average)
    assert (job.network.central_critic, job.network.hidden) == (algorithm == "mmd", (8,))
    assert resolved(trouper.Job(**given)) == job


def test_an_override_of_a_hyperparameter_names_no_algorithm():
    trouper.train({"env": KUHN}, "run", overrides=["league={}", "algorithm.lr=0.25", "steps=1", "resources.actors=0"])
    assert (rows("run")[0]["lr"], "barrier_kl" in rows("run")[0]) == (0.25, True)


@pytest.mark.parametrize("first", ["ppo", "mmd"])
def test_a_warm_start_keeps_the_algorithm_that_its_weights_fit(first):
    train(small_job(KUHN, league={}, algorithm=first, network={"hidden": [5]}), "origin")
    job = resolved({"env": KUHN, "league": {}, "network": {"init_from": "origin"}})
    assert (job.algorithm.name, job.network.hidden, job.network.central_critic) == (first, (5,), first == "mmd")
    other = {"ppo": "mmd", "mmd": "ppo"}[first]
    train(small_job(KUHN, league={}, algorithm={"name": other, "lr": 0}, network={"init_from": "origin"}))
    assert rows("run")[-1]["exploitability"] == rows("origin")[-1]["exploitability"]


@pytest.mark.parametrize("scheme", ["alphastar", "self_play"])
def test_a_run_that_continues_keeps_the_scheme_and_the_average_of_its_parent(scheme):
    train(small_job(KUHN, league=scheme, algorithm="ppo", steps=64), "origin")
    job = resolved(small_job(KUHN, league={}, continue_from="origin"))
    assert (job.algorithm.name, job.league.scheme, job.league.average) == ("ppo", scheme, False)
