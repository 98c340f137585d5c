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
    first_beta, second_beta = code.constant(1) - first_rate, code.constant(1) - second_rate
    scale, lanes = code.constant(1) / divisor, code.lanes

    def keep(moments: Value, new: Value) -> None:
        code.store(moments, code.absolute(new).if_below(NEGLIGIBLE_MOMENT, 0, new), lanes)

    for at in code.range(skip.any_nonzero().if_equal(0, size, 0), lanes):
        gradient = code.load(gradients + at, lanes) * scale
        code.store(gradients + at, gradient, lanes)
        first = code.multiply_add(code.load(firsts + at, lanes), first_beta, gradient * first_rate)
        second = code.multiply_add(code.load(seconds + at, lanes), second_beta, gradient * gradient * second_rate)
        keep(firsts + at, first)
        keep(seconds + at, second)
        direction = first / code.multiply_add(code.square_root(second), correction, epsilon)
        code.store(values + at, code.multiply_add(direction, negative_step, code.load(values + at, lanes)), lanes)
    return code.compiled()
