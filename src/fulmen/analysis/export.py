"""Exporting a deterministic policy, with its normalisation and action scaling, as an ONNX file."""

import logging
import os
import warnings
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from fulmen.errors import FulmenError, import_extra
from fulmen.nn.policy import Policy
from fulmen.runtime.files import open_atomic
from fulmen.runtime.outputs import explain_write_errors
from fulmen.spaces import MASK, LeafSpec

_TOLERANCE = 1e-5
_FINITE_ROW_COUNT = 31


def get_invalid_action(part: LeafSpec) -> tuple[float, np.dtype]:
    """Return the value that fills an action output when there is no valid action, and the output's dtype.

    That is NaN for floats. For integers it lies just below the space, or else just above; if the dtype holds neither,
    the output is int64.
    """
    dtype = part.dtype if part.is_box else np.dtype(np.int64)
    if dtype.kind == "f":
        return np.nan, dtype
    below, above = int(part.low.min()) - 1, int(part.high.max()) + 1
    for value in (below, above) if dtype.kind != "b" else ():
        if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            return value, dtype
    return max(below, np.iinfo(np.int64).min), np.dtype(np.int64)  # the decoder stays within 2**53


class _ExportedPolicy(nn.Module):
    """A policy with one input per part that its actor reads and one output per action part, each followed by the state.

    Where `Policy.act` raises on a value that is not finite, a graph cannot, so it marks that row's outputs.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, spaces = policy, policy.actor_spaces
        self.input_names = [
            MASK if spaces.masks and part.name == MASK else _format_tensor_name("obs", part)
            for part in spaces.stored_parts
        ]
        self.output_names = [_format_tensor_name("action", part) for part in spaces.action_parts]
        self.fill_values = [get_invalid_action(part) for part in spaces.action_parts]
        if policy.state_size:
            self.fill_values.append((np.nan, np.dtype(np.float32)))
            self.input_names.append("state")
            self.output_names.append("next_state")

    @override
    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        policy = self.policy
        obs = {part.name: tensor for part, tensor in zip(policy.actor_spaces.stored_parts, tensors, strict=False)}
        raw_action, actions, state = policy(obs, tensors[-1] if policy.state_size else torch.zeros(0), True)
        outputs = [actions[part.name] for part in policy.spaces.action_parts]
        if policy.state_size:
            outputs.append(state)
        is_valid = _find_finite_rows([raw_action, *tensors])
        return tuple(
            _fill_invalid_rows(output, is_valid, *fill_value)
            for output, fill_value in zip(outputs, self.fill_values, strict=True)
        )


def _find_finite_rows(tensors: list[Tensor]) -> Tensor:
    columns = [tensor.unsqueeze(-1).flatten(1) for tensor in tensors if tensor.is_floating_point()]
    widened_columns = [column.float() if column.dtype == torch.float16 else column for column in columns]
    return torch.cat([column.isfinite() for column in widened_columns], dim=1).all(1)


def _fill_invalid_rows(output: Tensor, is_valid: Tensor, value: float, dtype: np.dtype) -> Tensor:
    # onnxruntime has no `Where` kernel for some of the narrow types.
    widened_output = output.to(torch.promote_types(output.dtype, torch.float32 if dtype.kind == "f" else torch.int64))
    filled = torch.where(
        is_valid.reshape(-1, *[1] * (output.ndim - 1)), widened_output, widened_output.new_full((), value)
    )
    return filled.to(getattr(torch, dtype.name))


def _format_tensor_name(root: str, part: LeafSpec) -> str:
    return f"{root}.{part.name}" if part.path else root


def export_onnx(policy: Policy, path: Path) -> Any:
    """Write `path` only if onnxruntime reproduces the policy's outputs from it, and return that `InferenceSession`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import
    onnxruntime = import_extra("onnxruntime", extra="export")
    import_extra("onnxscript", extra="export")
    module, rng = _ExportedPolicy(policy).eval(), np.random.default_rng(0)
    example = tuple(map(torch.from_numpy, _sample_inputs(policy, 3, rng)))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            dynamic_shapes = (tuple({0: "batch"} for _ in example),)
            program = torch.onnx.export(
                module,
                example,
                dynamic_shapes=dynamic_shapes,
                verbose=False,
                input_names=module.input_names,
                output_names=module.output_names,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FulmenError(f"This policy cannot be exported: {error.__cause__ or error}") from None
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    contents = model.SerializeToString()

    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    _verify_session(session, module, rng)
    with explain_write_errors(path), open_atomic(path) as file:
        file.write(contents)
    return session


def _verify_session(session: Any, module: _ExportedPolicy, rng: np.random.Generator) -> None:
    """Compare the outputs for three batch sizes. The largest batch ends with a row of infinities and a row of NaNs."""
    for batch_size in (1, 2, _FINITE_ROW_COUNT + 2):
        inputs = _sample_inputs(module.policy, batch_size, rng)
        for array in inputs:
            if array.dtype.kind == "f" and batch_size > _FINITE_ROW_COUNT:
                array[-2], array[-1] = np.inf, np.nan
        actual_outputs = session.run(None, dict(zip(module.input_names, inputs, strict=True)))
        expected_outputs = module(*map(torch.from_numpy, inputs))
        for name, actual, tensor in zip(module.output_names, actual_outputs, expected_outputs, strict=True):
            expected = tensor.numpy().astype(float)
            tolerance = _TOLERANCE * np.nanmax(np.abs(expected[:_FINITE_ROW_COUNT]), initial=1)
            is_equal = actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance, equal_nan=True)
            if not is_equal:
                raise FulmenError(f"In onnxruntime, {name} differs from the policy's. Nothing was written.")


def _sample_inputs(policy: Policy, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return random inputs, distributed as the normaliser's statistics say or else uniformly within their bounds."""
    spaces, normalizer = policy.actor_spaces, policy.normalizer
    standardizers: dict[str, Any] = dict(zip(normalizer.names, normalizer.parts, strict=True)) if normalizer else {}
    inputs = []
    for part in spaces.stored_parts:
        if spaces.masks and part.name == MASK:
            masks = rng.random((batch_size, part.size)) < 0.5
            values = np.stack([spaces.masks.read_mask(mask, final=True) for mask in masks])
        elif part.name in standardizers:
            shift, scale = standardizers[part.name].shift.numpy(), standardizers[part.name].scale.numpy()
            values = shift + rng.normal(size=(batch_size, *part.shape)) / np.where(scale, scale, 1)
        else:
            low, high = np.where(part.is_bounded, part.low, -1.0), np.where(part.is_bounded, part.high, 1.0)
            values = rng.uniform(low, high, (batch_size, part.size)).reshape(batch_size, *part.shape)
        if part.dtype.kind != "f":
            values = np.round(values.astype(np.float64))
        inputs.append(values.astype(part.dtype))
    if policy.state_size:
        inputs.append(rng.uniform(-1, 1, (batch_size, policy.state_size)).astype(np.float32))
    return inputs
