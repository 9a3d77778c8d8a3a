"""Separates the terms of a reduction from their guards, and proves that a window template may reduce them.

A template starts each accumulator from its first term. Where a guard is false it either skips the term or substitutes
the reducer's identity. Both are correct only if that identity is neutral.
"""

import math
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from ..ir.builder import as_index
from ..ir.expressions import (
    Expr,
    collect_nodes,
    collect_reads,
    collect_variables,
    find_expression_index,
    get_llvm_intrinsic_name,
    get_node_id,
    get_operands,
    get_scalar_dtype,
    inline_lets,
    is_conditional,
    is_maximum,
    is_read,
    substitute,
    transform,
)
from ..ir.machine import get_register_dtype
from .index_forms import IndexSpace, MismatchError, require
from .reducers import get_neutral_elements

# A tile repeats its terms for each tap and vector. This also bounds the depth of the recursion on them.
_MAX_NODE_COUNT = 256


class GuardedTerms:
    """The reduction of a `te.compute` operation: `terms[i]` counts where all of `guard_sets[i]` hold.

    A guard depends on indices only. `reads` are the distinct reads of the terms. Raise `MismatchError` if the reducer
    does not suit a window template.
    """

    def __init__(self, op: Any) -> None:
        reduction = op.body[0]
        self.op, self.reducer = op, reduction.combiner
        self.reduce_variables = [axis.var for axis in reduction.axis]
        require(not reduction.init and all(_is_constant(axis.dom.min, 0) for axis in reduction.axis))
        extents = {get_node_id(axis.var): as_index(axis.dom.extent) for axis in (*op.axis, *reduction.axis)}
        require(all(extent > 0 for extent in extents.values() if isinstance(extent, int)))
        self.space = IndexSpace(extents)

        identities, results = list(self.reducer.identity_element), list(self.reducer.result)
        require(all(isinstance(identity, tirx.IntImm | tirx.FloatImm) for identity in identities))
        parameters = {*self.reducer.lhs, *self.reducer.rhs}
        require(set(collect_variables(results)) <= parameters and not collect_reads(results))
        neutral_elements = get_neutral_elements(self.reducer)
        is_single = neutral_elements is not None and len(results) == 1
        has_neutral_identity = neutral_elements is not None and all(
            _is_constant(element, identity.value)
            for element, identity in zip(neutral_elements, identities, strict=True)
        )
        self.is_sum = is_single and has_neutral_identity and isinstance(results[0], tirx.Add)
        self.is_maximum = is_single and has_neutral_identity and is_maximum(results[0])

        condition, *sources = inline_lets([reduction.condition, *reduction.source])
        require(len(collect_nodes([condition, *sources, *results])) <= _MAX_NODE_COUNT)
        pairs = list(map(self._extract_guards, sources, identities, strict=True))
        self.terms = [term for term, _ in pairs]
        self.guard_sets = [[*guards, *_split_conjunction(condition)] for _, guards in pairs]
        if is_single and not has_neutral_identity and _is_extremum(results[0]):
            # An extremum is idempotent, so every term may include the identity.
            self.terms = self._combine(identities, self.terms)
        elif not has_neutral_identity:
            self._require_neutral_identity(identities)

        reads = collect_reads(self.terms)
        self.reads = [read for index, read in enumerate(reads) if find_expression_index(read, reads) == index]
        require("bool" not in map(get_scalar_dtype, [*self.terms, *self.reads]))
        has_read_factors = all(is_read(remove_widening(factor)) for factor in get_operands(self.terms[0]))
        is_multiplication = isinstance(self.terms[0], tirx.Mul) and has_read_factors
        self.is_product = self.is_sum and is_multiplication and len(self.reads) == 2
        self.dtype = get_register_dtype(get_scalar_dtype(self.terms[0]))

    def _extract_guards(self, term: Expr, identity: Expr) -> tuple[Expr, list[Expr]]:
        """Return `term` without the guards that replace it with `identity`, and those guards."""
        value, guards = _extract_outer_guards(term, identity)
        if self.is_sum and isinstance(value, tirx.Mul | tirx.Div):
            (a, a_guards), (b, b_guards) = (_extract_outer_guards(operand, identity) for operand in get_operands(value))
            # 0 * b is 0 only for a finite b. A convolution's padding is skipped whatever its weights are.
            if isinstance(value, tirx.Mul) and all(
                _is_finite(factor) or is_read(remove_widening(factor)) for factor in (a, b)
            ):
                return tirx.Mul(a, b), guards + a_guards + b_guards
            if isinstance(value, tirx.Div) and _is_finite(value.b) and value.b.value:
                return tirx.Div(a, value.b), guards + a_guards
        return value, guards

    def _combine(self, old: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        arguments = zip([*self.reducer.lhs, *self.reducer.rhs], [*old, *new], strict=True)
        return substitute(list(self.reducer.result), dict(arguments))

    def _require_neutral_identity(self, identities: Sequence[Expr]) -> None:
        """Prove it for a reducer that selects one of its operands, such as an argmax, from the terms' bounds."""
        accumulators = list(self.reducer.lhs)
        for expected, results in (
            (self.terms, self._combine(identities, self.terms)),
            (accumulators, self._combine(accumulators, identities)),
        ):
            folded = transform([*results, *expected], self._fold_condition)
            require(all(a.same_as(b) for a, b in zip(folded, folded[len(results) :], strict=False)))

    def _fold_condition(self, node: Expr) -> Expr:
        operands = get_operands(node)
        if is_conditional(node) and isinstance(operands[0], tirx.IntImm):
            return operands[1 if operands[0].value else 2]
        if isinstance(node, tirx.And | tirx.Or):
            return tirx.all(*operands) if isinstance(node, tirx.And) else tirx.any(*operands)
        if isinstance(node, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
            try:
                low, high = self.space.get_bounds(self.space.parse_margin(node))
            except MismatchError:
                return node
            return tirx.const(low >= 0, "bool") if low >= 0 or high < 0 else node
        return node


def remove_widening(expr: Expr) -> Expr:
    """Return the operand of a cast from half precision, since loading performs the same conversion."""
    if isinstance(expr, tirx.Cast) and get_register_dtype(get_scalar_dtype(expr.value)) == get_scalar_dtype(expr):
        return expr.value
    return expr


def _extract_outer_guards(term: Expr, identity: Expr) -> tuple[Expr, list[Expr]]:
    if not (source := remove_widening(term)).same_as(term):
        value, guards = _extract_outer_guards(source, identity)
        return tirx.Cast(term.ty.dtype, value), guards
    if not (is_conditional(term) and _is_constant(get_operands(term)[2], identity.value)):
        return term, []
    condition, value, otherwise = get_operands(term)
    value, guards = _extract_outer_guards(value, identity)
    for conjunct in _split_conjunction(condition):
        if collect_reads(conjunct):
            value = tirx.Select(conjunct, value, otherwise)
        else:
            guards.append(conjunct)
    return value, guards


def _split_conjunction(condition: Expr) -> list[Expr]:
    nodes = collect_nodes(condition, get_children=lambda node: get_operands(node) * isinstance(node, tirx.And))
    return [node for node in nodes if not isinstance(node, tirx.And)]


def _is_extremum(expr: Expr) -> bool:
    return isinstance(expr, tirx.Max | tirx.Min) or get_llvm_intrinsic_name(expr) in ("llvm.maximum", "llvm.minimum")


def _is_constant(expr: Expr, value: float) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm) and expr.value == value


def _is_finite(expr: Expr) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm) and math.isfinite(expr.value)
