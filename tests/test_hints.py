"""A hint names what was misspelled, and never something else."""

import pytest

from trouper.errors import JobError
from trouper.hints import nearest
from trouper.spec.draft import Draft

ACTIVATIONS = ["tanh", "relu", "leaky_relu", "elu", "selu", "gelu"]
ALGORITHMS = ["ppo", "impala", "sac", "td3", "dqn", "bc", "iql"]


@pytest.mark.parametrize(
    ("given", "known", "meant"),
    [
        *((given, ACTIVATIONS, "relu") for given in ("ReLU", "reul", "rellu", "rel", "erlu")),
        *((given, ACTIVATIONS, "leaky_relu") for given in ("LeakyReLU", "leaky-relu", "leeky_rellu", "leaky")),
        *((given, ALGORITHMS, "ppo") for given in ("pop", "ppoo", "pp0")),
        ("kuhn", ["kuhn_poker", "leduc_poker"], "kuhn_poker"),
        *((given, ACTIVATIONS, None) for given in ("swish", "sigmoid", "celu", "prelu", "softplus", "", "x" * 10**6)),
        *((given, ALGORITHMS, None) for given in ("trpo", "rpo", "a3c", "mpo")),
        ("silu", ["tanh", "relu", "elu"], None),
        ("Humanoid-v5", ["Hopper-v5", "CartPole-v1"], None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_a_slip_or_a_part_of_a_name_gets_a_hint(given, known, meant):
    assert nearest(given, known) == meant


@pytest.mark.parametrize("override", ["network.activation=swish", "algorithm=trpo", "algorithm.banana=1", "colour=red"])
def test_a_job_lists_the_choices_where_it_has_no_hint(override):
    with pytest.raises(JobError, match=r"tanh|Valid: ppo|The keys of") as refusal:
        Draft.of({"env": "CartPole-v1"}).override([override]).job()
    assert "did you mean" not in str(refusal.value)
    assert "nearest" not in str(refusal.value)
