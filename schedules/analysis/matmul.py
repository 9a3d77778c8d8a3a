"""Recognises a matrix product in a loop nest."""

from dataclasses import dataclass

from tvm import tirx

from ..ir.expressions import Expr, collect_variables, get_node_id, get_scalar_dtype
from ..ir.machine import get_register_dtype
from .loop_nest import Loop, LoopNest
from .reducers import is_float_sum


@dataclass(frozen=True, eq=False)
class Matmul:
    """`out[batch, row, column] = sum(left * right)` over `depth`.

    `left` is any expression that does not use `column`, and `right` any that does not use `row`.
    """

    batch: tuple[Loop, ...]
    row: Loop
    column: Loop
    depth: Loop
    left: Expr
    right: Expr
    dtype: str


def match_matmul(nest: LoopNest) -> Matmul | None:
    reduction = nest.stage.reduction
    if reduction is None or len(nest.terms) != 1 or len(nest.reduce_loops) != 1 or len(nest.spatial_loops) < 2:
        return None
    [term], [depth], [initial], (*outer, column) = nest.terms, nest.reduce_loops, reduction.initial, nest.spatial_loops
    starts_from_zero = isinstance(initial, tirx.FloatImm) and initial.value == 0
    is_sum_of_products = is_float_sum(reduction.reducer) and starts_from_zero and isinstance(term, tirx.Mul)
    if not is_sum_of_products or depth.is_irregular or nest.has_side_effects:
        return None
    for left, right in (term.a, term.b), (term.b, term.a):
        rows = [loop for loop in outer if not _uses_loop(right, loop)]
        if rows and not _uses_loop(left, column):
            batch = tuple(loop for loop in outer if loop is not rows[-1])
            return Matmul(batch, rows[-1], column, depth, left, right, get_register_dtype(get_scalar_dtype(term)))
    return None


def _uses_loop(expression: Expr, loop: Loop) -> bool:
    return get_node_id(loop.variable) in map(get_node_id, collect_variables(expression))
