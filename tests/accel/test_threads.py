import pytest

from trouper.accel.threads import Signals, run_on_two


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("side", [0, 1])
def test_a_failure_ends_the_other_threads_wait_and_the_next_call_keeps_its_order(side):
    signals, done = Signals(), []
    (first, await_first), (second, await_second) = signals.new(), signals.new()
    steps = (
        [lambda: done.append(1), first, await_second, lambda: done.append(3)],
        [await_first, lambda: done.append(2), second],
    )
    failing = [[interrupt] * (own == side) + steps[own] for own in (0, 1)]
    for _ in range(20):
        with pytest.raises(KeyboardInterrupt):
            run_on_two(*failing, [signals])
        done.clear()
        run_on_two(*steps, [signals])
        assert done == [1, 2, 3]
