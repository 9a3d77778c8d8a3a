"""Finds the converter of an ONNX node, or the reason why it has none."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from tvmconv.graph.node import Node
from tvmconv.importers.conversion import Operands
from tvmconv.importers.onnx.decoding import load_tensor
from tvmconv.importers.onnx.operators import (  # noqa: F401 (each registers its converters)
    elementwise,
    indexing,
    matrices,
    normalization,
    reductions,
    resize,
    shapes,
    windows,
)
from tvmconv.importers.onnx.operators.registry import CONVERTERS, Converter

MIN_OPSET = 7

# By a regular expression for the operator type.
_UNSUPPORTED_REASONS = {
    r"Loop|Scan|SequenceMap": "control flow is not supported",
    r"LSTM|GRU|RNN": "recurrent layers are not supported",
    r"NonMaxSuppression|Unique|Compress": "its output shape depends on the input data",
    r".*([Qq]uantize|QLinear|QGemm|Integer).*": "quantised operators are not supported",
    r".*Sequence.*|Optional.*": "sequences and optional values are not supported",
    r"DeformConv": "deformable convolutions are not supported",
    r".*": "this operator is not supported",
}

_get_signature = functools.cache(inspect.signature)


def find_converter(node: ir.Node, opset: int) -> tuple[Callable[[Operands], Node | Sequence[Node]], str | None]:
    """Return a function that converts `node`, and the reason if it is unsupported whatever its operands."""
    operator_type = f"{node.domain}.{node.op_type}" if node.domain else node.op_type

    def convert(operands: Operands) -> Node | Sequence[Node]:
        converter = CONVERTERS[operator_type]
        context = {"opset": opset, "output_count": len(node.outputs)}
        keywords = {name: value for name, value in context.items() if name in _get_signature(converter).parameters}
        keywords |= {_to_snake_case(name): _decode_attribute(attribute) for name, attribute in node.attributes.items()}
        return converter(*operands, **keywords)

    if operator_type in CONVERTERS:
        return convert, _check_version(node, opset) or _check_attributes(node, CONVERTERS[operator_type])
    return convert, next(
        text for regex, text in _UNSUPPORTED_REASONS.items() if re.fullmatch(regex, operator_type, re.S)
    )


def _check_version(node: ir.Node, opset: int) -> str | None:
    if node.domain:
        return None
    if opset > (latest := onnx.defs.onnx_opset_version()):
        return f"opset {opset} is newer than {latest}, the latest that the installed onnx defines"
    if opset < MIN_OPSET and not (
        onnx.defs.has(node.op_type, MIN_OPSET) and onnx.defs.get_schema(node.op_type, MIN_OPSET).since_version <= opset
    ):
        return f"opset {opset} is older than {MIN_OPSET}; upgrade the model with onnx.version_converter"
    return None


def _check_attributes(node: ir.Node, converter: Converter) -> str | None:
    parameters = _get_signature(converter).parameters
    known = {*parameters, *(windows.WINDOW_ATTRIBUTES if "attributes" in parameters else ())}
    unknown = [name for name in node.attributes if _to_snake_case(name) not in known]
    return f"the attribute {unknown[0]!r} is not supported" if unknown else None


def _to_snake_case(name: str) -> str:
    return re.sub("[A-Z]", r"_\g<0>", name).lower()


def _decode_attribute(attribute: ir.Attr) -> Any:
    return load_tensor(attribute.value) if attribute.type == ir.AttributeType.TENSOR else attribute.value
