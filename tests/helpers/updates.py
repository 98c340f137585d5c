"""One off-policy update on a made-up minibatch, for comparing with a loss that is written out."""

import torch
from rig import Rig, replay_job, toy

from trouper import Transitions
from trouper.networks import Inputs

N = 12
BOX, MASKED = toy("Strict", actions="uneven"), toy("Strict", mask="info")


def plain(network, x, member=None):
    for depth, layer in enumerate(getattr(network, "body", None) or network.policy):
        weight, bias = (p if member is None else p[member] for p in (layer.weight, layer.bias))
        x = (x.relu() if depth else x) @ weight.T + bias
    return x


def setting(name, env, **keys):
    """An algorithm whose targets differ from its networks, a batch, and a function that makes a numbered update."""
    rig = Rig(replay_job(name, env, algorithm={"lr": 0.02, "max_grad_norm": None, **keys}))
    rig.learn(), rig.learn()
    torch.manual_seed(0)
    masks = torch.rand(2, N, 3) < 0.5
    masks[:, :, 1] = True
    mask, next_mask, actions = (None, None, torch.rand(N, 2)) if env is BOX else (*masks, masks[0].int().argmax(1))
    inputs, next_inputs = (Inputs({"flat": torch.randn(N, 1)}, own) for own in (mask, next_mask))
    discounts = torch.tensor([0, 0.9, 0.81]).repeat(N // 3)
    batch = Transitions(
        inputs, actions, torch.randn(N), discounts, next_inputs, torch.rand(N), range(N), N, {"obs": inputs.flat}
    )

    def update(number):
        context, _ = rig.learner._context, torch.manual_seed(1)
        with context.active():
            context.updates = number
            return rig.learner.algorithm.update(batch)

    return rig.learner.algorithm, batch, update


def noises():
    """What an update draws."""
    torch.manual_seed(1)
    return torch.randn(N, 2), torch.randn(N, 2)


def assert_gradients(optimizer, loss, parameters):
    expected = torch.autograd.grad(loss, list(parameters), materialize_grads=True)
    torch.testing.assert_close(optimizer._gradient_views, list(expected), atol=1e-4, rtol=1e-3)
