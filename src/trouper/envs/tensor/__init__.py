"""Batched envs that take and give torch tensors. docs/tensor-envs.md states their protocol."""
