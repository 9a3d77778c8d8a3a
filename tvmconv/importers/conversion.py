"""Converts a model of any format to a graph: selects its outputs, lists its unsupported nodes, and widens float16."""

import difflib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from tvmconv.arguments import Shape
from tvmconv.graph.node import SOURCE_NAME, Graph, Node, create_input
from tvmconv.graph.operators import cast
from tvmconv.importers.source import ModelSource, Signature, TensorInfo

# Identifies a tensor in its file. None stands for an omitted optional input or output.
type TensorId = Hashable
# Nodes, with None for each omitted input.
type Operands = list[Any]

LFS_PREFIX = b"version https://git-lfs"

# What a converter raises for a node whose operands or attributes are unsupported or invalid.
_CONVERTER_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, MemoryError)


@dataclass(frozen=True)
class Operation:
    """One node of a model file. `convert` may omit trailing results, which then must have no consumer.

    `unsupported_reason` is set if the node is unsupported whatever its operands. If the node is not converted,
    `infer_outputs` returns a placeholder input (or None) for each output, so that its consumers can be examined too.
    """

    name: str
    type: str
    inputs: Sequence[TensorId]
    outputs: Sequence[TensorId]
    convert: Callable[[Operands], Node | Sequence[Node]]
    unsupported_reason: str | None = None
    infer_outputs: Callable[[Operands], Sequence[Node | None]] = lambda _: ()

    def format_type(self) -> str:
        """Return `type` for a message. A custom operator's type may contain control characters."""
        return self.type if self.type.isprintable() else repr(self.type)


class Conversion(NamedTuple):
    """The outcome for one operation. `operands` is None if one is unknown because its producer was not converted."""

    operation: Operation
    operands: Operands | None
    results: Sequence[Node | None]
    unsupported_reason: str | None


@dataclass(frozen=True)
class Model:
    """A decoded model file. `operations` are in topological order, and `tensors` are those that can be outputs.

    `load_constant` returns a tensor that is neither an input nor the output of an operation. Only a model
    that is read for its layers may return None, for a tensor of unknown shape.
    """

    name: str
    operations: Sequence[Operation]
    tensors: Mapping[Any, TensorInfo]
    inputs: Sequence[TensorId]
    outputs: Sequence[TensorId]
    load_constant: Callable[[Any], Node | None]

    def select_outputs(self, names: Sequence[str] | None) -> Self:
        """Keep only what the tensors `names` depend on. For None, keep the file's outputs, and all of its inputs."""
        outputs = list(dict.fromkeys(self.outputs if names is None else map(self._find_tensor, names)))
        if not outputs:
            raise ValueError(f"{self.name}: the model has no outputs")
        required, operations = set(outputs), []
        for operation in reversed(self.operations):
            if required.intersection(operation.outputs) - {None}:
                required.update(operation.inputs)
                operations.append(operation)
        inputs = [tensor for tensor in self.inputs if names is None or tensor in required]
        return replace(self, operations=operations[::-1], inputs=inputs, outputs=outputs)

    def _find_tensor(self, name: str) -> TensorId:
        tensors = {self.tensors[tensor].name: tensor for tensor in (*self.tensors, *self.outputs)}
        if name not in tensors:
            matches = " or ".join(map(repr, difflib.get_close_matches(name, tensors)))
            raise ValueError(f"{self.name}: no tensor is named {name!r}{f'; did you mean {matches}?' * bool(matches)}")
        return tensors[name]


def check_source(source: ModelSource) -> None:
    if source.content.startswith(LFS_PREFIX):
        raise ValueError(f"{source.name}: this is a Git LFS pointer, not a model; download the model with git lfs pull")


def format_error(error: BaseException) -> str:
    """Return the message of `error` as one printable line. It may quote names from the file."""
    message = " ".join(str(error).split())
    return message if message.isprintable() else ascii(message)


def create_signature(model: Model) -> Signature:
    """Return the signature of `model`, or raise ValueError if any operation has an `unsupported_reason`."""
    inputs, outputs = (tuple(model.tensors[tensor] for tensor in tensors) for tensors in (model.inputs, model.outputs))
    if failures := [
        (operation, operation.unsupported_reason) for operation in model.operations if operation.unsupported_reason
    ]:
        shapes: dict[str, Any] = {info.name: info.shape for info in inputs}
        if all(isinstance(size, int) for shape in shapes.values() for size in shape):
            convert_model(model, shapes)  # Its message also lists the nodes with unsupported attributes or operands.
        raise ValueError(f"{model.name}: {_describe_failures(failures)}")
    return Signature(inputs, outputs)


def convert_model(model: Model, shapes: Mapping[str, Shape]) -> Graph:
    """Return the graph of `model`, or raise one ValueError that lists all of its unsupported nodes."""
    try:
        inputs = {
            info.name: _create_input(info, shapes[info.name]) for info in map(model.tensors.__getitem__, model.inputs)
        }
        values: dict[TensorId, Node | None] = {tensor: inputs[model.tensors[tensor].name] for tensor in model.inputs}
        if failures := _find_failures(convert_operations(model, values, _widen_float16)):
            raise ValueError(_describe_failures(failures))
        outputs = {}
        for tensor in model.outputs:
            info, node = model.tensors[tensor], values.get(tensor) or _load_constant(model, tensor)
            with SOURCE_NAME.set(node.source):
                outputs[info.name] = cast(node, "float16") if info.dtype == "float16" else node
    except ValueError as error:
        raise ValueError(f"{model.name}: {error}") from None
    return Graph(inputs, outputs)


def convert_subgraph(model: Model, inputs: Sequence[Node]) -> list[Node]:
    """Return the outputs of `model`, which is nested in an operation, for the nodes `inputs`."""
    values: dict[TensorId, Node | None] = dict(zip(model.inputs, inputs, strict=True))
    if failures := _find_failures(convert_operations(model, values, _widen_float16)):
        raise ValueError(f"its subgraph has unsupported nodes ({_list_failures(failures)})")
    return [values.get(tensor) or _load_constant(model, tensor) for tensor in model.outputs]


def _create_input(info: TensorInfo, shape: Shape) -> Node:
    try:
        with SOURCE_NAME.set(info.name):
            return create_input(shape, info.dtype)
    except (ValueError, TypeError) as error:
        raise ValueError(f"input {info.name!r}: {error}") from None


def convert_operations(
    model: Model, values: dict[TensorId, Node | None], adapt_dtype: Callable[[Node], Node] = lambda node: node
) -> Iterator[Conversion]:
    """Convert each operation, past any that fail, and add its results to `values`, where None marks an unknown tensor.

    `adapt_dtype` is applied to each input, constant and result.
    """
    values.update({tensor: node and adapt_dtype(node) for tensor, node in values.items()})
    consumed = {*model.outputs, *(tensor for operation in model.operations for tensor in operation.inputs)} - {None}
    for operation in model.operations:
        with SOURCE_NAME.set(operation.name):
            for tensor in operation.inputs:
                if tensor is not None and tensor not in values:
                    values[tensor] = (constant := _load_operand(model, operation, tensor)) and adapt_dtype(constant)
            if any(tensor is not None and values[tensor] is None for tensor in operation.inputs):
                conversion = Conversion(operation, None, (), operation.unsupported_reason)
            else:
                output_count = max(
                    (i + 1 for i, output in enumerate(operation.outputs) if output in consumed), default=0
                )
                conversion = _convert_operation(operation, list(map(values.get, operation.inputs)), output_count)
            results = dict(zip(operation.outputs, conversion.results, strict=False))
            for tensor in set(operation.outputs) - {None}:
                values[tensor] = (result := results.get(tensor)) and adapt_dtype(result)
        yield conversion


def _load_operand(model: Model, operation: Operation, tensor: TensorId) -> Node | None:
    try:
        return model.load_constant(tensor)
    except ValueError:
        if operation.unsupported_reason is None:
            raise
        return None  # Such as the 4-bit weights of a quantised operator, which the error reports instead.


def _convert_operation(operation: Operation, operands: Operands, output_count: int) -> Conversion:
    if (reason := operation.unsupported_reason) is None:
        try:
            results = operation.convert(operands)
            results = [results] if isinstance(results, Node) else results
            if len(results) >= output_count:
                return Conversion(operation, operands, results, None)
            reason = f"only its first {len(results)} of {output_count} outputs can be computed"
        except _CONVERTER_ERRORS as error:
            message = format_error(error)
            reason = message if isinstance(error, ValueError) else f"invalid operands or attributes: {message}"
    return Conversion(operation, operands, operation.infer_outputs(operands), reason)


def _widen_float16(node: Node) -> Node:
    if node.dtype != "float16":
        return node
    with SOURCE_NAME.set(node.source):
        return cast(node.inputs[0] if node.op == "cast" else node, "float32")


def _load_constant(model: Model, tensor: TensorId) -> Node:
    node = model.load_constant(tensor)
    assert node is not None
    return node


def _find_failures(conversions: Iterable[Conversion]) -> list[tuple[Operation, str]]:
    return [
        (conversion.operation, conversion.unsupported_reason)
        for conversion in conversions
        if conversion.unsupported_reason
    ]


def _list_failures(failures: Sequence[tuple[Operation, str]]) -> str:
    names: dict[str, dict[str, list[str]]] = {}
    for operation, reason in failures:
        names.setdefault(reason, {}).setdefault(operation.format_type(), []).append(repr(operation.name))
    return "; ".join(
        f"{', '.join(f'{type_name} {", ".join(group)}' for type_name, group in groups.items())}: {reason}"
        for reason, groups in names.items()
    )


def _describe_failures(failures: Sequence[tuple[Operation, str]]) -> str:
    return (
        f"cannot compile {len(failures)} node{'s' * (len(failures) > 1)}: {_list_failures(failures)}. "
        "To cut the model before such nodes, name earlier tensors with outputs=[...] or --output"
    )
