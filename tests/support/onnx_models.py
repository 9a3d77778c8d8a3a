"""Builds small ONNX models from text, and evaluates imported graphs with NumPy."""

from pathlib import Path

import numpy as np
import onnx

from tvmconv.graph.node import create_constant
from tvmconv.importers.onnx import import_graph, read_signature
from tvmconv.importers.source import ModelSource


def create_array(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


def create_model(body, inputs, constants=None, *, opset=22, outputs="y", functions=""):
    """`body` is nodes in ONNX's text format. `inputs` has an array or a float32 shape for each name."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} g () => () {{ {body} }} {functions}")
    for name, value in inputs.items():
        dtype, shape = (np.dtype("float32"), value) if isinstance(value, tuple) else (value.dtype, value.shape)
        element_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, shape))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    for name, value in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def create_source(model):
    if isinstance(model, Path):
        return ModelSource(model.name, model.read_bytes(), model.parent)
    return ModelSource("model.onnx", model.SerializeToString(), Path.cwd())


def import_model(model, outputs=None):
    source = create_source(model)
    return import_graph(source, {info.name: info.shape for info in read_signature(source, outputs).inputs}, outputs)


def evaluate_model(model, inputs, outputs=None):
    graph = import_model(model, outputs)
    constants = {node: create_constant(inputs[name]) for name, node in graph.inputs.items()}
    return [node.value for node in graph.rewrite(lambda node, _: constants.get(node)).outputs.values()]
