import torch

from trouper.losses.distributional import project


def test_it_matches_the_papers_equation_7_on_atoms_between_them_and_outside():
    torch.manual_seed(0)
    support, probabilities = torch.linspace(-2, 3, 11), torch.rand(40, 11).softmax(1)
    rewards, discounts = torch.randint(-8, 9, (40, 1)) / 4, torch.tensor([0, 0.5, 0.9, 1]).repeat(10)[:, None]
    values, expected = rewards + discounts * support, torch.zeros(40, 11)
    for n in range(40):
        for i in range(11):
            for j in range(11):
                expected[n, i] += max(0, 1 - abs(values[n, j].clamp(-2, 3) - support[i]) / 0.5) * probabilities[n, j]
    torch.testing.assert_close(project(probabilities, values, -2, 3), expected)
