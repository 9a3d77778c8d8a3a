"""Binds shared subexpressions with `Let`. TVM traverses an expression as a tree, which takes exponential time."""

from collections import Counter
from collections.abc import Sequence

from tvm import tirx

from tvmconv.schedules.analysis.accesses import get_read_axes
from tvmconv.schedules.ir.expressions import (
    DIVISIONS,
    Expr,
    collect_nodes,
    get_node_id,
    get_operands,
    is_read,
    may_trap,
    replace_operands,
)

from .conditions import guard_value
from .expressions import const_like

# An expression is left as it is unless its tree has this many times the nodes of its DAG.
_MAX_EXPANSION = 32


def bind_shared_nodes(expr: Expr, axes: Sequence[tirx.IterVar] = ()) -> Expr:
    """Return `expr`, or an equal expression whose tree is about the size of its DAG.

    A binding is evaluated outside the guards of its uses, so each read and integer division gets a guard of its own.
    A read that spans `axes` needs none.
    """
    nodes, use_counts = collect_nodes(expr), Counter[int]()
    tree_sizes: dict[int, int] = {}
    for node in nodes:
        operand_ids = list(map(get_node_id, get_operands(node)))
        tree_sizes[get_node_id(node)] = 1 + sum(tree_sizes[operand_id] for operand_id in operand_ids)
        use_counts.update(operand_ids)
    if tree_sizes[get_node_id(expr)] <= _MAX_EXPANSION * len(nodes):
        return expr
    results: dict[int, Expr] = {}
    bindings: list[tuple[tirx.Var, Expr]] = []
    for node in nodes:
        operands = [results[get_node_id(operand)] for operand in get_operands(node)]
        result = _guard_node(replace_operands(node, operands), axes)
        if operands and use_counts[get_node_id(node)] > 1:
            bindings.append((tirx.Var(f"shared{len(bindings)}", node.ty), result))
            result = bindings[-1][0]
        results[get_node_id(node)] = result
    body = results[get_node_id(expr)]
    for variable, value in reversed(bindings):
        body = tirx.Let(variable, value, body)
    return body


def _guard_node(node: Expr, axes: Sequence[tirx.IterVar]) -> Expr:
    """Return `node` where it cannot trap, and 0 elsewhere."""
    conditions = []
    if is_read(node) and None in (get_read_axes(node, axes) or [None]):
        pairs = zip(get_operands(node), node.args[0].shape, strict=True)
        conditions = [bound for index, extent in pairs for bound in (index >= 0, index < extent)]
    elif isinstance(node, DIVISIONS) and may_trap(node):
        conditions = [tirx.NE(node.b, const_like(0, node.b))]
    return guard_value(conditions, node, const_like(0, node)) if conditions else node
