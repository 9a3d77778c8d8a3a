"""An ONNX Runtime session with every graph optimisation and fixed shapes, bound to its input and output buffers."""

from functools import partial
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.libraries import PreparedCall, require_support
from benchmarks.libraries.onnxruntime import initialize_library as initialize_library
from benchmarks.network_case import NetworkCase


def _create_session(case: NetworkCase, options: Any) -> Any:
    return onnxruntime.InferenceSession(case.path, options, providers=["CPUExecutionProvider"])


def _create_unoptimised_session(case: NetworkCase) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _create_session(case, options)


def compute_reference(case: NetworkCase, inputs: list[np.ndarray]) -> list[np.ndarray]:
    session = _create_unoptimised_session(case)
    return session.run(None, {info.name: array for info, array in zip(session.get_inputs(), inputs, strict=True)})


def prepare_call(case: NetworkCase, data: dict[str, Any], threads: int) -> PreparedCall:
    require_support(not case.is_tflite, "ONNX only")
    options, arrays = onnxruntime.SessionOptions(), {}
    options.intra_op_num_threads = threads
    for info, array in zip(_create_unoptimised_session(case).get_inputs(), data["inputs"], strict=True):
        arrays[info.name] = array
        for symbol, size in zip(info.shape, array.shape, strict=False):
            if isinstance(symbol, str):
                options.add_free_dimension_override_by_name(symbol, size)
    session = _create_session(case, options)
    binding, results = session.io_binding(), session.run(None, arrays)
    # Copies in the runtime's own, aligned memory.
    buffers = [
        onnxruntime.OrtValue.ortvalue_from_shape_and_type(a.shape, a.dtype.type) for a in [*arrays.values(), *results]
    ]
    for (name, array), buffer in zip(arrays.items(), buffers, strict=False):
        buffer.update_inplace(array)
        binding.bind_ortvalue_input(name, buffer)
    for info, buffer in zip(session.get_outputs(), buffers[len(arrays) :], strict=True):
        binding.bind_ortvalue_output(info.name, buffer)
    return PreparedCall(
        partial(session.run_with_iobinding, binding), lambda _: [buffer.numpy() for buffer in buffers[len(arrays) :]]
    )
