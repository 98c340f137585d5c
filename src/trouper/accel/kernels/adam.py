"""Adam's step as one pass over its four arrays."""

from trouper.accel.constants import NEGLIGIBLE_MOMENT
from trouper.accel.kernels.caching import cached
from trouper.accel.kernels.code import Code
from trouper.accel.kernels.compiler import Cpu, Kernel
from trouper.accel.kernels.functions import expm1
from trouper.accel.kernels.values import Value

STEP = 16  # The arrays' size must be a multiple of this.


@cached
def adam(cpu: Cpu) -> Kernel:
    """Gives kernel(size, values, gradients, first_moments, second_moments, steps, lr, divisor, skip, constants).

    The constants are 1 - beta for each moment, log(beta) for each, and epsilon. It divides the gradients by `divisor`
    first, and sets negligible moments to zero. It does nothing if `skip` is not zero.
    """
    code = Code(cpu)
    (size,), (values, gradients, firsts, seconds, *numbers, constants) = code.wholes(1), code.addresses(9)
    steps, lr, divisor, skip = map(code.load_one, numbers)
    first_rate, second_rate, first_log, second_log, epsilon = (code.load_one(constants + at) for at in range(5))
    negative_step = lr / expm1(code, steps * first_log)
    correction = code.constant(1) / code.square_root(expm1(code, steps * second_log) * -1)
    scale, lanes = code.constant(1) / divisor, code.lanes

    def moved(moments: Value, towards: Value, rate: Value) -> Value:
        old = code.load(moments, lanes)
        new = code.multiply_add(towards - old, rate, old)
        code.store(moments, code.absolute(new).if_below(NEGLIGIBLE_MOMENT, 0, new), lanes)
        return new

    for at in code.range(skip.any_nonzero().if_equal(0, size, 0), lanes):
        gradient = code.load(gradients + at, lanes) * scale
        code.store(gradients + at, gradient, lanes)
        first, second = moved(firsts + at, gradient, first_rate), moved(seconds + at, gradient * gradient, second_rate)
        direction = first / code.multiply_add(code.square_root(second), correction, epsilon)
        code.store(values + at, code.multiply_add(direction, negative_step, code.load(values + at, lanes)), lanes)
    return code.compiled()
