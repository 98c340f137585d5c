"""The Transformer core, the encoder for entities, and the spatial softmax."""

import numpy as np
import pytest
import torch
from entity_envs import Largest
from rig import small_job, toy, train

import trouper
from trouper.networks import Transformer
from trouper.networks.convolutions import spatial_softmax


def test_a_transformer_is_attention_over_its_context_whether_it_steps_or_unrolls():
    torch.manual_seed(0)
    core, x = Transformer(3, 8, context=4, layers=2, heads=2), torch.randn(11, 2, 3)
    torch.nn.init.normal_(core.distance_biases, std=0.1)
    hidden = core.embedding(x)
    for block, biases in zip(core.blocks, 16 * core.distance_biases, strict=True):
        rows = []
        for t in range(len(x)):
            seen = block.norm(hidden[max(0, t - 4) : t + 1]).flip(0)  # by distance
            query, (keys, values) = block.query(seen[0]), block.key_and_value(seen).chunk(2, 2)
            heads = []
            for head, part in enumerate((slice(4), slice(4, 8))):
                logits = (query[:, part] * keys[..., part]).sum(2) / 2 + biases[head, : len(seen), None]
                heads.append((logits.softmax(0)[..., None] * values[..., part]).sum(0))
            row = hidden[t] + block.output(torch.cat(heads, 1))
            rows.append(row + block.mlp(row))
        hidden = torch.stack(rows)
    expected, state = core.norm(hidden), torch.zeros(2, core.width)
    for t, row in enumerate(x):
        torch.testing.assert_close(core.unroll(x[t:], state), expected[t:])
        features, state = core.step(row, state)
        torch.testing.assert_close(features, torch.cat([row, expected[t]], 1))


def entities(form, **keys):
    return toy("Largest", module="entity_envs", form=form) | keys


@pytest.mark.parametrize(
    ("form", "env", "network"),
    [
        ("tuple", entities("tuple", max_entities=6), {}),
        ("stacked", entities("stacked", max_entities=4, factory="entity_envs:vector", batched=True), {}),
        ("padded", entities("padded"), {"encoder": "attention"}),
    ],
)
def test_entities_are_learned_from_in_any_order_and_padding_leaves_the_normaliser_alone(form, env, network):
    train(small_job(env, envs=8, length=16, steps=4000, network=network, algorithm={"lr": 2e-3, "minibatches": 2}))
    assert trouper.evaluate("run", episodes=100).mean_return > 0.85
    policy, single = trouper.load_policy("run"), Largest(form)
    means = [own for name, own in policy.saved.weights.unpack().items() if name.endswith(".mean")]
    assert max(map(np.max, means)) == pytest.approx(101, abs=0.1)
    observations = [single.reset(seed=seed)[0] for seed in range(8)]
    assert policy.act_batch(observations).tolist() == [policy.act(own) for own in observations]
    for own in observations if form != "stacked" else ():
        np.testing.assert_allclose(policy.probabilities(own[::-1]), policy.probabilities(own), atol=1e-5)
    if form == "tuple":
        assert policy.probabilities(()).sum() == pytest.approx(1)
        with pytest.raises(ValueError, match=r"7 entities, and env\.max_entities is 6"):
            policy.act(observations[0][:1] * 7)
        with pytest.raises(ValueError, match=r"Sequence.*kind.*outside its space"):
            policy.act([{"kind": 9, "size": [101]}])


@pytest.mark.parametrize("size", [(5, 9), (61, 84)])
def test_a_spatial_softmax_gives_where_each_channel_peaks(size):
    layers, width = spatial_softmax(3, *size)
    assert layers(torch.rand(2, 3, *size)).shape == (2, width)
    maps = torch.zeros_like(layers[:-1](torch.rand(1, 3, *size)))
    maps[0, 1, 0, -1] = maps[0, 2, -1, -1] = maps[0, 2, -1, 0] = 20
    torch.testing.assert_close(layers[-1](maps)[0, :6], torch.tensor([0.0, 0, -1, 1, 1, 0]))
