"""Exporting a saved policy to ONNX."""

import io
import logging
import os
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from trouper.actions import Ranges, parts
from trouper.api.policy import Policy, load_policy
from trouper.arrays import Array, Tree
from trouper.errors import JobError, RunError
from trouper.extras import import_extra
from trouper.machine import torch_defaults
from trouper.networks.acting import ActingPolicy
from trouper.networks.deployed import MEMORY, Deployed
from trouper.networks.model_config import ModelConfig
from trouper.networks.policies import acting_policy
from trouper.spaces import Spaces
from trouper.storage.checkpoints import SavedPolicy
from trouper.storage.files import replacing
from trouper.training.saved_runs import RunLike

OPSET, _OLDEST_OPSET = 18, 11
_TOLERANCE = 1e-4  # of an action's range, on inputs that can be far from any that the policy has seen
_CHECKED_BATCHES = (1, 200)
_MOST_TIES = 1  # Two options can be within rounding of each other.


def export(
    policy: Policy | RunLike, file: str | os.PathLike[str], *, opset: int = OPSET, trust_code: bool = False
) -> list[str]:
    """Writes a policy, or a run's final one, as an ONNX graph. Gives a line for each of its inputs and outputs.

    The file appears only once onnxruntime agrees with the policy.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    _, runtime = (import_extra(name, "onnx", "exporting") for name in ("onnxscript", "onnxruntime"))
    if not (isinstance(opset, int) and _OLDEST_OPSET <= opset <= _newest_opset()):
        raise JobError(f"the opset must be from {_OLDEST_OPSET} to {_newest_opset()}, not {opset!r}")
    given = policy if isinstance(policy, Policy) else load_policy(policy, trust_code=trust_code)
    with torch_defaults():
        return _export(given.saved, given.model_config, Path(file), opset, runtime)


def _newest_opset() -> int:
    import onnx

    return int(onnx.defs.onnx_opset_version())


def _export(saved: SavedPolicy, model_config: ModelConfig, file: Path, opset: int, runtime: ModuleType) -> list[str]:
    policy, deployed = acting_policy(model_config, saved.weights), Deployed(model_config, saved.weights)
    if len(set(deployed.output_names)) < len(deployed.output_names):
        raise JobError("two keys of the action read the same when joined by dots, so they can't name two outputs")
    arrays, generator = saved.weights.unpack(), np.random.default_rng(0)

    def sample(count: int) -> Tree:
        memory = generator.uniform(-1, 1, policy.blank_memory(count).shape).astype(np.float32)
        return _plausible(saved.spaces, arrays, count, generator) | {MEMORY: memory}

    with replacing(file, "--onnx") as draft:
        content = _trace(deployed, sample(3), opset)
        try:
            session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise RunError(f"onnxruntime can't run this policy's graph, so nothing was written: {error}") from None
        for inputs in map(sample, _CHECKED_BATCHES):
            found = session.run(None, {end.name: inputs[end.name] for end in session.get_inputs()})
            _compare(policy, saved.spaces, inputs, dict(zip(deployed.output_names, found, strict=True)))
        draft.write_bytes(content)
    sides = (("input", session.get_inputs()), ("output", session.get_outputs()))
    return [f"{side} {end.name}: {end.type} {end.shape}" for side, ends in sides for end in ends]


def _trace(deployed: Deployed, example: Tree, opset: int) -> bytes:
    import onnx

    values = [torch.tensor(example[name]) for name in deployed.input_names]
    names: dict[str, Any] = {"input_names": deployed.input_names, "output_names": deployed.output_names}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        # onnxscript 0.6 prints how many rewrite rules it has applied.
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            if opset >= OPSET:
                batch = torch.export.Dim("batch")
                shapes = ([{0: batch} for _ in values],)
                program: Any = torch.onnx.export(
                    deployed, (values,), **names, dynamic_shapes=shapes, opset_version=opset, dynamo=True, verbose=False
                )
                graph = program.model_proto
            else:  # Only torch's older exporter writes these, and ONNX can convert few graphs down to them.
                file: Any = io.BytesIO()
                axes = {name: {0: "batch"} for name in (*deployed.input_names, *deployed.output_names)}
                torch.onnx.export(
                    deployed, (values,), file, **names, dynamic_axes=axes, opset_version=opset, dynamo=False
                )
                graph = onnx.load_from_string(file.getvalue())
    except (RuntimeError, torch.onnx.OnnxExporterError) as error:
        raise JobError(
            f"this policy's network can't be expressed in ONNX's opset {opset}: {error.__cause__ or error!s:.1500}"
        ) from None
    if (written := next(own.version for own in graph.opset_import if not own.domain)) != opset:
        raise JobError(f"this policy's graph can't be converted to opset {opset}; choose {written}")
    for node in graph.graph.node:
        for field in ("metadata_props", "doc_string"):  # tracebacks, with this machine's paths
            node.ClearField(field)
    return bytes(graph.SerializeToString())


def _plausible(spaces: Spaces, arrays: Tree, count: int, generator: np.random.Generator) -> Tree:
    """Random observations, around those that the normalisers have seen."""
    observations, indices = {}, {leaf.name: i for i, leaf in enumerate(spaces.inputs)}
    for leaf in spaces.leaves:
        uniform: Array = generator.random((count * leaf.size // leaf.row.size, leaf.row.size))
        values: Array
        moments = f"observation_moments.{indices.get(leaf.name)}"
        if leaf.kind == "category":
            values = np.floor(uniform * leaf.sizes) + leaf.starts
        elif leaf.kind == "real" or f"{moments}.mean" in arrays:
            deviation = np.sqrt(arrays.get(f"{moments}.variance", 1.0))
            values = arrays.get(f"{moments}.mean", 0.0) + (4 * uniform - 2) * deviation
            limits = np.finfo(leaf.dtype) if leaf.numpy_dtype.kind == "f" else np.iinfo(leaf.dtype)
            values = values.clip(float(limits.min), float(limits.max))
        else:
            values = uniform * leaf.scale if leaf.kind == "pixels" else uniform < 0.7
        if leaf.entities:
            values = values * (generator.random((len(values), 1)) < 0.7)  # The other rows are padding.
        observations[leaf.name] = values.astype(leaf.dtype).reshape(count, *leaf.shape)
    return observations


def _compare(policy: ActingPolicy, spaces: Spaces, inputs: Tree, found: Tree) -> None:
    scores, memory = policy.step(inputs, inputs[MEMORY])
    actions = policy.head().best(scores).reshape(len(scores), -1)
    expected: list[tuple[Array, Array | float]] = []
    for part in parts(spaces.action):
        reach = part.action.mapping[1].reshape(part.action.shape) if isinstance(part.action, Ranges) else 0.0
        expected.append((part.action.to_env(actions[:, part.columns]), reach))
    for (name, values), (wanted, reach) in zip(found.items(), [*expected, (memory, 1.0)], strict=False):
        exact = wanted.dtype.kind != "f"
        scale = reach if exact else np.maximum(reach, np.abs(wanted))
        precision = _TOLERANCE if exact else max(_TOLERANCE, 2 * float(np.finfo(wanted.dtype).eps))
        if (values.shape, values.dtype) == (wanted.shape, wanted.dtype):
            close = np.abs(values.astype(float) - wanted) <= precision * scale + exact * (np.asarray(reach) > 0)
            if np.count_nonzero(~close.reshape(len(close), -1).all(1)) <= _MOST_TIES * (exact and len(close) > 1):
                continue
        raise RunError(
            f"the graph's {name} differs from the policy's, so nothing was written. If a network is your own, it "
            "must not branch on its inputs' values or their number"
        )
