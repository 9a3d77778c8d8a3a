"""The route under `torch.compile`, which records a registered operator in the graph."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from tvmconv.torch import operators
from tvmconv.torch.runner import Runner
from tvmconv.torch.translate import translate_call


@torch.compiler.assume_constant_result
def _create_job(name: str, *arguments: Any) -> tuple[str, int, int, bool]:
    """Return the job (empty for a fallback), its input and output counts, and whether an output is a workspace."""
    op = translate_call(name, *arguments)
    if isinstance(op, str):
        return "", 0, 0, False
    runner = Runner(op)
    return runner.job, len(op.inputs), len(op.outputs), runner.has_workspace


def _is_static(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(_is_static(element) for element in value)
    if isinstance(value, int | torch.SymInt):
        return has_static_value(value)
    return value is None or isinstance(value, str | torch.dtype)


def _to_constant(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_to_constant(element) for element in value)
    return value.__index__() if isinstance(value, int | torch.SymInt) and not isinstance(value, bool) else value


def trace_call(name: str, tensors: tuple[Any, ...], settings: tuple[Any, ...], batched: bool) -> Any:
    """Return the call's result, or the reason for a fallback. Only the batch size may be symbolic."""
    x = tensors[0]
    # A job has no batch size: its runner selects the kernel when the graph runs.
    metadata: list[Any] = [((1, *x.shape[1:]), x.stride(), x.dtype)]
    metadata += [None if t is None else (tuple(t.shape), t.stride(), t.dtype) for t in tensors[1:]]
    arguments = tuple(metadata), settings, batched, x.requires_grad and torch.is_grad_enabled()
    if torch.compiler.is_exporting() or x.numel() == 0 or not _is_static(arguments):
        return "under torch.export, or an empty or symbolic shape"
    job, input_count, output_count, has_workspace = _create_job(name, *_to_constant(arguments))
    if not job:
        return "there is no kernel for the arguments"
    operator = torch.ops.tvmconv.run if output_count == 1 else torch.ops.tvmconv.pool_with_winners
    return operators.finish_result(operator(job, *tensors[:input_count]), tensors[input_count:], has_workspace)
