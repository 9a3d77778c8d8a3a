"""Runs one workload's kernel on tensors, without copies where their memory format allows."""

import ctypes
import json
import math
import mmap
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import torch
import tvm_ffi
from torch import Tensor

from tvmconv.calling import calls
from tvmconv.compiler import kernel
from tvmconv.workloads import Conv2d, MaxPool2dSelection, Operand, Workload, derivatives, from_description, get_forward
from tvmconv.workloads.base import InputCheck

CPU = torch.device("cpu")

# malloc maps every block of this size anew, and the page faults of its small pages take longer than the kernel.
HUGE_PAGE_THRESHOLD_BYTES = 32 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

# Shared with the NumPy functions. It is bounded, and cleared when the tuning records change.
runner_cache: dict[Hashable, Any] = kernel.resolved_calls


def get_gradient_rules(op: Workload) -> tuple[derivatives.Rule | None, ...]:
    """Return the cotangent rule of each input of `op` except a bias."""
    return derivatives.get_cotangent_rules(replace(op, bias=False) if isinstance(op, Conv2d) else op)


class OperandLayout:
    """The layout of one operand's tensor: PyTorch's axis order, with the kernel's order in memory."""

    def __init__(self, operand: Operand, forward: Any) -> None:
        self.name, self.batched = operand.name, operand.batched
        self.dtype: torch.dtype = getattr(torch, operand.dtype)
        axes, self.memory_format = tuple(range(len(operand.shape))), torch.contiguous_format
        if len(operand.shape) == 4 and (forward.layout if self.batched else forward.filter_layout) in ("NHWC", "OHWI"):
            axes, self.memory_format = (0, 3, 1, 2), torch.channels_last
        self.needs_view = self.memory_format is torch.channels_last or self.dtype is torch.bfloat16
        self.shape = tuple(operand.shape[axis] for axis in axes)
        self.strides = tuple(math.prod(operand.shape[axis + 1 :]) for axis in axes)

    def get_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, *self.shape[1:]) if self.batched else self.shape

    def allocate(self, batch: int) -> Tensor:
        shape = self.shape if batch == self.shape[0] else self.get_shape(batch)
        return torch.empty_strided(shape, self.strides, dtype=self.dtype, device=CPU)

    def prepare_input(self, tensor: Tensor) -> Tensor:
        """Return `tensor` as a kernel argument, copied if its memory does not hold its values in the kernel's order."""
        if tensor.is_neg():
            tensor = tensor.resolve_neg()
        if self.memory_format is torch.channels_last:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        else:
            tensor = tensor.contiguous()
        return self.create_view(tensor) if self.needs_view else tensor

    def create_view(self, tensor: Tensor) -> Tensor:
        """Return the kernel's view of a tensor that has this layout."""
        if self.memory_format is torch.channels_last:
            tensor = tensor.permute(0, 2, 3, 1)
        return tensor.view(torch.uint16) if self.dtype is torch.bfloat16 else tensor


class GradientRule(NamedTuple):
    """A `derivatives.Rule` with a runner for its workload."""

    runner: Runner
    sources: tuple[int, ...]


class Runner:
    """Runs `op` at any batch size, with the config that the tuning records give for that batch size."""

    def __init__(self, op: Workload) -> None:
        self.op = op
        forward = get_forward(op)
        self.inputs = [OperandLayout(operand, forward) for operand in op.inputs]
        self.outputs = [OperandLayout(operand, forward) for operand in op.outputs]
        self.has_workspace = self.outputs[-1].name == "workspace"
        self._functions_by_batch: dict[Hashable, tvm_ffi.Function] = {}

    @classmethod
    def from_job(cls, job: str) -> Self:
        runner = runner_cache.get(job)
        if runner is None:
            task, keywords = json.loads(job)
            if task == "max_pool2d_selection":
                runner = cls(MaxPool2dSelection(from_description("max_pool2d", keywords)))
            else:
                runner = cls(from_description(task, keywords))
            calls.store_call(runner_cache, job, runner)  # type: ignore[arg-type]
        return runner

    @cached_property
    def job(self) -> str:
        """The workload as JSON, which a registered operator can take as an argument."""
        return json.dumps(self.op.describe())

    @cached_property
    def gradient_rules(self) -> list[GradientRule | None]:
        return [GradientRule(Runner(rule.op), rule.sources) if rule else None for rule in get_gradient_rules(self.op)]

    def get_function(self, batch: int) -> tvm_ffi.Function:
        function = self._functions_by_batch.get(batch)
        if function is None:
            function = kernel.build(self.op.with_batch(batch)).function(threads="torch")
            calls.store_call(self._functions_by_batch, batch, function)
        return function

    def check_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Raise if a tensor has the wrong dtype or shape, or if a max-pool index is outside its window."""
        batch = len(tensors[0])
        for layout, tensor in zip(self.inputs, tensors, strict=True):
            if tensor.dtype != layout.dtype:
                raise TypeError(f"{layout.name} has dtype {tensor.dtype}, but must have dtype {layout.dtype}")
            if tensor.shape != (shape := layout.get_shape(batch)):
                raise ValueError(f"{layout.name} has shape {tuple(tensor.shape)}, but must have shape {shape}")
        if self._check_runner and self._check_runner(tensors[-1]).item():
            raise ValueError(cast(InputCheck, self._check_runner.op).format_error(tensors[-1].numpy(force=True)))

    @cached_property
    def _check_runner(self) -> Runner | None:
        # A selection reads the same indices as the gradient.
        op = self.op.forward.grad_input() if isinstance(self.op, MaxPool2dSelection) else self.op
        check = op.get_input_check()
        return Runner(check) if check else None

    def allocate_outputs(self, batch: int) -> Any:
        """Return a tensor, or two for a max-pool that returns its argmax."""
        if len(self.outputs) == 1:
            return self.outputs[0].allocate(batch)
        return tuple(layout.allocate(batch) for layout in self.outputs)

    def __call__(self, *tensors: Tensor) -> Any:
        batch = tensors[0].shape[0]
        result = self.allocate_outputs(batch)
        arguments = list(map(OperandLayout.prepare_input, self.inputs, tensors, strict=True))
        for index, tensor in enumerate(result if type(result) is tuple else (result,)):
            if tensor.nbytes >= HUGE_PAGE_THRESHOLD_BYTES:
                start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
                _madvise(start, tensor.nbytes - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
            layout = self.outputs[index]
            arguments.append(layout.create_view(tensor) if layout.needs_view else tensor)
        self.get_function(batch)(*arguments)
        return result
