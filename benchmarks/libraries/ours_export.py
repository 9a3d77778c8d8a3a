"""A forward layer exported for this machine, called through ctypes. Every call writes to the same array."""

import ctypes
import tempfile

import numpy as np

import tvmconv
from benchmarks.cases import Arrays, Case
from benchmarks.libraries import PreparedCall, ours
from benchmarks.libraries.ours_kernel import create_operands
from benchmarks.workloads import create_workload

initialize_library = ours.initialize_library


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    with tempfile.TemporaryDirectory() as directory:
        tvmconv.export({"layer": create_workload(case)}, target="host", out=directory)
        library = ctypes.CDLL(f"{directory}/libkernels.so")
    library.kernels_set_num_threads(threads)
    y = np.empty(case.output_shape, case.dtype)
    # Each pointer keeps its array alive.
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (*create_operands(case, data), y)]
    return PreparedCall(lambda: library.layer(*pointers), lambda _: y)
