"""Lists of conditions. Each may only be evaluated once those before it hold, since they may guard its reads."""

from collections.abc import Sequence
from functools import reduce

from tvm import tirx

from tvmconv.schedules.ir.expressions import DIVISIONS, Expr, collect_nodes, get_operands, is_conditional, is_read

from .expressions import contains_node, is_float

_OPPOSITE = {tirx.LT: tirx.GE, tirx.GE: tirx.LT, tirx.GT: tirx.LE, tirx.LE: tirx.GT, tirx.EQ: tirx.NE, tirx.NE: tirx.EQ}
_TRUE, _FALSE = tirx.const(True, "bool"), tirx.const(False, "bool")


def split_conjunction(condition: Expr) -> list[Expr]:
    nodes = collect_nodes(condition, get_children=_get_conjuncts)
    return [node for node in nodes if not _get_conjuncts(node) and not _is_constant(node, True)]


def negate_condition(condition: Expr) -> Expr:
    nodes = collect_nodes(condition, get_children=lambda node: get_operands(node) * isinstance(node, tirx.Or))
    return reduce(tirx.And, (_negate_disjunct(node) for node in nodes if not isinstance(node, tirx.Or)))


def is_speculatable(expr: Expr) -> bool:
    """Return whether `expr` can be evaluated without its guards: it reads no memory and cannot divide by zero."""
    return not contains_node(
        expr,
        lambda node: is_read(node) or (isinstance(node, DIVISIONS) and not is_float(node) and _may_be_zero(node.b)),
    )


def join_conditions(conditions: Sequence[Expr]) -> Expr:
    """Return the short-circuit conjunction of `conditions`.

    TVM's `And` evaluates both operands, and TVM turns nested `if_then_else` values into an `And`.
    """

    def join_pair(first: Expr, second: Expr) -> Expr:
        return tirx.And(first, second) if is_speculatable(second) else tirx.if_then_else(first, second, _FALSE)

    return reduce(join_pair, conditions) if conditions else _TRUE


def guard_value(conditions: Sequence[Expr], value: Expr, otherwise: Expr) -> Expr:
    """Return `value`, evaluated only where all `conditions` hold, and `otherwise` elsewhere."""
    return tirx.if_then_else(join_conditions(conditions), value, otherwise) if conditions else value


def _get_conjuncts(node: Expr) -> list[Expr]:
    if isinstance(node, tirx.And) or (is_conditional(node) and _is_constant(get_operands(node)[2], False)):
        return get_operands(node)[:2]
    return []


def _negate_disjunct(condition: Expr) -> Expr:
    if isinstance(condition, tirx.Not):
        return condition.a
    if contains_node(condition, is_float):
        # TVM would simplify `not a < b` to `b <= a`, which differs for NaN.
        return tirx.Select(condition, _FALSE, _TRUE)
    if type(condition) in _OPPOSITE:
        return _OPPOSITE[type(condition)](condition.a, condition.b)
    return tirx.Not(condition)


def _is_constant(expr: Expr, value: bool) -> bool:
    return isinstance(expr, tirx.IntImm) and bool(expr.value) == value


def _may_be_zero(divisor: Expr) -> bool:
    if isinstance(divisor, tirx.Max):
        return not (isinstance(divisor.b, tirx.IntImm) and divisor.b.value > 0)
    return not isinstance(divisor, tirx.IntImm)
