"""A forward kernel from `tvmconv.build`, called on NumPy arrays. Every call allocates its result."""

from functools import partial

import numpy as np

import tvmconv
from benchmarks.cases import Arrays, Case
from benchmarks.libraries import PreparedCall, ours
from benchmarks.workloads import create_workload

initialize_library = ours.initialize_library


def create_operands(case: Case, data: Arrays) -> list[np.ndarray]:
    """Return the inputs of `create_workload(case)`."""
    x = case.create_batch(data["x"])
    if case.layer.is_pool:
        return [x]
    return [x, np.ascontiguousarray(data["w"].transpose(2, 3, 1, 0)) if case.layout == "NHWC" else data["w"]]


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    return PreparedCall(partial(tvmconv.build(create_workload(case)), *create_operands(case, data)), np.asarray)
