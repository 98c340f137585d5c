import pytest
from rig import rows, train
from servers import HELD_JOB


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The weights and the rows' steps of HELD_JOB, trained here."""
    result = train(HELD_JOB, tmp_path_factory.mktemp("undisturbed"))
    return result.weights_sha256, [row["env_steps"] for row in rows(result.path)]
