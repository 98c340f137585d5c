import random

import torch
from hypothesis import given
from hypothesis import strategies as st

from trouper.accel.scheduling import two_threads
from trouper.devices.recording import Instruction


@given(st.integers(0, 10**6))
def test_any_interleaving_that_the_signals_allow_gives_the_result_of_the_original_order(seed):
    generator, memory = random.Random(seed), torch.zeros(40, 2, dtype=torch.int64)

    def instruction(number):
        first, second, out = (memory[generator.randrange(40), : generator.randint(1, 2)] for _ in range(3))
        return Instruction(
            lambda: out.copy_((3 * first.sum() + 5 * second.sum() + number) % 1009),
            [first, second],
            [out],
            generator.choice([1e-6, 1e-6, 1e-3]),
        )

    instructions = [instruction(number) for number in range(40)]
    for own in instructions:
        own.run()
    expected, threads = memory.clone(), two_threads(instructions)
    if not threads:
        return
    memory.zero_()
    left, signals, favourite = [list(thread.order) for thread in threads], [0, 0], seed % 2
    while any(left):
        able = [
            side for side in (0, 1) if left[side] and (left[side][0] not in threads[side].waits_before or signals[side])
        ]
        side = favourite if favourite in able and generator.random() < 0.95 else generator.choice(able)
        index = left[side].pop(0)
        signals[side] -= index in threads[side].waits_before
        instructions[index].run()
        signals[1 - side] += index in threads[side].signals_after
    assert torch.equal(memory, expected)


def test_two_long_chains_get_a_thread_each_and_one_chain_gets_none():
    first, second = torch.zeros(2, 1)
    chains = [Instruction(list, [own], [own], 1e-3) for own in (first, second) for _ in range(3)]
    assert sorted(thread.order for thread in two_threads(chains)) == [[0, 1, 2], [3, 4, 5]]
    assert two_threads(chains[:3]) is None
