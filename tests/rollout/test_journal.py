import pickle

import numpy as np
import pytest
from rig import KUHN, PONG, SPREAD, TENSOR_CARTPOLE, TICTACTOE, Rig, small_job, toy

from trouper.arrays import on_host
from trouper.envs.action_log import ActionLog
from trouper.rollout import journal
from trouper.rollout.journal import Journal, changes


def test_a_log_that_slides_grows_and_restarts_is_kept_whole_for_the_price_of_its_new_rows():
    generator, log, kept, before, length, sent, whole = (
        np.random.default_rng(0),
        ActionLog(),
        Journal(None),
        None,
        0,
        0,
        0,
    )
    for _ in range(600):
        for _ in range(generator.integers(4)):
            log.append(generator.integers(9, size=64), needed=length)
            length += 1
        length = 0 if generator.random() < 0.004 else max(0, length - generator.integers(2))
        now = {"logs": [log.latest(length)], "length": length}
        kept.add(pickle.loads(message := pickle.dumps(changes(now, before))))
        np.testing.assert_equal(kept.snapshot(), now)
        before, sent, whole = now, sent + len(message), whole + now["logs"][0].nbytes
    assert sent < whole / 10


@pytest.mark.parametrize(
    "job",
    [
        *map(small_job, ("CartPole-v1", "Hopper-v5", toy("Wanderer", "NEXT_STEP"), TENSOR_CARTPOLE, SPREAD)),
        small_job({"factory": "tensor_envs:Counter", "batched": True}),
        *(small_job(env, league="alphastar", network={"memory": "gru"}) for env in (KUHN, TICTACTOE, PONG)),
    ],
)
def test_the_runners_copy_equals_the_shards_snapshot_after_every_fragment(job, monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_BYTES", 1)
    rig, kept = Rig(job), Journal(None)
    for count in range(1, 12):
        kept.add(pickle.loads(pickle.dumps(rig.actor.deliver(0, rig.learner.weights())[1])))
        np.testing.assert_equal(kept.snapshot(), on_host(rig.actor.snapshot(0, count)))
