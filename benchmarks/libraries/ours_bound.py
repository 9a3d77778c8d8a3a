"""A forward convolution from `Kernel.bind`, whose weights are packed ahead of time. Every call allocates its result."""

from functools import partial

import numpy as np

import tvmconv
from benchmarks.cases import Arrays, Case
from benchmarks.libraries import PreparedCall, ours, require_support
from benchmarks.libraries.ours_kernel import create_operands
from benchmarks.workloads import create_workload

initialize_library = ours.initialize_library


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    require_support(case.direction == "forward" and not case.layer.is_pool, "forward convolutions only")
    x, w = create_operands(case, data)
    return PreparedCall(partial(tvmconv.build(create_workload(case)).bind(w), x), np.asarray)
