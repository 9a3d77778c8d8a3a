"""A stage as loops over flat buffers, with the stride of each access along each loop."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, sym, tirx

from ..ir.builder import Index, as_expr, as_index
from ..ir.expressions import (
    DIVISIONS,
    Expr,
    collect_nodes,
    get_node_id,
    get_operands,
    get_scalar_dtype,
    is_conditional,
    is_read,
    may_trap,
)
from ..ir.operations import estimate_instruction_count
from .reducers import get_neutral_elements
from .stage import Stage

INDEX_DTYPES = ("int32", "int64")
# TVM's analyser takes time proportional to the size of an expression as a tree.
_MAX_ANALYZED_NODES = 200


@dataclass(frozen=True, eq=False)
class Loop:
    variable: Expr
    extent: Index
    # The extent is not a function of the arguments' shapes alone, and must be evaluated inside the outer loops.
    is_irregular: bool = False


@dataclass(frozen=True, eq=False)
class Access:
    """An element of `tensor`, at the flat int64 `offset`."""

    tensor: Any
    offset: Expr
    # By variable id: the constant step of `offset`, or None if it has none. Other variables have no effect.
    strides: dict[int, int | None]

    def get_stride(self, loop: Loop) -> int | None:
        return self.strides.get(get_node_id(loop.variable), 0)


class LoopNest:
    """Loops of extent 1 are removed, and adjacent loops are merged wherever every access is contiguous across them.

    A merged loop keeps the inner variable. The variables in `zero_variables` are 0 throughout.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage, reduction = stage, stage.reduction
        self.neutral_elements = get_neutral_elements(reduction.reducer) if reduction else None
        spatial = [Loop(axis.var, as_index(axis.dom.extent)) for axis in stage.axes]
        pairs = list(zip(reduction.variables, reduction.extents, strict=True)) if reduction else []
        own_ids = {get_node_id(variable) for variable in (*(loop.variable for loop in spatial), *(v for v, _ in pairs))}
        reduced = [Loop(variable, as_index(extent), _is_irregular(extent, own_ids)) for variable, extent in pairs]
        self._analyzer = sym.Analyzer()
        for loop in (*spatial, *reduced):
            if not loop.is_irregular and not _has_extent(loop, 0):
                self._analyzer.bind(loop.variable, ir.Range(as_expr(loop.extent).astype(loop.variable.ty.dtype)))

        # The reduction's terms, replaced by a value without effect where its condition is false.
        self.terms = self._guard_terms()
        self._roots = [*stage.expressions, *self.terms, *(loop.extent for loop in reduced if loop.is_irregular)]
        nodes = collect_nodes(self._roots)
        self.reads = {get_node_id(n): self._create_access(n.args[0], get_operands(n)) for n in nodes if is_read(n)}
        self.writes = [self._create_access(tensor, [loop.variable for loop in spatial]) for tensor in stage.outputs]
        self.has_side_effects = any(may_trap(node) and not isinstance(node, DIVISIONS) for node in nodes)
        self.instruction_count = estimate_instruction_count(collect_nodes(self._roots, into_reads=False))
        self._index_nodes()
        loops = [loop for loop in (*spatial, *reduced) if not _has_extent(loop, 1)]
        self._dominant_access = max(
            self.reads.values(), key=lambda a: sum(a.get_stride(loop) != 0 for loop in loops), default=self.writes[0]
        )

        if self.neutral_elements and not any(loop.is_irregular for loop in reduced):
            reduced.sort(key=lambda loop: -self.get_dominant_stride(loop))
        self.zero_variables: list[Expr] = []
        self.spatial_loops, self.reduce_loops = self._merge_loops(spatial), self._merge_loops(reduced)
        self.is_empty = any(_has_extent(loop, 0) for loop in spatial)

    def get_dependencies(self, node: Expr) -> list[Expr]:
        """Return the operands of `node`. That of a read is its flat offset."""
        return [self.reads[get_node_id(node)].offset] if is_read(node) else get_operands(node)

    def get_dominant_stride(self, loop: Loop) -> float:
        """Return the distance between the elements that `loop` visits in the largest read, or infinity."""
        return abs(self._dominant_access.get_stride(loop) or math.inf)

    def has_constant_strides(self, loop: Loop) -> bool:
        return all(access.get_stride(loop) is not None for access in (*self.writes, *self.reads.values()))

    def _guard_terms(self) -> tuple[Expr, ...]:
        if (reduction := self.stage.reduction) is None:
            return ()
        if isinstance(reduction.condition, tirx.IntImm) and reduction.condition.value:
            return reduction.terms
        fills = self.neutral_elements or [tirx.const(0, term.ty.dtype) for term in reduction.terms]
        pairs = zip(reduction.terms, fills, strict=True)
        return tuple(tirx.Select(reduction.condition, term, fill.astype(term.ty.dtype)) for term, fill in pairs)

    def _create_access(self, tensor: Any, indices: Sequence[Expr]) -> Access:
        offset = as_expr(0)
        for index, extent in zip(indices, self.stage.get_storage_shape(tensor), strict=True):
            offset = offset * as_expr(as_index(extent)) + index.astype("int64")
        if any(isinstance(node, DIVISIONS) for node in collect_nodes(offset)) and _is_analyzable(offset):
            # A reshape divides an offset and multiplies it again.
            simplified = self._analyzer.simplify(offset)
            offset = simplified if None not in _get_strides(simplified).values() else offset
        return Access(tensor, offset, _get_strides(offset))

    def _index_nodes(self) -> None:
        """Order the nodes for evaluation, and find those that are only valid under their guards."""
        nodes = collect_nodes(
            [*self._roots, *(access.offset for access in self.writes)], get_children=self.get_dependencies
        )
        has_guards = any(map(is_conditional, nodes))
        self.positions = {get_node_id(node): position for position, node in enumerate(nodes)}
        self.use_counts = Counter(
            get_node_id(dependency) for node in nodes for dependency in self.get_dependencies(node)
        )
        self.unsafe_ids: set[int] = set()
        self.lossless_cast_ids: set[int] = set()
        for node in nodes:
            is_unsafe = may_trap(node) or any(get_node_id(n) in self.unsafe_ids for n in self.get_dependencies(node))
            if has_guards and (is_unsafe or (is_read(node) and not self._is_in_bounds(node))):
                self.unsafe_ids.add(get_node_id(node))
            if isinstance(node, tirx.Cast) and self._is_lossless(node):
                self.lossless_cast_ids.add(get_node_id(node))

    def _is_in_bounds(self, read: Expr) -> bool:
        return all(
            _is_analyzable(index) and self._analyzer.can_prove(tirx.And(index >= 0, index < extent))
            for index, extent in zip(get_operands(read), read.args[0].shape, strict=True)
        )

    def _is_lossless(self, cast: Expr) -> bool:
        if get_scalar_dtype(cast) not in INDEX_DTYPES or get_scalar_dtype(cast.value) not in INDEX_DTYPES:
            return False
        if get_scalar_dtype(cast) == "int64":
            return True
        bound = self._analyzer.const_int_bound(cast.value) if _is_analyzable(cast.value) else None
        return bound is not None and -(2**31) <= bound.min_value <= bound.max_value < 2**31

    def _merge_loops(self, loops: Iterable[Loop]) -> tuple[Loop, ...]:
        coordinates = {get_node_id(node) for node in collect_nodes(self._roots, into_reads=False)}
        merged: list[Loop] = []
        for loop in loops:
            if _has_extent(loop, 1):
                self.zero_variables.append(loop.variable)
                continue
            pair = [*merged[-1:], loop]
            is_regular = not any(
                coordinate.is_irregular or get_node_id(coordinate.variable) in coordinates for coordinate in pair
            )
            if merged and is_regular and self._is_contiguous(*pair):
                outer = merged.pop()
                self.zero_variables.append(outer.variable)
                loop = replace(loop, extent=outer.extent * loop.extent)
            merged.append(loop)
        return tuple(merged)

    def _is_contiguous(self, outer: Loop, inner: Loop) -> bool:
        strides = [
            (access.get_stride(outer), access.get_stride(inner)) for access in (*self.writes, *self.reads.values())
        ]
        return isinstance(inner.extent, int) and all(b is not None and a == b * inner.extent for a, b in strides)


def _has_extent(loop: Loop, extent: int) -> bool:
    return isinstance(loop.extent, int) and loop.extent == extent


def _is_irregular(extent: Expr, loop_variable_ids: set[int]) -> bool:
    return any(is_read(node) or get_node_id(node) in loop_variable_ids for node in collect_nodes(extent))


def _is_analyzable(expression: Expr) -> bool:
    """Return whether `expression` is small as a tree, and is arithmetic on indices alone."""
    sizes: dict[int, int] = {}
    for node in collect_nodes(expression):
        sizes[get_node_id(node)] = size = 1 + sum(sizes[get_node_id(operand)] for operand in get_operands(node))
        if size > _MAX_ANALYZED_NODES or is_read(node) or get_scalar_dtype(node) not in (*INDEX_DTYPES, "bool"):
            return False
    return True


def _get_strides(offset: Expr) -> dict[int, int | None]:
    strides: dict[int, dict[int, int | None]] = {}
    for node in collect_nodes(offset):
        operands = get_operands(node)
        factors: Sequence[int | None] = [None] * len(operands)
        if all(get_scalar_dtype(operand) in INDEX_DTYPES for operand in (node, *operands)):
            if isinstance(node, tirx.Add | tirx.Sub):
                factors = 1, 1 if isinstance(node, tirx.Add) else -1
            elif isinstance(node, tirx.Mul):
                factors = [other.value if isinstance(other, tirx.IntImm) else None for other in reversed(operands)]
            elif isinstance(node, tirx.Cast) and get_scalar_dtype(node) == "int64":
                factors = [1]
        node_strides: dict[int, int | None] = {get_node_id(node): 1} if isinstance(node, tirx.Var) else {}
        for operand, factor in zip(operands, factors, strict=True):
            for variable_id, stride in strides[get_node_id(operand)].items():
                previous = node_strides.get(variable_id, 0)
                is_linear = factor is not None and stride is not None and previous is not None
                node_strides[variable_id] = previous + factor * stride if is_linear else None  # type: ignore[operator]
        strides[get_node_id(node)] = node_strides
    return strides[get_node_id(offset)]
