"""An OpenVINO model in float32 with fixed shapes, compiled for latency, run on its own pre-filled buffers."""

from typing import Any

import openvino

from benchmarks.libraries import PreparedCall
from benchmarks.libraries.openvino import CORE
from benchmarks.libraries.openvino import initialize_library as initialize_library
from benchmarks.network_case import NetworkCase


def prepare_call(case: NetworkCase, data: dict[str, Any], threads: int) -> PreparedCall:
    model = CORE.read_model(case.path)
    model.reshape(dict(enumerate(map(list, case.shapes))))
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = CORE.compile_model(model, "CPU", settings).create_infer_request()
    for tensor, array in zip(request.input_tensors, data["inputs"], strict=True):
        tensor.data[...] = array
    infer = super(openvino.InferRequest, request).infer  # Without the Python wrapper's dispatch.
    return PreparedCall(lambda: infer({}, True, False), lambda _: [tensor.data for tensor in request.output_tensors])
