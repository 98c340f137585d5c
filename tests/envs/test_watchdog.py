import time
import weakref

import numpy as np
import pytest

from trouper.arrays import mapped
from trouper.envs import watchdog


def test_it_keeps_nothing_of_a_call_that_has_returned():
    def step(_):
        observations = np.zeros(3)
        time.sleep(0.7)
        return weakref.ref(observations)

    with watchdog.watchdog(300):
        assert mapped(step, None)() is None  # It follows the calls that Trouper makes.


def test_a_call_that_hangs_from_the_start_is_interrupted(monkeypatch):
    monkeypatch.setattr(watchdog, "_UNWATCHED_SHARE", 0.5)
    with pytest.raises(watchdog.Hang, match="after 1 s"), watchdog.watchdog(1):
        time.sleep(60)
