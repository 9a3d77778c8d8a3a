"""This machine's roofline: its peak multiply-add rate, and its memory bandwidth for each working-set size."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm_ffi

from tvmconv import runtime
from tvmconv.calling.results import allocate_aligned
from tvmconv.schedules import Machine, probes
from tvmconv.schedules.code_generation import build_module
from tvmconv.toolchain.targets import resolve_target

PAGE_BYTES = 4096
TRIAL_COUNT = 8
# One stream is fastest from the caches, and several from main memory.
STREAM_COUNTS = (1, 3)


class Roofline:
    """Measures on the kernels' threads, once for each thread count. A probe's trial lasts about `trial_seconds`."""

    def __init__(self, trial_seconds: float = 2e-4) -> None:
        self._trial_seconds = trial_seconds
        self._machine = Machine.from_target(resolve_target("host"))
        self._rates: dict[tuple[Any, ...], float] = {}

    @property
    def peak_flops(self) -> float:
        """Twice the float32 multiply-adds per second."""
        flops = 2 * probes.get_chain_count(self._machine) * self._machine.get_lane_count("float32")
        probe = _load_probe(probes.lower_multiply_add_probe)
        return flops * self._measure_repeat_rate(probe, PAGE_BYTES, trial_count=8 * TRIAL_COUNT)

    def estimate_compute_seconds(self, flops: int, dtype: str) -> float:
        return flops / self.peak_flops * (2 if dtype == "float64" else 1)

    def estimate_transfer_seconds(self, read_bytes: int, written_bytes: int) -> float:
        """Return the time of a loop that only reads and writes that many bytes, from the caches if they fit."""
        block_bytes = probes.BLOCK_VECTORS * self._machine.vector_bytes
        thread_bytes = (size / runtime.get_num_threads() for size in (read_bytes, written_bytes))
        block_counts = [_round_size(size) // block_bytes for size in thread_bytes]
        row_bytes = sum(block_counts) * block_bytes
        repeat_rate = max(
            self._measure_repeat_rate(_load_probe(probes.lower_transfer_probe, count), row_bytes, *block_counts)
            for count in STREAM_COUNTS
        )
        return (read_bytes + written_bytes) / (row_bytes * repeat_rate)

    def _measure_repeat_rate(
        self, probe: tvm_ffi.Function, row_bytes: int, *arguments: int, trial_count: int = TRIAL_COUNT
    ) -> float:
        """Return the repeats per second of all threads in the fastest trial. Each trial calibrates the next."""
        thread_count = runtime.get_num_threads()
        if (key := (probe, thread_count, *arguments)) not in self._rates:
            # A page of padding separates the threads' rows.
            data = allocate_aligned((thread_count, (row_bytes + PAGE_BYTES) // 4), np.float32)
            data.fill(0)
            tensor, rate, repeat_count = tvm_ffi.from_dlpack(data), 0.0, 1
            for _ in range(trial_count):
                start = time.perf_counter()
                probe(tensor, repeat_count, *arguments)
                rate = max(rate, repeat_count / (time.perf_counter() - start))
                repeat_count = math.ceil(rate * self._trial_seconds)
            self._rates[key] = thread_count * rate
        return self._rates[key]


@functools.cache
def get_roofline() -> Roofline:
    """Return the process's roofline. It is not stored on disk, where a measurement under load would persist."""
    return Roofline()


@functools.cache
def _load_probe(lower: Callable[..., Any], *arguments: int) -> tvm_ffi.Function:
    target = resolve_target("host")
    key = f"{lower.__name__} {arguments} {target} {runtime.get_source_digest()}"
    return runtime.load_kernel(key, lambda: build_module(lower(Machine.from_target(target), *arguments), target))


def _round_size(size: float) -> int:
    """Round to the nearest half power of two, and to at least a page, so that similar sizes share a measurement."""
    return round(2 ** (round(2 * math.log2(max(size, PAGE_BYTES))) / 2))
