"""A stack of convolutions with ReLUs as one kernel, and its backward pass as another.

One picture at a time goes through all of the layers, so it stays in the cache. Each convolution is a matrix product
whose left side has a row for each patch, read from where it lies.
"""

from itertools import accumulate
from typing import NamedTuple

from trouper.accel.kernels.activations import activate, deactivate
from trouper.accel.kernels.caching import cached
from trouper.accel.kernels.code import SLACK, Code
from trouper.accel.kernels.compiler import Cpu, Kernel
from trouper.accel.kernels.matrices import Matrix, add_columns, clear, multiply, padded, transpose
from trouper.accel.kernels.values import Value


class Image(NamedTuple):
    """[planes, height, width, inner], in a border of zeros. Its channels are those of each plane in turn."""

    planes: int
    height: int
    width: int
    inner: int
    border: tuple[int, int] = (0, 0)

    @property
    def line(self) -> int:
        return (self.width + 2 * self.border[1]) * self.inner

    @property
    def plane(self) -> int:
        return (self.height + 2 * self.border[0]) * self.line

    @property
    def size(self) -> int:
        return self.planes * self.plane

    def inside(self, start: Value) -> Value:
        return start + (self.border[0] * self.line + self.border[1] * self.inner)

    def pixels(self, start: Value) -> Matrix:
        """Of one plane."""
        return Matrix(self.inside(start), ((self.height, self.line), (self.width, self.inner)))


class Layer(NamedTuple):
    """Its weight is a contiguous [outputs, channels, kernel, kernel]."""

    before: Image
    after: Image  # which has one plane
    kernel: int
    stride: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Of its product: the patches, the numbers in each, and the outputs."""
        before, after = self.before, self.after
        return after.height * after.width, before.planes * before.inner * self.kernel**2, after.inner

    def patches(self, start: Value) -> Matrix:
        before, after, kernel, stride = self
        corners = (after.height, stride * before.line), (after.width, stride * before.inner)
        within = (before.planes, before.plane), (before.inner, 1), (kernel, before.line), (kernel, before.inner)
        return Matrix(start, corners, within)


class Stack(NamedTuple):
    """Pictures are contiguous bytes or float32 with no border, and are divided by the scale."""

    layers: tuple[Layer, ...]
    scale: float
    cpu: Cpu
    holds_bytes: bool = True

    @property
    def kept(self) -> int:
        """How many float32 the backward pass needs of each picture. Add `SLACK` to their total."""
        return _kept_starts(self)[-1]

    @property
    def spare(self) -> int:
        weights = sum(depth * padded(outputs) for _, depth, outputs in (layer.sizes for layer in self.layers))
        return padded(self.layers[0].before.size) + max(weights, 2 * _largest(self)) + SLACK


@cached
def forward(stack: Stack) -> Kernel:
    """Gives kernel(count, keep, pictures, outputs, spare, kept, *parameters).

    Outputs are [count, height, width, channels]. Unless `keep` is 1, `kept` needs room for only one picture.
    """
    code, first = Code(stack.cpu), stack.layers[0].before
    count, keep = code.wholes(2)
    pictures, outputs, spare, kept, *parameters = code.addresses(4 + 2 * len(stack.layers))
    spare, kept, turned = code.aligned(spare), code.aligned(kept), list[Matrix]()
    start = spare + padded(first.size)
    for (_, depth, width), weight in zip((layer.sizes for layer in stack.layers), parameters[::2], strict=True):
        turned.append(Matrix(start, padded(width)))
        transpose(code, Matrix(weight, depth), turned[-1], width, depth)
        start = turned[-1].at(depth)
    for index in code.range(count):
        _read(code, stack, pictures, index, spare)
        images = _images(stack, spare, kept + index * keep * stack.kept, outputs, index)
        for i, layer in enumerate(stack.layers):
            after, start, bias = layer.after, images[i + 1], Matrix(parameters[2 * i + 1], 0)
            if any(after.border):
                clear(code, start, after.size)
            multiply(code, layer.patches(images[i]), turned[i], after.pixels(start), layer.sizes, bias)
            activate(code, "relu", start, start, after.size)
    return code.compiled()


@cached
def backward(stack: Stack) -> Kernel:
    """Gives kernel(count, pictures, outputs, gradient, spare, kept, *weights, *gradients).

    Here each weight is [kernel rows, outputs, kernel columns, channels]. It adds to the parameters' gradients, of
    which a weight's is [channels, kernel, kernel, outputs].
    """
    code, depth = Code(stack.cpu), len(stack.layers)
    (count,), (pictures, outputs, gradient, spare, kept, *rest) = code.wholes(1), code.addresses(5 + 3 * depth)
    spare, kept, weights, into = code.aligned(spare), code.aligned(kept), rest[:depth], rest[depth:]
    below = spare + padded(stack.layers[0].before.size)
    for index in code.range(count):
        _read(code, stack, pictures, index, spare)
        images = _images(stack, spare, kept + index * stack.kept, outputs, index)
        above = gradient + index * stack.layers[-1].after.size
        for i, layer in reversed(list(enumerate(stack.layers))):
            after, (rows, patch, width) = layer.after, layer.sizes
            sums, grad_weight = Matrix(below + _largest(stack), width), Matrix(into[2 * i], width)
            for y in code.range(after.height):
                lines = (after.inside(start) + y * after.line for start in (above, images[i + 1]))
                deactivate(code, "relu", next(lines), next(lines), sums.at(y * after.width), after.width * width)
            multiply(code, layer.patches(images[i]).transposed, sums, grad_weight, (patch, rows, width), grad_weight)
            add_columns(code, sums, into[2 * i + 1], rows, width)
            if i:
                _spread(code, layer, sums, weights[i], above := below)
    return code.compiled()


def _spread(code: Code, layer: Layer, sums: Matrix, weight: Value, out: Value) -> None:
    """The gradient of a layer's image. It takes a stride of each patch at a time, since those don't overlap."""
    before, (rows, _, outputs), line = layer.before, layer.sizes, layer.kernel * layer.before.inner
    clear(code, out, before.size)
    for y in code.range(layer.kernel):
        for at, width in code.pieces(line, layer.stride * before.inner):
            part = layer.patches(out + y * before.line + at)._replace(column_steps=1)
            multiply(code, sums, Matrix(weight, line).moved(y * outputs, at), part, (rows, outputs, width), part)


def _read(code: Code, stack: Stack, pictures: Value, index: Value, out: Value) -> None:
    image = stack.layers[0].before
    length, lines = image.width * image.inner, image.planes * image.height
    rows = Matrix(image.inside(out), ((image.planes, image.plane), (image.height, image.line)))
    if any(image.border):
        clear(code, out, image.size)
    else:
        length, lines = length * lines, 1
    for line in code.range(lines):
        start, first = rows.at(line), (index * lines + line) * length
        for at, count in code.pieces(length):
            if stack.holds_bytes:
                values = code.load_whole(pictures, first + at, count, 8)
            else:
                values = code.load(pictures + (first + at), count)
            code.store(start + at, values * (1 / stack.scale), count)


def _images(stack: Stack, first: Value, kept: Value, outputs: Value, index: Value) -> list[Value]:
    return [first, *(kept + at for at in _kept_starts(stack)[:-1]), outputs + index * stack.layers[-1].after.size]


def _kept_starts(stack: Stack) -> list[int]:
    return list(accumulate((padded(layer.after.size) for layer in stack.layers[:-1]), initial=0))


def _largest(stack: Stack) -> int:
    return padded(max(layer.after.size for layer in stack.layers))
