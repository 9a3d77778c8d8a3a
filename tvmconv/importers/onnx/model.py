"""Describes an ONNX file to the conversion loop: its tensors, and one operation for each node."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tvmconv.graph.node import Node
from tvmconv.importers.conversion import Model, Operands, Operation, convert_subgraph
from tvmconv.importers.onnx.decoding import decode_model, flatten_nodes, get_subgraphs, load_tensor
from tvmconv.importers.onnx.operators import find_converter
from tvmconv.importers.onnx.operators.registry import get_array
from tvmconv.importers.source import ModelSource, TensorInfo

# Shape inference reads the values of operands such as axes, pads and scales, which are no larger than this.
_MAX_SHAPE_OPERAND_SIZE = 64


def read_model(source: ModelSource, outputs: Sequence[str] | None) -> Model:
    """Return the part of the model that `outputs` depend on."""
    model = _create_model(source.name, decode_model(source)).select_outputs(outputs)
    if not all(model.tensors[value].dtype for value in model.outputs):
        model = _create_model(source.name, decode_model(source, infer_types=True)).select_outputs(outputs)
    _check_inputs(model)
    return model


def read_whole_model(source: ModelSource) -> Model:
    """Return every node, those of subgraphs and those that no output needs too, and tolerate absent weights."""
    decoded = decode_model(source)
    nodes = list(flatten_nodes(decoded.graph))
    model = replace(
        _create_model(source.name, decoded),
        operations=_create_operations(nodes, decoded.opset_imports),
        load_constant=_load_constant_or_placeholder,
    )
    _check_inputs(model)
    return model


def _create_model(name: str, model: ir.Model) -> Model:
    graph = model.graph
    inputs = [value for value in graph.inputs if value.const_value is None]
    values = [*graph.initializers.values(), *(value for node in graph for value in node.outputs if value.name)]
    # Only the sizes of inputs and outputs are declared. Inference misses some rules, such as ceil_mode's last window.
    tensors = {value: _describe_value(value, has_sizes=False) for value in values}
    tensors |= {value: _describe_value(value, has_sizes=True) for value in (*inputs, *graph.outputs)}
    operations = _create_operations(graph, model.opset_imports)
    return Model(name, operations, tensors, inputs, list(graph.outputs), _load_constant)


def _describe_value(value: ir.Value, has_sizes: bool) -> TensorInfo:
    # Some exporters write -1 for an unknown size.
    sizes = [
        (size if size >= 0 else None) if isinstance(size, int) else size.value or None for size in value.shape or ()
    ]
    dtype = value.dtype.numpy().name if isinstance(value.type, ir.TensorType) and value.dtype else ""
    return TensorInfo(value.name or "", tuple(size if has_sizes else None for size in sizes), dtype)


def _check_inputs(model: Model) -> None:
    for value in model.inputs:
        assert isinstance(value, ir.Value)
        if value.shape is None or not model.tensors[value].dtype:
            raise ValueError(f"{model.name}: the input {value.name!r} must be a tensor with a declared dtype and rank")


def _load_constant(value: ir.Value) -> Node:
    if value.const_value is None:
        raise ValueError(f"the tensor {value.name!r} is not an input, an initializer or the output of a node")
    return load_tensor(value.const_value)


def _load_constant_or_placeholder(value: ir.Value) -> Node | None:
    if (tensor := value.const_value) is None:  # The input of a loop's body.
        return None
    try:
        return load_tensor(tensor)
    except ValueError:
        return Node("input", tuple(tensor.shape.numpy()), tensor.dtype.numpy().name)


def _find_captured_values(node: ir.Node) -> list[ir.Value]:
    """Return the values of enclosing graphs that the subgraphs of `node` read."""
    captured: list[ir.Value | None] = []
    for subgraph in get_subgraphs(node):
        used = [value for inner in subgraph for value in (*inner.inputs, *_find_captured_values(inner))]
        captured += [value for value in (*used, *subgraph.outputs) if value is not None and value.graph is not subgraph]
    return list(dict.fromkeys(filter(None, captured)))


def _create_operations(nodes: Iterable[ir.Node], opsets: dict[str, int]) -> list[Operation]:
    return [_create_operation(node, index, opsets) for index, node in enumerate(nodes)]


def _create_operation(node: ir.Node, index: int, opsets: dict[str, int]) -> Operation:
    captured = _find_captured_values(node)
    convert, reason = find_converter(node, opsets.get(node.domain, 1))
    if node.op_identifier() == ("", "If", ""):
        convert, reason = partial(_convert_if, node, captured, opsets), None
    return Operation(
        name=node.name or f"{node.op_type.lower()}_{index}",
        type=f"{node.domain}.{node.op_type}" if node.domain else node.op_type,
        inputs=[*node.inputs, *captured],
        outputs=[value if value.name else None for value in node.outputs],
        convert=convert,
        unsupported_reason=reason,
        infer_outputs=partial(_infer_outputs, node, captured, opsets),
    )


def _convert_if(node: ir.Node, captured: list[ir.Value], opsets: dict[str, int], operands: Operands) -> list[Node]:
    condition, *captured_nodes = operands
    branch = node.attributes["then_branch" if get_array(condition, "condition").item() else "else_branch"].as_graph()
    model = Model("", _create_operations(branch, opsets), {}, captured, list(branch.outputs), _load_constant)
    return convert_subgraph(model.select_outputs(None), captured_nodes)


def _infer_outputs(
    node: ir.Node, captured: list[ir.Value], opsets: dict[str, int], operands: Operands
) -> list[Node | None]:
    """Return a placeholder for each output whose shape ONNX's own inference finds."""
    types, data = {}, {}
    try:
        for value, operand in zip([*node.inputs, *captured], operands, strict=True):
            if value is not None and value.name:
                element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(operand.dtype))
                types[value.name] = onnx.helper.make_tensor_type_proto(element_type, operand.shape)
                if operand.is_constant and operand.size <= _MAX_SHAPE_OPERAND_SIZE:
                    data[value.name] = onnx.numpy_helper.from_array(operand.value)
        schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
        imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, opset_imports=imports
        )
    except (
        ValueError,
        RuntimeError,
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ):
        return []
    return [_create_placeholder(inferred.get(value.name or "", onnx.TypeProto()).tensor_type) for value in node.outputs]


def _create_placeholder(tensor_type: Any) -> Node | None:
    dimensions = tensor_type.shape.dim
    if not (tensor_type.elem_type and tensor_type.HasField("shape") and all(d.dim_value > 0 for d in dimensions)):
        return None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type).name
    return Node("input", tuple(dimension.dim_value for dimension in dimensions), dtype)
