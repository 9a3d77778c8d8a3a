"""Decodes a TFLite flatbuffer into plain records, all at once, so that damage anywhere in it is one error."""

import inspect
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import tflite

from tvmconv.arguments import Shape
from tvmconv.importers.conversion import check_source
from tvmconv.importers.source import ModelSource

# An operator's options, by the names of the schema's accessors. An absent option is 0, as in TFLite's runtime.
type Options = dict[str, Any]


class SparseAxis(NamedTuple):
    """One level of a sparse tensor's traversal. It is dense if `segments` is None, else in compressed-row format."""

    axis: int
    dense_size: int
    segments: np.ndarray | None
    indices: np.ndarray | None


class Sparsity(NamedTuple):
    """The axis `rank + i` of `levels` indexes within a block of the tensor's axis `block_axes[i]`."""

    levels: Sequence[SparseAxis]
    block_axes: Shape


class Tensor(NamedTuple):
    name: str
    shape: tuple[int | None, ...]
    dtype: str
    data: memoryview
    is_quantized: bool
    sparsity: Sparsity | None


class Operator(NamedTuple):
    """`inputs` and `outputs` index the subgraph's tensors. An omitted input is None."""

    type: str
    inputs: Sequence[int | None]
    outputs: Sequence[int]
    options: Options


class Subgraph(NamedTuple):
    """`signature_names` are the names that the exported function gives to the input and output tensors."""

    tensors: Sequence[Tensor]
    operators: Sequence[Operator]
    inputs: Sequence[int]
    outputs: Sequence[int]
    signature_names: dict[int, str]


def list_enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


_OPERATOR_NAMES = list_enum_names(tflite.BuiltinOperator)
_TYPE_NAMES = list_enum_names(tflite.TensorType)
_BUILTIN_CODE_SLOT = 10


def decode_subgraphs(source: ModelSource) -> list[Subgraph]:
    """Return the file's subgraphs, of which the first is the model."""
    check_source(source)
    if source.content[4:8] != b"TFL3":
        raise ValueError(f"{source.name}: this is not a TFLite model: it lacks the file identifier TFL3")
    try:
        model = tflite.Model.GetRootAs(source.content)
        buffers = [_decode_buffer(buffer, source.content) for buffer in _list_vector(model, "Buffers")]
        types = list(map(_decode_operator_type, _list_vector(model, "OperatorCodes")))
        subgraphs = [_decode_subgraph(subgraph, buffers, types) for subgraph in _list_vector(model, "Subgraphs")]
        for signature in reversed(_list_vector(model, "SignatureDefs")):
            entries = _list_vector(signature, "Outputs") + _list_vector(signature, "Inputs")
            names = {entry.TensorIndex(): _decode_text(entry.Name()) for entry in entries}
            subgraphs[signature.SubgraphIndex()].signature_names.update(names)
        if not subgraphs:
            raise ValueError("no subgraph")
    except (struct.error, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"{source.name}: the TFLite file is truncated or damaged") from error
    return subgraphs


def _list_vector(table: Any, field: str) -> list[Any]:
    return list(map(getattr(table, field), range(getattr(table, f"{field}Length")())))


def _decode_text(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


def _decode_buffer(buffer: Any, content: bytes) -> memoryview:
    if buffer.Offset() > 1:  # The data follows the flatbuffer, which cannot exceed 2 GB.
        return np.frombuffer(content, "uint8", buffer.Size(), buffer.Offset()).data
    return buffer.DataAsNumpy().data if buffer.DataLength() else memoryview(b"")


def _decode_operator_type(code: Any) -> str:
    # The runtime takes the larger of the two fields. The package's BuiltinCode() ignores the newer one below 127.
    builtin_code = code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, flatbuffers.number_types.Int32Flags)
    builtin_code = max(builtin_code, code.DeprecatedBuiltinCode())
    if builtin_code == tflite.BuiltinOperator.CUSTOM:
        return f"CUSTOM:{_decode_text(code.CustomCode())}"
    return _OPERATOR_NAMES.get(builtin_code, f"BUILTIN_{builtin_code}")


def _decode_subgraph(subgraph: Any, buffers: Sequence[memoryview], types: Sequence[str]) -> Subgraph:
    tensors = [_decode_tensor(tensor, buffers) for tensor in _list_vector(subgraph, "Tensors")]
    check_index = range(len(tensors)).index
    operators = [_decode_operator(operator, types, check_index) for operator in _list_vector(subgraph, "Operators")]
    inputs, outputs = (list(map(check_index, _list_vector(subgraph, field))) for field in ("Inputs", "Outputs"))
    return Subgraph(tensors, operators, inputs, outputs, {})


def _decode_tensor(tensor: Any, buffers: Sequence[memoryview]) -> Tensor:
    data = buffers[tensor.Buffer()] if tensor.Buffer() else memoryview(b"")
    shape = (not data and _list_vector(tensor, "ShapeSignature")) or _list_vector(tensor, "Shape")
    dtype = _TYPE_NAMES.get(tensor.Type(), f"type_{tensor.Type()}").lower()
    quantization, sparsity = tensor.Quantization(), tensor.Sparsity()
    return Tensor(
        _decode_text(tensor.Name()),
        tuple(None if size < 0 else size for size in shape),
        dtype,
        data,
        "float" not in dtype and bool(quantization and (quantization.ScaleLength() or quantization.DetailsType())),
        sparsity and _decode_sparsity(sparsity),
    )


def _decode_sparsity(sparsity: Any) -> Sparsity:
    levels = []
    for axis, level in zip(
        _list_vector(sparsity, "TraversalOrder"), _list_vector(sparsity, "DimMetadata"), strict=True
    ):
        segments = _decode_union(tflite.SparseIndexVector, level.ArraySegmentsType(), level.ArraySegments())
        indices = _decode_union(tflite.SparseIndexVector, level.ArrayIndicesType(), level.ArrayIndices())
        if level.Format() == tflite.DimensionType.DENSE:
            levels.append(SparseAxis(axis, level.DenseSize(), None, None))
        else:
            levels.append(SparseAxis(axis, 0, segments["ValuesAsNumpy"], indices["ValuesAsNumpy"]))
    return Sparsity(levels, tuple(_list_vector(sparsity, "BlockMap")))


def _decode_operator(operator: Any, types: Sequence[str], check_index: Callable[[int], int]) -> Operator:
    options: Options = defaultdict(int)
    options |= {"CustomOptions": bytes(_list_vector(operator, "CustomOptions"))}
    options |= _decode_union(tflite.BuiltinOptions, operator.BuiltinOptionsType(), operator.BuiltinOptions())
    options |= _decode_union(tflite.BuiltinOptions2, operator.BuiltinOptions2Type(), operator.BuiltinOptions2())
    inputs = [None if index == -1 else check_index(index) for index in _list_vector(operator, "Inputs")]
    outputs = list(map(check_index, _list_vector(operator, "Outputs")))
    return Operator(types[operator.OpcodeIndex()], inputs, outputs, options)


def _decode_union(union: type, member: int, table: Any) -> dict[str, Any]:
    """Return the result of each accessor that takes no argument, or nothing for an absent or unknown member."""
    if not member or table is None or (name := list_enum_names(union).get(member)) is None:
        return {}
    record = getattr(tflite, name)()
    record.Init(table.Bytes, table.Pos)
    accessors = {field: member for field, member in vars(type(record)).items() if inspect.isfunction(member)}
    return {field: accessor(record) for field, accessor in accessors.items() if accessor.__code__.co_argcount == 1}
