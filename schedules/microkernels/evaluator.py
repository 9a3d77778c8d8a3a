"""Evaluates any expression of a stage over one tile, with one lane for each point."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import tirx

from ..analysis.loop_nest import INDEX_DTYPES, LoopNest
from ..ir.affine import AffineVector, apply_affine
from ..ir.builder import Builder, Index, Variable, View
from ..ir.expressions import (
    DIVISIONS,
    Expr,
    get_lane_count,
    get_node_id,
    get_operands,
    get_scalar_dtype,
    is_conditional,
    is_read,
    may_trap,
)
from ..ir.integers import round_up_to_power_of_two
from ..ir.machine import Machine, get_register_dtype
from ..ir.operations import create_operation, match_lanes, to_register_constant
from ..ir.vectors import broadcast, create_prefix_mask, reduce_mask
from ..ir.wide_vectors import gather_elements, load_affine, load_guarded, store_affine
from .tiling import Tile, get_coordinates

type Value = Expr | AffineVector


class TileEvaluator:
    """Index arithmetic stays affine as long as it can, so that reads become whole-vector loads.

    A branch that may read out of bounds or trap runs only if some lane takes it, and under the mask of those lanes.
    """

    def __init__(
        self, builder: Builder, machine: Machine, nest: LoopNest, memory: Mapping[Any, View], tile: Tile
    ) -> None:
        self._builder, self._machine, self._nest, self._memory = builder, machine, nest, memory
        self._count = math.prod(segment.size for segment in tile)
        self._width = round_up_to_power_of_two(self._count)
        variables = [(variable, AffineVector.from_index(0)) for variable in nest.zero_variables]
        variables += zip((segment.loop.variable for segment in tile), get_coordinates(tile), strict=True)
        self._values: ChainMap[int, Value] = ChainMap({get_node_id(variable): value for variable, value in variables})
        # The lanes that take the current branch. None is all of them.
        self._mask: Expr | None = None

    def evaluate(self, expressions: Sequence[Expr]) -> list[Expr]:
        """Return the vector of each expression."""
        self._evaluate_nodes(expressions)
        return [broadcast(self._get_expr(expression), self._width) for expression in expressions]

    def evaluate_index(self, expression: Expr) -> Index:
        """Return the value of an int64 expression that is the same in all lanes."""
        self._evaluate_nodes([expression])
        return self._get_expr(expression)

    def store_outputs(self, results: Sequence[Expr] = ()) -> None:
        """Evaluate the stage's values, given the `results` of its reduction, and store them."""
        stage = self._nest.stage
        if stage.reduction:
            pairs = zip(stage.reduction.results, results, strict=True)
            self._values.update({get_node_id(variable): self._builder.bind_value(value) for variable, value in pairs})
        values = [self._builder.bind_value(value) for value in self.evaluate(stage.values)]
        for access, value in zip(self._nest.writes, values, strict=True):
            self._evaluate_nodes([access.offset])
            offsets = self._values[get_node_id(access.offset)]
            store_affine(self._builder, self._machine, self._memory[access.tensor], offsets, value)

    def _evaluate_nodes(self, roots: Sequence[Expr]) -> None:
        nodes = self._collect_unconditional(roots)
        for node_id in sorted(nodes, key=self._nest.positions.__getitem__):
            self._values[node_id] = self._evaluate_node(nodes[node_id])

    def _collect_unconditional(self, roots: Sequence[Expr], into_branches: bool = True) -> dict[int, Expr]:
        """Return the unevaluated nodes that `roots` need whichever branches are taken."""
        nodes: dict[int, Expr] = {}
        pending = list(roots)
        while pending:
            node = pending.pop()
            if (node_id := get_node_id(node)) in nodes or node_id in self._values:
                continue
            nodes[node_id], dependencies = node, self._nest.get_dependencies(node)
            if not self._needs_branch(node):
                pending += dependencies
                continue
            pending.append(dependencies[0])
            if into_branches:
                first, second = (self._collect_unconditional([branch], False) for branch in dependencies[1:])
                pending += [first[shared_id] for shared_id in first.keys() & second.keys()]
        return nodes

    def _needs_branch(self, node: Expr) -> bool:
        return is_conditional(node) and any(get_node_id(n) in self._nest.unsafe_ids for n in get_operands(node)[1:])

    def _get_expr(self, node: Expr) -> Expr:
        value = self._values[get_node_id(node)]
        return value.to_expr(get_scalar_dtype(node)) if isinstance(value, AffineVector) else value

    def _evaluate_node(self, node: Expr) -> Value:
        if is_read(node):
            return self._bind_result(node, self._emit_read(node))
        if self._needs_branch(node):
            return self._emit_branches(node)
        if not (operands := get_operands(node)):
            if isinstance(node, tirx.IntImm | tirx.Var) and get_scalar_dtype(node) in INDEX_DTYPES:
                return AffineVector.from_index(node.value if isinstance(node, tirx.IntImm) else node.astype("int64"))
            return to_register_constant(node)
        values = [self._values[get_node_id(operand)] for operand in operands]
        if all(isinstance(value, AffineVector) for value in values):
            if get_node_id(node) in self._nest.lossless_cast_ids:
                return values[0]
            if len(values) == 2 and (result := apply_affine(node, *values)) is not None:
                return self._bind_result(node, result)
        arguments = list(map(self._get_expr, operands))
        if isinstance(node, DIVISIONS) and may_trap(node) and max(map(get_lane_count, arguments)) > 1:
            dividend, divisor = match_lanes(arguments)
            one = broadcast(tirx.const(1, get_scalar_dtype(divisor)), self._width)
            arguments = [dividend, self._builder.bind_value(tirx.Select(self._get_active_lanes(), divisor, one))]
        return self._bind_result(node, create_operation(node)(self._builder, arguments))

    def _bind_result(self, node: Expr, value: Value) -> Value:
        if isinstance(value, AffineVector):
            base = self._builder.bind_value(value.base) if value.alignment else 0
            return AffineVector(base, value.offsets, value.alignment)
        # A product that is used once stays an operand of its sum, so that the two become one multiply-add.
        is_inline = isinstance(node, tirx.Mul) and self._nest.use_counts[get_node_id(node)] <= 1
        if not isinstance(value, tirx.IntImm) and not (is_inline and "float" in get_scalar_dtype(node)):
            value = self._builder.bind_value(value)
        if get_scalar_dtype(node) == "int64" and get_lane_count(value) == 1:
            return AffineVector.from_index(value.value if isinstance(value, tirx.IntImm) else value)
        return value

    def _get_active_lanes(self) -> Expr:
        return create_prefix_mask(self._count) if self._mask is None else self._mask

    def _emit_read(self, read: Expr) -> Expr:
        access = self._nest.reads[get_node_id(read)]
        view, offsets = self._memory[access.tensor], self._values[get_node_id(access.offset)]
        mask = self._mask if get_node_id(read) in self._nest.unsafe_ids else None
        if not isinstance(offsets, AffineVector):
            return gather_elements(self._builder, view, offsets, min(self._count, get_lane_count(offsets)), mask)
        if mask is None or offsets.is_uniform:
            return load_affine(self._builder, self._machine, view, offsets)
        return load_guarded(self._builder, self._machine, view, offsets, mask)

    def _emit_branches(self, node: Expr) -> Value:
        builder, (condition, *branches) = self._builder, get_operands(node)
        test = self._get_expr(condition)
        if isinstance(test, tirx.IntImm):
            self._evaluate_nodes([branch := branches[not test.value]])
            return self._values[get_node_id(branch)]
        zero = tirx.const(0, get_register_dtype(get_scalar_dtype(node)))
        result, outer_mask = Variable(builder, broadcast(zero, self._width), "selected"), self._mask
        for branch, is_taken in zip(branches, (test, tirx.Not(test)), strict=True):
            if get_lane_count(test) > 1:
                is_taken = self._mask = builder.bind_value(tirx.And(is_taken, self._get_active_lanes()))
            with builder.open_if(reduce_mask("or", is_taken)):
                self._values = self._values.new_child()
                [value] = self.evaluate([branch])
                result.set(tirx.Select(broadcast(is_taken, self._width), value, result.value))
                self._values = self._values.parents
            self._mask = outer_mask
        return self._bind_result(node, result.value)
