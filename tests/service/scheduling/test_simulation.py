from pathlib import Path

import pytest
from rig import ROOT


@pytest.mark.long
def test_twenty_users_get_fair_shares_of_a_thousand_cpus_and_none_of_ten_thousand_jobs_starves(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from scheduling import simulate

    found = simulate(Path.cwd(), seed=1)
    assert (found.finished, found.most_granted, len(found.shares)) == (10_000, 1000, 20)
    assert found.use > 0.9
    assert all(0.9 < share < 1.1 for share in found.shares.values()), found.shares
    assert found.longest_turn < 3600
    assert found.longest_urgent_wait <= 60
    assert (found.suspensions > 0, found.inexact_suspensions) == (True, 0)
