"""Finds the distinct convolutions and max-pools of a model, whatever its other nodes are."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tvmconv.arguments import DEFAULT_FILTER_LAYOUT
from tvmconv.graph.node import Node
from tvmconv.importers.conversion import Conversion, Model, Operation, TensorId, convert_operations
from tvmconv.importers.formats import detect_format, load_importer
from tvmconv.importers.source import ModelSource, TensorInfo
from tvmconv.workloads import Conv2d, MaxPool2d, Workload
from tvmconv.workloads.pooling import OnnxMaxPool2d

# The operator types that are read, or else reported, such as Conv, FusedConv, QLinearConv and MAX_POOL_2D.
_LAYER_TYPE = re.compile(r"Conv|CONV(_|$)|MaxPool|MAX_POOL")
_LAYER_PRIMITIVES = ("conv", "conv_transpose", "max_pool", "max_pool_indices")


def read_model_layers(source: ModelSource, batch: int | None) -> tuple[dict[str, Workload], list[str]]:
    """Return the layers, in the format's layout and by names that C accepts, and the warnings about them."""
    importer = load_importer(source)
    if detect_format(source) == "onnx":
        model, layout = importer.read_whole_model(source), "NCHW"
    else:
        model, layout = importer.read_model(source, None), "NHWC"
    try:
        return _find_layers(model, _create_inputs(model, batch), layout)
    except ValueError as error:
        raise ValueError(f"{source.name}: {error}") from None


def _create_inputs(model: Model, batch: int | None) -> dict[TensorId, Node | None]:
    """Return each input, or None for one with a symbolic size other than the batch."""
    weights = {
        tensor
        for operation in model.operations
        if _LAYER_TYPE.search(operation.type)
        for tensor in operation.inputs[1:]
    }
    infos = {tensor: model.tensors[tensor] for tensor in model.inputs}
    batched = [info for tensor, info in infos.items() if info.shape and tensor not in weights]
    symbolic = [info for info in batched if not isinstance(info.shape[0], int)]
    if symbolic and batch is None:
        raise ValueError(f"the input {symbolic[0].name!r} has a symbolic batch; give its size with --batch")
    if batched and not symbolic and batch not in (None, fixed_batch := batched[0].shape[0]):
        raise ValueError(f"--batch is {batch}, but the model's batch is fixed at {fixed_batch}")
    inputs: dict[TensorId, Node | None] = {}
    for tensor, info in infos.items():
        shape: Any = (batch, *info.shape[1:]) if info in symbolic else info.shape
        # A layer may have a dtype that a network may not, such as bfloat16, so `create_input` does not apply.
        inputs[tensor] = Node("input", shape, info.dtype) if all(isinstance(size, int) for size in shape) else None
    return inputs


def _find_layers(
    model: Model, values: dict[TensorId, Node | None], layout: str
) -> tuple[dict[str, Workload], list[str]]:
    names: dict[Workload, str] = {}
    messages = []
    # For each tensor that depends on an input with a symbolic size, that input.
    symbolic_sources: dict[TensorId, TensorInfo] = {
        tensor: model.tensors[tensor] for tensor in values if not values[tensor]
    }
    for index, conversion in enumerate(convert_operations(model, values)):
        operation = conversion.operation
        if source := next(filter(None, map(symbolic_sources.get, operation.inputs)), None):
            symbolic_sources |= dict.fromkeys(set(operation.outputs) - {None}, source)
        if not _LAYER_TYPE.search(operation.type):
            continue
        label = f"{operation.format_type()} {operation.name!r}"
        if source:
            raise ValueError(
                f"{label} has no fixed shape, since the input {source.name!r} has shape {source.shape}; "
                "export the model with every size fixed but the batch"
            )
        nodes = {node.op: node for node in _find_layer_nodes(conversion)}
        if reason := _get_skip_reason(conversion, nodes):
            messages.append(f"skipped {label}: {reason}")
        elif nodes.keys() & _LAYER_PRIMITIVES and (layer := _create_layer(nodes, layout)) not in names:
            names[layer] = _create_name(operation, index, names)
    return {name: layer for layer, name in names.items()}, messages


def _find_layer_nodes(conversion: Conversion) -> Iterator[Node]:
    """Yield the nodes that compute the results of `conversion`, back to its convolutions and pools."""
    pending = list(filter(None, conversion.results))
    visited = set(conversion.operands or ())
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            yield node
            pending += () if node.op in _LAYER_PRIMITIVES else node.inputs


def _get_skip_reason(conversion: Conversion, nodes: Mapping[str, Node]) -> str | None:
    if conversion.unsupported_reason:
        return conversion.unsupported_reason
    if conversion.operands is None:
        return "the shape of its input is unknown, since it follows an unsupported node"
    if "max_pool_indices" in nodes and "mod" in nodes:
        return "its indices have storage_order=1"
    return "transposed convolutions are not read" if "conv_transpose" in nodes else None


def _create_layer(nodes: Mapping[str, Node], layout: str) -> Workload:
    node = nodes.get("conv") or nodes["max_pool"]
    x, *parameters = node.inputs
    input_shape = [x.shape["NHWC".index(axis)] for axis in layout]
    options = {**node.attributes, "layout": layout, "dtype": x.dtype}
    if node.op == "max_pool":
        has_indices = "max_pool_indices" in nodes  # Only ONNX has them.
        return (OnnxMaxPool2d if has_indices else MaxPool2d)(input_shape, return_indices=has_indices, **options)
    filter_shape = [parameters[0].shape["HWIO".index(axis)] for axis in DEFAULT_FILTER_LAYOUT[layout]]
    return Conv2d(input_shape, filter_shape, bias=len(parameters) > 1, **options)


def _create_name(operation: Operation, index: int, names: Mapping[Workload, str]) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", operation.name).strip("_")
    if not name[:1].isalpha():
        name = f"{re.sub(r'[^a-z0-9]+', '_', operation.type.lower())}_{name or index}"
    while name in names.values():
        name += f"_{index}"
    return name
