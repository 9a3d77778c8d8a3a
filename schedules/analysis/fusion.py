"""Groups the operations of an expression into stages, each of which is one loop nest.

An elementwise operation joins the last stage that it reads, as an epilogue. The node count of a stage is bounded, so
the time is linear in the size of the expression.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import te, tirx

from ..ir.expressions import (
    Expr,
    TensorDict,
    collect_nodes,
    collect_reads,
    get_node_id,
    inline_lets,
    is_read,
    substitute,
    transform,
)
from ..ir.machine import get_register_dtype
from .accesses import are_extents_equal, get_read_axes, is_elementwise_read
from .inlining import MAX_STAGE_NODES, inline_producers, remove_unused_outputs, round_as_stored
from .patterns import FilterGradient, Window
from .recognition import is_safe_in_any_lane, match_window_pattern
from .stage import Reduction, Stage

# A window's code repeats its epilogue for each vector of the tile.
MAX_WINDOW_EPILOGUE_NODES = 96


@dataclass
class _Group:
    """A stage under construction. `values` holds every tensor that it computes."""

    stage: Stage
    values: TensorDict
    node_count: int


def build_stages(inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[list[Stage], TensorDict]:
    """Return the stages in execution order, and the aliases.

    An alias is a cast from half precision. It uses its source's memory, since loading performs the same conversion.
    """
    operations = _sort_operations(inputs, outputs)
    results = TensorDict((tensor, None) for tensor in outputs)
    reader_counts = TensorDict()
    for source in (source for operation in operations for source in operation.input_tensors):
        reader_counts[source] = reader_counts.get(source, 0) + 1
    groups: list[_Group] = []
    aliases, positions = TensorDict(), TensorDict((tensor, -1) for tensor in inputs)
    for operation in operations:
        tensors = [operation.output(index) for index in range(operation.num_outputs)]
        position = max((positions[source] for source in operation.input_tensors), default=-1)
        source = _get_cast_source(operation)
        is_sole_reader = source is not None and reader_counts[source] == 1 and source not in results
        if position >= 0 and _can_fuse(operation, groups[position], aliases, is_sole_reader):
            _append_epilogue(groups[position], operation, tensors)
        elif source is not None and _is_widening(source, tensors[0]) and tensors[0] not in results:
            aliases[tensors[0]] = source
        else:
            position = len(groups)
            groups.append(_create_group(operation, tensors, aliases))
        positions.update((tensor, position) for tensor in tensors)
    stages = [
        replace(group.stage, outputs=tuple(group.values), values=tuple(group.values.values())) for group in groups
    ]
    stages = inline_producers(remove_unused_outputs(stages, outputs, aliases), [*outputs, *aliases.values()])
    return remove_unused_outputs(stages, outputs, aliases), aliases


def _sort_operations(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Return the operations that `outputs` depend on, each after those that it reads."""
    visited, operations = {tensor.op for tensor in inputs}, []
    pending = [(tensor.op, False) for tensor in reversed(outputs)]
    while pending:
        operation, is_expanded = pending.pop()
        if is_expanded:
            operations.append(operation)
        elif operation not in visited:
            if isinstance(operation, te.PlaceholderOp):
                raise ValueError(f"inputs must include the placeholder {operation.name!r}, which the expression reads")
            if not isinstance(operation, te.ComputeOp):
                raise TypeError(f"cannot compile {operation.name!r}: only te.compute stages are supported")
            visited.add(operation)
            pending += [(operation, True), *((source.op, False) for source in reversed(operation.input_tensors))]
    return operations


def _create_group(operation: Any, tensors: Sequence[Any], aliases: TensorDict) -> _Group:
    reduction, pattern = None, None
    if isinstance(operation.body[0], tirx.Reduce):
        reduction, pattern = _normalize_reduction(operation.body[0]), match_window_pattern(operation)
    if pattern is not None:
        image = pattern.images[0].args[0] if isinstance(pattern, Window) else pattern.image
        geometry = replace(pattern.geometry, stored_dtype=str(aliases.get(image, image).dtype))
        pattern = replace(pattern, geometry=geometry)
    values = reduction.results if reduction else inline_lets(list(operation.body))
    stage = Stage(str(operation.name), tuple(operation.axis), reduction, (), (), pattern)
    return _Group(stage, TensorDict(zip(tensors, values, strict=True)), len(collect_nodes(values, into_reads=False)))


def _normalize_reduction(node: Any) -> Reduction:
    starts = {axis.var: axis.var + axis.dom.min for axis in node.axis if not are_extents_equal([axis.dom.min], [0])}
    for variable in starts:  # A start may use earlier variables.
        earlier = {other: value for other, value in starts.items() if not other.same_as(variable)}
        [starts[variable]] = substitute([starts[variable]], earlier)

    def normalize(expressions: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(substitute(inline_lets(list(expressions)), starts))

    return Reduction(
        variables=tuple(axis.var for axis in node.axis),
        extents=normalize([axis.dom.extent for axis in node.axis]),
        condition=normalize([node.condition])[0],
        terms=normalize(node.source),
        initial=normalize(node.init or node.combiner.identity_element),
        reducer=node.combiner,
        results=tuple(tirx.Var("result", term.ty) for term in node.source),
    )


def _can_fuse(operation: Any, group: _Group, aliases: TensorDict, is_sole_cast: bool) -> bool:
    pattern = group.stage.pattern
    if isinstance(pattern, FilterGradient):
        # Its last step is a copy, which can round the sums and do nothing else.
        return (
            is_sole_cast and len(group.values) == 1 and _is_widening(operation.output(0), _get_cast_source(operation))
        )
    shape = [axis.dom.extent for axis in group.stage.axes]
    if isinstance(operation.body[0], tirx.Reduce) or not are_extents_equal(operation.output(0).shape, shape):
        return False
    bodies = inline_lets(list(operation.body))
    node_count = group.node_count + len(collect_nodes(bodies, into_reads=False))
    if node_count > (MAX_WINDOW_EPILOGUE_NODES if pattern else MAX_STAGE_NODES):
        return False
    for read in collect_reads(bodies):
        tensor = read.args[0]
        if tensor in group.values and not is_elementwise_read(read, operation.axis):
            return False
        if tensor in aliases and aliases[tensor] in group.values:
            return False
        has_constant_strides = all(isinstance(extent, tirx.IntImm) for extent in list(tensor.shape)[1:])
        if pattern and (get_read_axes(read, operation.axis) is None or not has_constant_strides):
            return False
    return pattern is None or all(map(is_safe_in_any_lane, bodies))


def _append_epilogue(group: _Group, operation: Any, tensors: Sequence[Any]) -> None:
    pairs = zip(operation.axis, group.stage.axes, strict=True)
    variables = {get_node_id(source_axis.var): axis.var.astype(source_axis.var.ty.dtype) for source_axis, axis in pairs}

    def rewrite(node: Expr) -> Expr:
        if is_read(node) and node.args[0] in group.values:
            return round_as_stored(group.values[node.args[0]])
        return variables.get(get_node_id(node), node)

    bodies = inline_lets(list(operation.body))
    group.values.update(zip(tensors, transform(bodies, rewrite), strict=True))
    group.node_count += len(collect_nodes(bodies, into_reads=False))


def _get_cast_source(operation: Any) -> Any:
    """Return the tensor that `operation` casts, if that is all it does."""
    body = operation.body[0]
    is_cast = len(operation.body) == 1 and isinstance(body, tirx.Cast) and is_read(body.value)
    return body.value.args[0] if is_cast and is_elementwise_read(body.value, operation.axis) else None


def _is_widening(source: Any, result: Any) -> bool:
    return get_register_dtype(str(source.dtype)) == str(result.dtype) != str(source.dtype)
