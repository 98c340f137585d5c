"""Recorded operations and their gradients, against the same ones as torch runs them."""

import pytest
import torch
from torch.nn import functional

from trouper import compiled
from trouper.accel import lowering

# Each takes two tensors [rows, 3, 5]. The kernels must cover all of these, forwards and backwards.
BY_KERNELS = {
    "arithmetic": lambda a, b: (a + b) * (1 - b) / (2 + a * a) - torch.add(a, b, alpha=3) - torch.sub(b, a, alpha=0.5),
    "functions": lambda a, b: a.exp() + (b.abs() + 0.1).log() + a.tanh() * b.sigmoid() + (a * a + 1).sqrt(),
    "rectifiers": lambda a, b: a.relu() + functional.softplus(30 * b) - b.square(),
    "limits": lambda a, b: (
        torch.minimum(a, b) * a.maximum(-b) + a.clamp(-0.5, 0.7) + b.clamp(min=0) + a.clamp(b - 1, b + 1)
    ),
    "flags": lambda a, b: torch.where((a > b) & ~(a <= 0) | (a == b), a, 2 * b).masked_fill(b >= 1, 3) * (a != b),
    "broadcasts": lambda a, b: a[0] * b + a[:, :1] * b[:, :, 2:3] + a[1, 1, 1],
    "transposes": lambda a, b: a.transpose(0, 2).contiguous() * b.transpose(0, 2) + a.permute(2, 1, 0),
    "sums": lambda a, b: (
        a.sum(0) * b.mean((0, 1)) + a.sum() * b.mean(2, keepdim=True).sum(0) + a[:, 0, 0].dot(b[:, 1, 1])
    ),
    "softmaxes": lambda a, b: (9 * a).log_softmax(2) * b.softmax(0) + a.softmax(1),
    "joins": lambda a, b: torch.cat([a, b[:, 1:]], 1) + torch.stack([a[:, 0], b[:, 2], a[:, 1], b[:, 0], b[:, 1]], 1),
    "extremes": lambda a, b: a.amin(0) + b.amax((0, 2))[:, None] + (a > 0).sum(0),
    "picks": lambda a, b: (
        a[:, 0].gather(1, b[:, 1].argmax(1, keepdim=True)) + b[:, 2].t().gather(0, a[:, :, 1].argmax(-1)[None]).t()
    ),
    "long dot product": lambda a, b: torch.cat([a.flatten()] * 16).dot(torch.cat([b.flatten()] * 16))[None] / 16,
    "writes in place": lambda a, b: (a + 1).mul_(b).add_(torch.tensor(2.0).add_(1)).clamp_(max=4),
}
# These are replayed partly by torch, between kernels.
BY_TORCH = {
    "extremes with indices": lambda a, b: a.max(0).values,
    "products": lambda a, b: functional.linear(a[:, 0], b[0], b[1, :, 0]) @ a[0] + (a @ b.mT).sum(),
    "indices": lambda a, b: a.gather(2, b.argmax(2, keepdim=True)) + b[torch.tensor([1, 0])].cumsum(0).sum(),
    "one-hot codes": lambda a, b: a * functional.one_hot(b.argmax(2), num_classes=5),
    "other dtypes": lambda a, b: (a.double() * b).float() + (a > 0).sum() + (a.long() == b.long()),
    "many axes": lambda a, b: (a[:, :, None, :, None] * b[:, None, :, None, :]).pow(3),
    "random": lambda a, b: functional.dropout(a, 0.5) + torch.randn_like(b) * b,
    "nothing": lambda a, b: torch.cat([a[:0], b]) + a[:0].sum(),
}


def with_gradients(function):
    def run(a, b):
        leaves = [own.detach().requires_grad_() for own in (a, b)]
        outputs = function(*leaves)
        return outputs, *torch.autograd.grad((outputs * outputs.detach().tanh()).sum(), leaves, materialize_grads=True)

    return run


@pytest.mark.parametrize("name", BY_KERNELS | BY_TORCH)
def test_a_replay_gives_torchs_results_and_gradients(name, cpu, monkeypatch, caplog):
    left, by_torch = [], lowering._by_torch
    monkeypatch.setattr("trouper.accel.loops.this_cpu", lambda: cpu)
    monkeypatch.setattr(lowering, "_by_torch", lambda *given: left.append(given[1]) or by_torch(*given))
    eager = with_gradients((BY_KERNELS | BY_TORCH)[name])
    replayed = compiled(eager)
    for seed, rows in enumerate((2, 2, 37, 37)):
        torch.manual_seed(seed)
        a, b = torch.randn(2, rows, 3, 5)
        b[0, 0] = a[0, 0]  # ties
        results = []
        for function in (replayed, eager):
            torch.manual_seed(seed)
            results.append(function(a, b))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert (bool(left), caplog.text) == (name in BY_TORCH and name != "nothing", "")


def test_infinities_and_nans_come_through_as_in_torch():
    def function(a, b):
        pairs = a.maximum(b), a.minimum(b), a / b, a < b, a >= b, a != b, a.where(b > 0, b), a.clamp(-1, 1)
        return (
            *pairs,
            a.log(),
            a.exp(),
            a.tanh(),
            a.sigmoid(),
            a.relu(),
            a.sqrt(),
            (a / 4).floor(),
            functional.softplus(a),
            a.amin(0),
            b.amax(1),
            a[:, :9].argmax(1),
            (a * b).argmax(1),
            b[:, :3].argmax(1),
        )

    values = torch.tensor([-torch.inf, -1e30, -3, -1e-40, 0, 1e-40, 2, 1e30, torch.inf, torch.nan]).repeat(2)
    a, b = torch.meshgrid(values, values, indexing="xy")
    torch.testing.assert_close(compiled(function)(a, b), function(a, b), equal_nan=True)


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_bounds_is_an_error_as_in_torch(index):
    function, x = compiled(lambda x, indices: x.gather(1, indices)), torch.arange(6.0).view(2, 3)
    for _ in range(2):
        assert function(x, torch.tensor([[2], [0]])).tolist() == [[2], [3]]
        with pytest.raises(RuntimeError, match="out of bounds for size 3"):
            function(x, torch.tensor([[index], [0]]))
