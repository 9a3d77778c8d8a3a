"""Splits clamped, reflected and other piecewise indices into cases that `inversion` can solve."""

from collections.abc import Iterator

from tvm import tirx

from tvmconv.schedules.ir.expressions import (
    Expr,
    collect_nodes,
    collect_variables,
    get_operands,
    is_conditional,
    transform,
)

from .conditions import is_speculatable, negate_condition, split_conjunction
from .expressions import Fingerprints, is_index, is_index_arithmetic

# Each piecewise index doubles the number of sums.
_MAX_CASE_SPLITS = 6


def split_cases(
    conditions: list[Expr], indices: list[Expr], loop_variables: set[tirx.Var], max_splits: int = _MAX_CASE_SPLITS
) -> Iterator[tuple[list[Expr], list[Expr]]]:
    """Yield the conditions and the indices of each case. Only a branch that depends on `loop_variables` is split."""
    splittable = [index for index in indices if max_splits and is_speculatable(index) and is_index_arithmetic(index)]
    for node in (node for index in splittable for node in reversed(collect_nodes(index))):
        if is_index(node) and (branches := _get_branches(node)) and loop_variables & set(collect_variables(node)):
            condition, true_value, false_value = branches
            for case_condition, value in ((condition, true_value), (negate_condition(condition), false_value)):
                case_conditions = conditions + split_conjunction(case_condition)
                yield from split_cases(
                    case_conditions, _replace_node(indices, node, value), loop_variables, max_splits - 1
                )
            return
    yield conditions, indices


def _get_branches(node: Expr) -> list[Expr] | None:
    """Return the condition and the two values of a piecewise node."""
    if isinstance(node, tirx.Max | tirx.Min):
        return [(tirx.GE if isinstance(node, tirx.Max) else tirx.LE)(node.a, node.b), node.a, node.b]
    return get_operands(node) if is_conditional(node) else None


def _replace_node(roots: list[Expr], old: Expr, new: Expr) -> list[Expr]:
    fingerprints = Fingerprints()
    return transform(roots, lambda node: new if fingerprints.compute(node) == fingerprints.compute(old) else node)
