"""The network exported for this machine, called through ctypes. Every call writes to the same arrays."""

import ctypes
import tempfile
from functools import partial
from typing import Any

import numpy as np

import tvmconv
from benchmarks.libraries import PreparedCall
from benchmarks.libraries.ours import initialize_library as initialize_library
from benchmarks.network_case import NetworkCase


def prepare_call(case: NetworkCase, data: dict[str, Any], threads: int) -> PreparedCall:
    network = tvmconv.compile(case.path, case.shapes)
    with tempfile.TemporaryDirectory() as directory:
        tvmconv.export(network, target="host", out=directory)
        library = ctypes.CDLL(f"{directory}/libmodel.so")
    library.model_set_num_threads(threads)
    outputs = [np.empty(output.shape, output.dtype) for output in network.outputs]
    # Each pointer keeps its array alive.
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (*data["inputs"], *outputs)]
    return PreparedCall(partial(library.model_run, *pointers), lambda _: outputs)
