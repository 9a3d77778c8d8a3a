"""Decodes an ONNX file and its tensors, and reports what is damaged or missing."""

import io
import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from tvmconv.arguments import INDEX_LIMIT
from tvmconv.graph.node import DTYPES, Node, create_constant
from tvmconv.importers.conversion import LFS_PREFIX, Model, check_source, format_error
from tvmconv.importers.source import ModelSource

# onnx-ir logs what it finds invalid, which is then raised here. Without a handler, that would go to standard error.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def decode_model(source: ModelSource, infer_types: bool = False) -> ir.Model:
    """Return the model, sorted and with its local functions inlined. The file's `value_info` is discarded."""
    check_source(source)
    try:
        proto = onnx.load_model_from_string(source.content)
    except DecodeError:
        raise ValueError(f"{source.name}: this is not an ONNX model, or it is truncated or damaged") from None
    # The opsets follow the graph in the file, so a file that is truncated between fields has none.
    if not proto.HasField("graph") or not (proto.opset_import or 0 < proto.ir_version < 3):
        raise ValueError(f"{source.name}: this is not an ONNX model, or it is truncated: it has no graph or no opset")
    try:
        for container in (proto.graph, *proto.functions):
            _normalize_graph(container)
        model = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(proto) if infer_types else proto)
        model.opset_imports.setdefault("", model.opset_imports.get("ai.onnx", 1))
        if model.functions:
            InlinePass()(model)
        model.graph.sort()
    except (RuntimeError, ValueError, TypeError, LookupError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"{source.name}: this is not a valid ONNX model: {_describe_root_cause(error)}") from None
    ir.external_data.set_base_dir(model.graph, source.directory)
    return model


def _describe_root_cause(error: BaseException) -> str:
    return _describe_root_cause(error.__cause__) if error.__cause__ else format_error(error)


def _normalize_graph(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    """Discard `value_info`, which may be stale, and densify sparse tensors, which onnx-ir does not read."""
    graph.ClearField("value_info")
    if isinstance(graph, onnx.GraphProto):
        graph.initializer.extend(map(_densify_tensor, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for node in graph.node:
        if any(isinstance(text, bytes) for text in (node.name, node.op_type, node.domain, *node.input, *node.output)):
            raise ValueError(f"the node {node.name!r} has a name or a type that is not UTF-8")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _normalize_graph(attribute.g)
            elif attribute.HasField("sparse_tensor"):
                attribute.CopyFrom(onnx.helper.make_attribute("value", _densify_tensor(attribute.sparse_tensor)))


def _densify_tensor(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    if math.prod(sparse.dims) >= INDEX_LIMIT or sparse.values.external_data or sparse.indices.external_data:
        raise ValueError(f"the sparse tensor {sparse.values.name!r} has external data, or 2^31 elements or more")
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def load_tensor(tensor: ir.TensorProtocol) -> Node:
    try:
        if tensor.dtype.numpy().name not in DTYPES:
            raise ValueError(f"the dtype {tensor.dtype.name.lower()} is not supported")
        return create_constant(_read_external_data(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor.numpy())
    except (ValueError, TypeError, AssertionError) as error:
        raise ValueError(f"tensor {tensor.name!r}: {_describe_root_cause(error)}") from None


def _read_external_data(tensor: ir.ExternalTensor) -> np.ndarray:
    """onnx-ir confines the location to the model's directory. The result is a copy, since the file may change."""
    description = f"its external data file {str(tensor.path)!r}"
    try:
        tensor.tofile(buffer := io.BytesIO())
    except OSError as error:
        reason = error.strerror or "it is truncated, or is a Git LFS pointer"
        raise ValueError(f"cannot read {description}: {reason}") from None
    if buffer.getbuffer()[: len(LFS_PREFIX)] == LFS_PREFIX:
        raise ValueError(f"{description} is a Git LFS pointer; download it with git lfs pull")
    return np.frombuffer(buffer.getbuffer(), tensor.dtype.numpy()).reshape(tensor.shape.numpy())


def find_external_files(model: Model) -> tuple[str, ...]:
    """Return the locations of the data files that `model` reads. Each is readable, and in the model's directory."""
    tensors = {str(tensor.location): tensor for tensor in _find_tensors(model) if isinstance(tensor, ir.ExternalTensor)}
    try:
        for tensor in tensors.values():
            load_tensor(tensor)
    except ValueError as error:
        raise ValueError(f"{model.name}: {error}") from None
    return tuple(tensors)


def _find_tensors(model: Model) -> Iterator[Any]:
    """Yield the stored tensors that `model` reads, in its subgraphs too."""
    values: list[Any] = [*model.outputs]
    for operation in model.operations:
        producer = next(value.producer() for value in operation.outputs if isinstance(value, ir.Value))
        assert producer is not None
        for node in flatten_nodes([producer]):
            values += [output for subgraph in get_subgraphs(node) for output in subgraph.outputs]
            values += node.inputs
            yield from (attribute.value for attribute in node.attributes.values())
    yield from (value.const_value for value in values if value is not None)


def get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def flatten_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Yield each node after the nodes of its subgraphs."""
    for node in nodes:
        for subgraph in get_subgraphs(node):
            yield from flatten_nodes(subgraph)
        yield node
