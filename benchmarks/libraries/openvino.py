"""A one-layer OpenVINO model in float32, compiled for latency, run on its own pre-filled input and output buffers."""

import numpy as np
import openvino
from openvino import opset13 as ops

from benchmarks.cases import Arrays, Case
from benchmarks.libraries import PreparedCall, reject_counted_overhang, require_support

CORE = openvino.Core()


def initialize_library(threads: int) -> str:
    return openvino.__version__


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    layer = case.layer
    require_support(layer.channel_window == 1, "no pooling over channels")
    before, after = zip(*layer.read_padding, strict=True)
    parameter = ops.parameter(case.input_shape, np.float32)
    x = ops.transpose(parameter, np.array([0, 3, 1, 2])) if case.layout == "NHWC" else parameter
    if layer.family == "avgpool":
        reject_counted_overhang(layer)
        y = openvino.opset1.avg_pool(x, layer.stride, before, after, layer.window, not layer.averages_padding)
    elif layer.is_pool and layer.dilation == (1, 1):
        # The first version of the operator has no indices, and so gets the fastest kernels.
        y = openvino.opset1.max_pool(x, layer.stride, before, after, layer.window).output(0)
    elif layer.is_pool:
        y = ops.max_pool(x, layer.stride, layer.dilation, before, after, layer.window).output(0)
    elif layer.groups == 1:
        y = ops.convolution(x, ops.constant(data["w"]), layer.stride, before, after, layer.dilation)
    else:
        w = ops.constant(data["w"].reshape(layer.groups, -1, *data["w"].shape[1:]))
        y = ops.group_convolution(x, w, layer.stride, before, after, layer.dilation)
    if case.bias_relu:
        y = ops.relu(ops.add(y, data["bias"].reshape(1, -1, 1, 1)))
    if case.layout == "NHWC":
        y = ops.transpose(y, np.array([0, 2, 3, 1]))

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = CORE.compile_model(openvino.Model([ops.result(y)], [parameter]), "CPU", settings).create_infer_request()
    request.get_input_tensor().data[...] = case.create_batch(data["x"])
    # The compiled base class's method: the Python wrapper spends tens of microseconds on dispatching its arguments.
    infer = super(openvino.InferRequest, request).infer
    return PreparedCall(lambda: infer({}, True, False), lambda _: request.get_output_tensor().data)
