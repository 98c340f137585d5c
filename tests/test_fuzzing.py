import json
import subprocess
import sys

import pytest
from rig import HELPERS, environment

import trouper


@pytest.mark.parametrize("kind", ["jobs", "manifests"])
def test_mangled_files_give_only_clear_errors_within_a_cap_on_time_and_memory(kind):
    output = subprocess.check_output([sys.executable, HELPERS / "fuzzing.py", kind, "0", "150"], env=environment())
    assert json.loads(output).keys() == {"taken", "refused"}


def test_many_unknown_keys_list_the_known_ones_once():
    with pytest.raises(trouper.JobError) as caught:
        trouper.train({"env": "CartPole-v1", "algorithm": {"tau": 1, "critics": 1}, "rollout": {"size": 1}})
    assert [str(caught.value).count(words) for words in ("unknown key", "keys of ppo", "keys of rollout")] == [3, 1, 1]
