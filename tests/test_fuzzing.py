import json
import subprocess
import sys

import pytest
from rig import TESTS, environment


@pytest.mark.parametrize("kind", ["jobs", "manifests"])
def test_mangled_files_give_only_clear_errors_within_a_cap_on_time_and_memory(kind):
    output = subprocess.check_output([sys.executable, TESTS / "fuzzing.py", kind, "0", "150"], env=environment())
    assert json.loads(output).keys() == {"taken", "refused"}
