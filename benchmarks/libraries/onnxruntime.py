"""A one-layer ONNX Runtime session with every graph optimisation, bound to its input and output buffers."""

from functools import partial

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.cases import Arrays, Case
from benchmarks.libraries import PreparedCall, reject_counted_overhang, require_support


def initialize_library(threads: int) -> str:
    return onnxruntime.__version__


def _create_model(case: Case, data: Arrays) -> bytes:
    layer = case.layer
    before, after = zip(*layer.read_padding, strict=True)
    geometry = {"kernel_shape": layer.window, "strides": layer.stride, "dilations": layer.dilation}
    geometry["pads"] = before + after
    constants = [name for name in ("w", "bias") if name in data]
    if layer.family == "avgpool":
        reject_counted_overhang(layer)
        del geometry["dilations"]
        nodes = [("AveragePool", [], geometry | {"count_include_pad": int(layer.averages_padding)})]
    elif layer.family == "maxpool":
        nodes = [("MaxPool", [], geometry)]
    else:
        nodes = [("Conv", constants, geometry | {"group": layer.groups})]
    if case.bias_relu:
        nodes.append(("Relu", [], {}))
    if case.layout == "NHWC":
        nodes = [("Transpose", [], {"perm": (0, 3, 1, 2)}), *nodes, ("Transpose", [], {"perm": (0, 2, 3, 1)})]
    values = ["x", *(f"step{i}" for i in range(1, len(nodes))), "y"]
    graph = helper.make_graph(
        [
            helper.make_node(op, [values[i], *operands], [values[i + 1]], **attributes)
            for i, (op, operands, attributes) in enumerate(nodes)
        ],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, case.input_shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, case.output_shape)],
        [numpy_helper.from_array(data[name], name) for name in constants],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    require_support(case.layer.channel_window == 1, "no pooling over channels")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(_create_model(case, data), options, providers=["CPUExecutionProvider"])
    allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type
    x, y = allocate(case.input_shape, np.float32), allocate(case.output_shape, np.float32)
    x.update_inplace(case.create_batch(data["x"]))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    return PreparedCall(partial(session.run_with_iobinding, binding), lambda _: y.numpy())
