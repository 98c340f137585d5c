"""What an env may do that would make a run silently wrong, unless the run was set up for it."""

from collections.abc import Mapping

from trouper.spaces import MASK_KEY, Mismatch

GIVES_MASKS = "gives masks"
PAYS_AFTER_THE_END = "pays after the end"
RESPAWNS_WHEN_CUT = "respawns when cut"

LATE_MASK = f"it gave its first {MASK_KEY} long after its start; give one from reset() on, with every action legal"
LATE_REWARD = (
    "it pays {agent} after that agent's end, when there is no action left to credit. Pay it in the step that ends it, "
    "or keep it in env.agents until it has been paid"
)
CUT_RESPAWN = (
    "{agent} is truncated and stays in env.agents, so its last observation can't be told from its next life's first. "
    "Remove it for one step, or mark it as terminated"
)


def refuse_unforeseen(seen: Mapping[str, str], known: set[str]) -> None:
    """`seen` has a message for each quirk that a batch of envs has met."""
    for quirk, message in seen.items():
        if quirk not in known:
            raise Mismatch(message)
