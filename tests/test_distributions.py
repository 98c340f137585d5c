import pytest
import torch
from torch import distributions as reference

from trouper.actions import option_table
from trouper.distributions import Categorical, Gaussian, Mixed, SquashedGaussian, TorchDistribution


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_same(ours, theirs, actions):
    """Each is a pair of distributions."""
    found = ours[0].log_prob(actions), ours[0].entropy(), ours[0].kl(ours[1]), ours[0].mode()
    expected = theirs[0].log_prob(actions), theirs[0].entropy(), reference.kl_divergence(*theirs), theirs[0].mode
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


def test_a_masked_categorical_is_the_categorical_of_its_legal_actions():
    logits, mask = torch.randn(2, 9, 4) * 5, torch.tensor([True, True, True, False]).expand(9, 4)
    theirs = [reference.Categorical(logits=own[:, :3]) for own in logits]
    assert_same([Categorical(own, mask) for own in logits], theirs, torch.randint(3, (9,)))
    drawn = Categorical(torch.tensor([1.0, 2, 5, 9]).log().expand(20_000, 4), mask[0]).sample()
    assert (drawn.bincount() / 20_000).tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)


def test_one_legal_action_has_log_probability_and_entropy_zero():
    logits = torch.tensor([[3.0, -4.0, 1.0]], requires_grad=True)
    policy = Categorical(logits, torch.tensor([[False, True, False]]))
    log_prob, entropy = policy.log_prob(torch.tensor([1])), policy.entropy()
    (log_prob + entropy).backward()
    assert (log_prob.item(), entropy.item()) == (0, 0)
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("shape", [(3,), (9, 3)])
def test_the_gaussian_and_a_wrapped_normal_match_torch(shape):
    pairs = [(torch.randn(9, 3), 0.3 * torch.randn(shape)) for _ in range(2)]
    normals = [reference.Normal(mean, log_std.exp()) for mean, log_std in pairs]
    theirs = [reference.Independent(normal, 1) for normal in normals]
    for ours in ([Gaussian(*pair) for pair in pairs], list(map(TorchDistribution, normals))):
        assert_same(ours, theirs, torch.randn(9, 3))
        actions, log_probs = ours[0].rsample()
        torch.testing.assert_close(log_probs, theirs[0].log_prob(actions))


def test_mixed_actions_are_independent_categoricals_and_a_gaussian():
    outputs, log_std, mask = torch.randn(9, 7), torch.randn(2), torch.tensor([True] * 4 + [False]).expand(9, 5)
    policy = Mixed(outputs[:, :5], mask, torch.tensor(option_table([2, 3])), Gaussian(outputs[:, 5:], log_std))
    actions = policy.sample()
    first, second = reference.Categorical(logits=outputs[:, :2]), reference.Categorical(logits=outputs[:, 2:4])
    rest = reference.Normal(outputs[:, 5:], log_std.exp())
    log_probs = first.log_prob(actions[:, 0]) + second.log_prob(actions[:, 1]) + rest.log_prob(actions[:, 2:]).sum(1)
    expected = log_probs, first.entropy() + second.entropy() + rest.entropy().sum(1)
    torch.testing.assert_close((policy.log_prob(actions), policy.entropy()), expected)


def test_the_squashed_gaussian_matches_torch_and_keeps_its_density_and_gradients_where_tanh_is_one():
    mean, log_std = 0.5 * torch.randn(2, 9, 3)
    actions, log_probs = (policy := SquashedGaussian(mean, log_std - 1)).rsample()
    theirs = reference.TransformedDistribution(reference.Normal(mean, (log_std - 1).exp()), reference.TanhTransform())
    torch.testing.assert_close(
        [log_probs, policy.log_prob(actions)], [theirs.log_prob(actions).sum(1)] * 2, atol=1e-4, rtol=0
    )

    outputs = torch.tensor([[10.0, 0.0], [-10.0, 0.0], [300.0, 50.0]], requires_grad=True)
    actions, log_probs = SquashedGaussian(*outputs.chunk(2, 1)).rsample(torch.zeros(3, 1))
    assert log_probs[:2].tolist() == pytest.approx([17.695, 17.695], abs=1e-3)
    assert actions[:, 0].tolist() == [1, -1, 1]
    assert torch.autograd.grad(actions.sum() + log_probs.sum(), outputs)[0].tolist() == [[2, -1], [-2, -1], [2, 0]]


def test_the_mode_of_a_transformed_distribution_is_its_bases_transformed():
    means = torch.randn(3, 2)
    squashed = reference.TransformedDistribution(reference.Normal(means, 1), reference.TanhTransform())
    assert torch.equal(TorchDistribution(squashed).mode(), means.tanh())
