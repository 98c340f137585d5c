"""Noisy layers (Fortunato et al., 2018, arXiv:1706.10295), with factorised noise, on NumPy's arrays or on tensors."""

from itertools import count, takewhile
from typing import Any

import numpy as np

from trouper.arrays import Tree

FIRST_DEVIATION = 0.5  # of each weight, times the square root of its layer's inputs


def noisy_layer(weight: Any, bias: Any, weight_deviation: Any, bias_deviation: Any, normals: Any) -> list[Any]:
    """Gives a layer's weight and bias with noise, from a standard normal number for each of its outputs and inputs."""
    noise = normals / (abs(normals) + 1e-12) ** 0.5  # the square root, with the sign kept
    outputs, inputs = noise[: len(bias)], noise[len(bias) :]
    return [weight + weight_deviation * (outputs[:, None] * inputs), bias + bias_deviation * outputs]


def noisy_arrays(arrays: Tree, generator: np.random.Generator) -> Tree:
    """Draws the policy's layers from a model's arrays."""
    drawn: Tree = {}
    for layer in takewhile(lambda layer: f"policy.{layer}.bias" in arrays, count()):
        names = f"policy.{layer}.weight", f"policy.{layer}.bias"
        deviations = arrays[f"weight_deviations.{2 * layer}"], arrays[f"weight_deviations.{2 * layer + 1}"]
        normals = generator.standard_normal(sum(deviations[0].shape), np.float32)
        drawn |= zip(names, noisy_layer(arrays[names[0]], arrays[names[1]], *deviations, normals), strict=True)
    return drawn
