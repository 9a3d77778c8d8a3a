"""A network's code, loaded into this process for one set of input shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi

from tvmconv.calling import calls
from tvmconv.calling.arrays import as_argument
from tvmconv.calling.results import allocate_aligned
from tvmconv.compiler.network_code import NetworkCode
from tvmconv.runtime import Threads, loader


class Executable:
    """Each concurrent call takes an arena of its own, which later calls reuse."""

    def __init__(self, code: NetworkCode, threads: Threads = "shared") -> None:
        self.inputs, self.outputs, self.stages = code.inputs, code.outputs, code.stages
        self.arena_bytes, self.peak_live_bytes = code.arena_bytes, code.peak_live_bytes
        constants = allocate_aligned((len(code.constants),), "uint8")
        constants[:] = np.frombuffer(code.constants, "uint8")
        self._constants = tvm_ffi.from_dlpack(constants)
        self._function = loader.link_kernel(code.objects, threads)["main"]
        self._idle_arenas: list[tvm_ffi.Tensor] = []
        self._no_timestamps = as_argument(np.empty((0, 2), "int64"))

    def run(self, *arguments: Any, timestamps: Any = None) -> None:
        """Call the driver on C-contiguous inputs and outputs."""
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = tvm_ffi.from_dlpack(allocate_aligned((self.arena_bytes,), "uint8"))
        self._function(self._no_timestamps if timestamps is None else timestamps, self._constants, arena, *arguments)
        self._idle_arenas.append(arena)

    def bind(self, arrays: Sequence[np.ndarray]) -> calls.Call:
        """Return a call for arrays with the shapes and dtypes of `arrays`."""
        names = [operand.name for operand in self.inputs]
        return calls.bind_function(self.run, self.outputs, names, arrays, len(self.outputs) == 1)

    def measure_stage_seconds(self, arrays: Sequence[np.ndarray], run_count: int) -> np.ndarray:
        """Return the time of each stage in each of `run_count` calls of the whole network."""
        outputs = [allocate_aligned(operand.shape, operand.dtype) for operand in self.outputs]
        arguments = list(map(as_argument, [*arrays, *outputs]))
        timestamps = np.zeros((run_count, len(self.stages) + 1, 2), "int64")
        for row in timestamps:
            self.run(*arguments, timestamps=row)
        return np.diff(timestamps @ [10**9, 1]) / 1e9
