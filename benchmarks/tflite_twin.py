"""Translates an ONNX model's optimised, channels-last graph to TFLite operators, so that XNNPACK can run it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from benchmarks.libraries import require_support
from benchmarks.network_case import TfliteModel, TfliteOperator, TfliteTensor
from tvmconv.graph.node import Graph, Node
from tvmconv.workloads.axes import create_spatial_slides
from tvmconv.workloads.primitives import LAYER_FACTORIES

# The primitives that are one operator without options.
OPERATOR_NAMES = {
    **{name: name.upper() for name in ("add", "abs", "exp", "log", "sqrt", "tanh", "relu", "relu6", "gelu")},
    **{name: name.upper() for name in ("floor", "ceil", "sin", "cos", "maximum", "minimum")},
    "subtract": "SUB",
    "multiply": "MUL",
    "divide": "DIV",
    "negative": "NEG",
    "sigmoid": "LOGISTIC",
    "hardswish": "HARD_SWISH",
    "matmul": "BATCH_MATMUL",
}
REDUCTION_NAMES = {"sum": "SUM", "max": "REDUCE_MAX", "min": "REDUCE_MIN"}

# A node, the index of a tensor, a constant, or the values of an int32 constant.
type Operand = Node | int | np.ndarray | Sequence[Any]


def create_twin(graph: Graph) -> TfliteModel:
    """Raise NotImplementedError for a primitive that XNNPACK has no operator for. Float16 becomes float32."""
    writer = _TwinWriter()
    writer.model.inputs = [writer.add_input(node) for node in graph.inputs.values()]
    # A PRELU replaces the "where" of a leaky rectifier together with its comparison and its product.
    rectifiers = {node for node in graph.nodes if node.op == "where" and _match_leaky_relu(*node.inputs) is not None}
    replaced = {source for node in rectifiers for source in node.inputs[:2] if graph.consumers[source] == [node]}
    for node in graph.nodes:
        if node.inputs and node not in replaced:
            writer.indices[node] = writer.write_node(node)
    writer.model.outputs = list(map(writer.get_index, graph.outputs.values()))
    return writer.model


def _match_leaky_relu(condition: Node, product: Node, x: Node) -> np.ndarray | None:
    """Return the slope of each channel, if "where" of these operands is a leaky rectifier."""
    if (condition.op, product.op) != ("less", "multiply") or not condition.inputs[0] is product.inputs[0] is x:
        return None
    slope, threshold = product.inputs[1], condition.inputs[1].scalar
    is_per_channel = slope.is_constant and slope.size == (slope.shape or (1,))[-1]
    return np.broadcast_to(slope.value.ravel(), x.shape[-1:]) if is_per_channel and threshold == 0 else None


class _TwinWriter:
    def __init__(self) -> None:
        self.model = TfliteModel()
        self.indices: dict[Node, int] = {}

    def add_tensor(self, shape: Sequence[int], dtype: str = "float32", value: np.ndarray | None = None) -> int:
        self.model.tensors.append(TfliteTensor(tuple(shape), dtype, value))
        return len(self.model.tensors) - 1

    def add_input(self, node: Node) -> int:
        self.indices[node] = self.add_tensor(node.shape)
        return self.indices[node]

    def get_index(self, operand: Operand) -> int:
        if isinstance(operand, int):
            return operand
        if isinstance(operand, Node):
            return self.get_index(operand.value) if operand.is_constant else self.indices[operand]
        value = np.asarray(operand, "float32" if isinstance(operand, np.ndarray) else "int32")
        return self.add_tensor(value.shape, value.dtype.name, value)

    def add_operator(
        self, name: str, shape: Sequence[int], operands: Sequence[Operand], table: str | None = None, **options: Any
    ) -> int:
        inputs, output = list(map(self.get_index, operands)), self.add_tensor(shape)
        self.model.operators.append(TfliteOperator(name, inputs, output, table, options))
        return output

    def write_node(self, node: Node) -> int:
        x, shape, attributes = node.inputs[0], node.shape, node.attributes
        match node.op:
            case op if op in OPERATOR_NAMES:
                return self.add_operator(OPERATOR_NAMES[op], shape, node.inputs)
            case "cast" if "float" in x.dtype and "float" in node.dtype:
                return self.get_index(x)
            case "silu":
                return self.add_operator("MUL", shape, [x, self.add_operator("LOGISTIC", shape, [x])])
            case "clip":
                raised = self.add_operator("MAXIMUM", shape, node.inputs[:2])
                return self.add_operator("MINIMUM", shape, [raised, node.inputs[2]])
            case "where" if (slope := _match_leaky_relu(*node.inputs)) is not None:
                return self.add_operator("PRELU", shape, [node.inputs[2], slope])
            case "reshape":
                return self.add_operator("RESHAPE", shape, [x, shape])
            case "transpose":
                return self.add_operator("TRANSPOSE", shape, [x, attributes["order"]])
            case "slice" if set(attributes["steps"]) == {1}:
                return self.add_operator("SLICE", shape, [x, attributes["starts"], shape])
            case "pad" if node.inputs[1].scalar == 0:
                return self.add_operator("PAD", shape, [x, attributes["padding"]])
            case "concatenate":
                return self.add_operator("CONCATENATION", shape, node.inputs, "ConcatenationOptions", **attributes)
            case "reduce" if name := REDUCTION_NAMES.get(attributes["function"]):
                return self.add_operator(name, shape, [x, attributes["axes"]], "ReducerOptions", keepDims=True)
            case "conv" | "max_pool" | "avg_pool":
                return self.write_layer(node)
        raise NotImplementedError(f"the TFLite twin has no operator for {node.op} (node {node.source!r})")

    def write_layer(self, node: Node) -> int:
        layer: Any = LAYER_FACTORIES[node.op](*(source.shape for source in node.inputs), **node.attributes)
        rows, columns = layer.slides["H"], layer.slides["W"]
        x, padding = self.write_padding(node, layer)
        options = {"padding": padding, "strideH": rows.stride, "strideW": columns.stride}
        if node.op != "conv":
            require_support(rows.dilation == columns.dilation == 1, "TFLite has no dilated pool")
            name = "MAX_POOL_2D" if node.op == "max_pool" else "AVERAGE_POOL_2D"
            options |= {"filterHeight": rows.taps, "filterWidth": columns.taps}
            return self.add_operator(name, node.shape, [x], "Pool2DOptions", **options)
        require_support(node.inputs[1].is_constant, "XNNPACK needs constant filters")
        w, bias = node.inputs[1].value, node.inputs[2] if len(node.inputs) > 2 else np.zeros(node.shape[3])
        options |= {"dilationHFactor": rows.dilation, "dilationWFactor": columns.dilation}
        if w.shape[2] > 1:
            return self.add_operator("CONV_2D", node.shape, [x, np.moveaxis(w, 3, 0), bias], "Conv2DOptions", **options)
        options["depthMultiplier"] = node.shape[3] // layer.groups
        operands = [x, np.moveaxis(w, 2, 0), bias]
        return self.add_operator("DEPTHWISE_CONV_2D", node.shape, operands, "DepthwiseConv2DOptions", **options)

    def write_padding(self, node: Node, layer: Any) -> tuple[Operand, int]:
        """Return the layer's input and its padding option. XNNPACK folds a PAD into the convolution that reads it."""
        x, slides = node.inputs[0], [layer.slides[axis] for axis in "HW"]
        sides = [(s.before, max(s.get_coordinate(s.outputs - 1, s.taps - 1) + 1 - s.size, 0)) for s in slides]
        if not np.any(sides):
            return x, tflite.Padding.VALID
        size, window, stride, dilation = list(zip(*slides, strict=True))[:4]
        same_slides = create_spatial_slides(size, window, stride, dilation, ["SAME"] * 2).values()
        counts_padding = node.op == "avg_pool" and layer.count_include_pad
        if sides == [(slide.before, slide.after) for slide in same_slides] and not counts_padding:
            return x, tflite.Padding.SAME
        is_zero_neutral = node.op == "conv" or counts_padding or (node.op == "max_pool" and x.op in ("relu", "relu6"))
        require_support(is_zero_neutral, f"XNNPACK cannot express the padding of the pool {node.source!r}")
        padding = [(0, 0), *sides, (0, 0)]
        return self.add_operator(
            "PAD", np.add(x.shape, np.sum(padding, 1)).tolist(), [x, padding]
        ), tflite.Padding.VALID
