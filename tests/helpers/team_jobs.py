"""A small job for each way in which several agents learn from a replay."""

import os
import signal
from pathlib import Path

from rig import KUHN, SPREAD, game, replay_job, rows

FEW = {"updates_per_step": 0.125, "batch_size": 8}
RECURRENT = {
    "network": {"hidden": [8], "memory": "gru", "memory_size": 4},
    "replay": {"sequence_length": 2, "burn_in": 1},
}
PRIORITISED = {"prioritized": True, "shards": 2, "capacity": 150}
LEAGUE = {"scheme": "alphastar", "snapshot_every_steps": 64, "exploiter_timeout_steps": 128, "league_exploiters": 0}
UNLIKE = {"source": "pettingzoo", "id": "mpe/simple_speaker_listener-v4", "kwargs": {"max_cycles": 7}}

TEAM_JOBS = {
    "qmix": replay_job("qmix", game("Squad", fate="truncated", with_state=True), FEW, replay=PRIORITISED),
    "vdn": replay_job("vdn", game("Relay", vary=True), FEW, policies="separate", **RECURRENT),
    "maddpg": replay_job("maddpg", game("Crowd"), FEW | {"critics": 2}, exploration={"rnd": {"hidden": [8]}}),
    "dqn": replay_job(
        "dqn", KUHN, FEW | {"noisy": True}, league=LEAGUE, replay={"prioritized": True}, evaluation=False
    ),
    "sac": replay_job("sac", UNLIKE, FEW, network={"hidden": [16], "central_critic": True}),
    "teams in a league": replay_job(
        "qmix", game("Squad", sides=["red", "blue"], with_state=True), FEW, league=LEAGUE, normalize={"rewards": True}
    ),
    "recurrent maddpg": replay_job("maddpg", SPREAD, FEW, policies={"agent_2": {"scripted": "random"}}, **RECURRENT),
}


def kill_once(run):
    """A callback that kills an actor after step 64, and a replay shard after step 160, of the run in `killed`."""
    for step, role in ((64, "actor"), (160, "replay")):
        if run.env_steps == step and not (done := Path(f"killed-{role}")).exists():
            done.touch()
            os.kill([own["pid"] for own in rows("killed", "events") if own.get("role") == role][-1], signal.SIGKILL)
