"""Checks and times the candidates of one workload, on this machine or on a board."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.target import Target

from tvmconv.arguments import Shape
from tvmconv.calling.results import allocate_aligned
from tvmconv.records.record import Status
from tvmconv.schedules import Machine, Program
from tvmconv.tuning.measurement import Candidate, Measurement, create_timer, interleave_items
from tvmconv.tuning.sample_data import create_stage_inputs
from tvmconv.verification.checking import (
    Expected,
    WrongResultError,
    check_results,
    compute_expected_outputs,
    create_sample_inputs,
)
from tvmconv.workloads import Workload
from tvmconv.workloads.subgraph import Subgraph

# Outputs are filled with this byte, a huge number in every float type, so that an unwritten element fails the check.
POISON_BYTE = 0x7B
# NumPy aligns large arrays this far past a cache line. Some configs are fast only on fully aligned inputs.
NUMPY_ALIGNMENT_OFFSET = 16


@functools.lru_cache(1)
def create_program(op: Workload, target_json: str) -> Program:
    return op.create_program(Machine.from_target(Target(json.loads(target_json))))


@functools.lru_cache(1)
def create_test_data(op: Workload) -> tuple[list[np.ndarray], Sequence[Expected]]:
    inputs = create_stage_inputs(op) if isinstance(op, Subgraph) else create_sample_inputs(op)
    return inputs, compute_expected_outputs(op, inputs)


def _view_as_storage(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


def _copy_with_numpy_alignment(array: np.ndarray) -> Any:
    copy = allocate_aligned(array.shape, array.dtype, NUMPY_ALIGNMENT_OFFSET)
    copy[...] = array
    return tvm_ffi.from_dlpack(_view_as_storage(copy))


class _DeviceArray:
    """An argument whose rows are `pitch` elements apart. Its memory starts as `POISON_BYTE`, then receives `values`."""

    def __init__(self, shape: Shape, dtype: str, pitch: int | None, device: Any, values: Any = None) -> None:
        self._shape, self._row_size = shape, math.prod(shape[-1:])
        self._initial = np.empty((math.prod(shape[:-1]), pitch or self._row_size), dtype)
        self._initial.view(np.uint8).fill(POISON_BYTE)
        if values is not None:
            self._initial[:, : self._row_size] = values.reshape(-1, self._row_size)
        self._memory = tvm.runtime.tensor(_view_as_storage(self._initial), device)
        self.argument = self._memory._create_view(shape)

    def reset(self) -> None:
        self._memory.copyfrom(_view_as_storage(self._initial))

    def read_values(self) -> np.ndarray:
        """Raise `WrongResultError` if the gaps were overwritten: in a network, they hold other tensors."""
        rows = self._memory.numpy().view(self._initial.dtype)
        if rows[:, self._row_size :].tobytes() != self._initial[:, self._row_size :].tobytes():
            raise WrongResultError("the kernel wrote between the rows of an output")
        return rows[:, : self._row_size].reshape(self._shape)


class KernelBenchmark:
    """A network's stage gets its arguments as in the network: aligned, with their pitches, and constants packed."""

    def __init__(
        self, op: Workload, candidates: Sequence[Candidate], modules: Sequence[Any], device: Any, is_local: bool
    ) -> None:
        self._modules, self._device = modules, device
        inputs, self._expected_outputs = create_test_data(op)
        pitches = dict(op.pitches) if isinstance(op, Subgraph) else {}
        self._outputs = [
            _DeviceArray(output.shape, output.dtype, pitches.get(index), device)
            for index, output in enumerate(op.outputs, len(inputs))
        ]
        arguments = [
            _copy_with_numpy_alignment(array)
            if is_local and not isinstance(op, Subgraph)
            else _DeviceArray(array.shape, array.dtype.name, pitches.get(index), device, array).argument
            for index, array in enumerate(inputs)
        ]
        arguments += [output.argument for output in self._outputs]
        self._arguments = [list(arguments) for _ in candidates]
        if isinstance(op, Subgraph):
            constants = {index: inputs[index] for index in op.constant_indices}
            for candidate, candidate_arguments in zip(candidates, self._arguments, strict=True):
                program = create_program(op, candidate.target_json)
                for index, array in program.pack_constants(candidate.configs, constants).items():
                    candidate_arguments[index] = tvm.runtime.tensor(array, device)

    def run(self, repeat_count: int) -> list[Measurement]:
        """Check each kernel, then time the correct ones."""
        measurements: list[Measurement] = []
        timers: list[tuple[Callable[[], float], list[float]]] = []
        for module, arguments in zip(self._modules, self._arguments, strict=True):
            try:
                self._check_module(module, arguments)
            except WrongResultError as error:
                measurements.append(Measurement(status=Status.WRONG_RESULT, error=str(error)))
                continue
            costs: list[float] = []
            timers.append((create_timer(module, self._device, arguments), costs))
            measurements.append(Measurement(costs))
        for timer, costs in interleave_items(timers, repeat_count):
            costs.append(timer())
        return measurements

    def _check_module(self, module: Any, arguments: Sequence[Any]) -> None:
        for output in self._outputs:
            output.reset()
        module["main"](*arguments)
        check_results([output.read_values() for output in self._outputs], self._expected_outputs)
