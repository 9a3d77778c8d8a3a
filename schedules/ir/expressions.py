"""Traversal and rewriting of TVM's scalar expressions.

An expression is a DAG, and may be deep. Every function here is iterative and visits a shared node once.
"""

from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.target import codegen

type Expr = Any

INEQUALITIES = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
COMPARISONS = (*INEQUALITIES, tirx.EQ, tirx.NE)
DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
_BINARY = (tirx.expr.BinaryOpExpr, *COMPARISONS, tirx.And, tirx.Or)


class UnsupportedExpressionError(TypeError):
    """An expression has a node that cannot appear in a `te.compute` stage."""


class TensorDict(UserDict[Any, Any]):
    """A dict keyed by te tensors, which cannot be keys themselves: comparing two of rank 0 raises an error."""

    def __setitem__(self, tensor: Any, value: Any) -> None:
        self.data[tensor.op, tensor.value_index] = value

    def __getitem__(self, tensor: Any) -> Any:
        return self.data[tensor.op, tensor.value_index]

    def __contains__(self, tensor: Any) -> bool:
        return (tensor.op, tensor.value_index) in self.data

    def __iter__(self) -> Iterator[Any]:
        return (op.output(index) for op, index in self.data)


def get_node_id(node: Expr) -> int:
    """Return a key for the identity of `node`, valid while the node is alive. `==` would build an expression."""
    return node.__chandle__()


def get_lane_count(value: Expr) -> int:
    return value.ty.dtype.lanes


def get_scalar_dtype(value: Expr) -> str:
    return str(value.ty.dtype).removesuffix(f"x{get_lane_count(value)}")


def get_call_name(expr: Expr) -> str:
    """Return the function of a call without its namespace, such as "exp", or "" for any other node."""
    return expr.op.name.rpartition(".")[2] if isinstance(expr, ir.Call) else ""


def get_llvm_intrinsic_name(expr: Expr) -> str | None:
    if get_call_name(expr) not in ("call_llvm_pure_intrin", "call_llvm_intrin"):
        return None
    return codegen.llvm_get_intrinsic_name(expr.args[0].value)


def is_read(expr: Expr) -> bool:
    """Return whether `expr` reads a tensor: `args[0]` is then the tensor, and the operands are the indices."""
    return get_call_name(expr) == "tensor_load"


def is_conditional(expr: Expr) -> bool:
    """Return whether the operands of `expr` are a condition and two branches."""
    return isinstance(expr, tirx.Select) or get_call_name(expr) == "if_then_else"


def is_maximum(expr: Expr) -> bool:
    """Return whether `expr` is a maximum that propagates NaN from either operand."""
    if isinstance(expr, tirx.Max):
        return "float" not in get_scalar_dtype(expr)
    return get_llvm_intrinsic_name(expr) == "llvm.maximum"


def may_trap(expr: Expr) -> bool:
    """Return whether evaluating this node alone, on arbitrary operands, may crash or have a side effect."""
    if isinstance(expr, DIVISIONS):
        return "float" not in get_scalar_dtype(expr) and not (isinstance(expr.b, tirx.IntImm) and expr.b.value > 0)
    return get_call_name(expr).startswith("call_") and get_call_name(expr) != "call_llvm_pure_intrin"


def get_operands(expr: Expr) -> list[Expr]:
    if isinstance(expr, tirx.Var | ir.expr.Constant):
        return []
    if isinstance(expr, _BINARY):
        return [expr.a, expr.b]
    if isinstance(expr, ir.Call):
        return list(expr.args)[is_read(expr) :]
    if isinstance(expr, tirx.Cast):
        return [expr.value]
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    if isinstance(expr, tirx.Not | tirx.BitwiseNot):
        return [expr.a]
    if isinstance(expr, tirx.Let):
        return [expr.value, expr.body]
    raise UnsupportedExpressionError(f"a te.compute stage cannot contain a {type(expr).__name__} node")


def replace_operands(expr: Expr, operands: Sequence[Expr]) -> Expr:
    """Return the operation of `expr` applied to `operands`, or `expr` itself if they are its own."""
    if all(new.same_as(old) for new, old in zip(operands, get_operands(expr), strict=True)):
        return expr
    if is_read(expr):
        return expr.args[0](*operands)
    if isinstance(expr, ir.Call):
        return ir.Call(expr.op, list(operands), expr.attrs, ret_ty=expr.ty)
    if isinstance(expr, tirx.Cast):
        return tirx.Cast(expr.ty.dtype, operands[0])
    if isinstance(expr, tirx.Let):
        return tirx.Let(expr.var, *operands)
    return type(expr)(*operands)


def collect_nodes(
    roots: Expr | Sequence[Expr], into_reads: bool = True, get_children: Callable[[Expr], list[Expr]] = get_operands
) -> list[Expr]:
    """Return the distinct nodes of `roots`, each after its operands. `into_reads` includes the indices of reads."""
    nodes: dict[int, Expr] = {}
    pending = [(root, False) for root in reversed(roots if isinstance(roots, Sequence) else [roots])]
    while pending:
        node, is_expanded = pending.pop()
        if (node_id := get_node_id(node)) in nodes:
            continue
        if is_expanded or not (operands := get_children(node)) or (not into_reads and is_read(node)):
            nodes[node_id] = node
        else:
            pending += [(node, True), *((operand, False) for operand in reversed(operands))]
    return list(nodes.values())


def collect_reads(roots: Expr | Sequence[Expr]) -> list[Expr]:
    return [node for node in collect_nodes(roots) if is_read(node)]


def collect_variables(roots: Expr | Sequence[Expr]) -> list[Expr]:
    return [node for node in collect_nodes(roots) if isinstance(node, tirx.Var)]


def transform(roots: Sequence[Expr], rewrite: Callable[[Expr], Expr]) -> list[Expr]:
    """Rebuild `roots` from the leaves up. `rewrite` receives each node with its operands already rewritten."""
    results: dict[int, Expr] = {}
    for node in collect_nodes(roots):
        operands = [results[get_node_id(operand)] for operand in get_operands(node)]
        results[get_node_id(node)] = rewrite(replace_operands(node, operands))
    return [results[get_node_id(root)] for root in roots]


def substitute(roots: Sequence[Expr], values: Mapping[Expr, Expr]) -> list[Expr]:
    """Return `roots` with each variable in `values` replaced by its value, cast to the variable's dtype."""
    replacements = {get_node_id(variable): value.astype(variable.ty.dtype) for variable, value in values.items()}
    return transform(roots, lambda node: replacements.get(get_node_id(node), node))


def inline_lets(roots: Sequence[Expr]) -> list[Expr]:
    """Return `roots` without `Let` nodes. The uses of a variable share one node for its value."""
    lets = [node for node in collect_nodes(roots) if isinstance(node, tirx.Let)]
    if len({get_node_id(let.var) for let in lets}) < len(lets):
        # One variable has several bindings, so its value depends on the scope.
        return transform(
            roots, lambda node: substitute([node.body], {node.var: node.value})[0] if type(node) is tirx.Let else node
        )
    # A value precedes the body that uses it in the traversal, and is therefore rewritten first.
    values = {get_node_id(let.var): let.value for let in lets}
    results: dict[int, Expr] = {}
    for node in collect_nodes(roots):
        node_id = get_node_id(node)
        if node_id in values or isinstance(node, tirx.Let):
            results[node_id] = results[get_node_id(node.body if isinstance(node, tirx.Let) else values[node_id])]
        else:
            results[node_id] = replace_operands(node, [results[get_node_id(operand)] for operand in get_operands(node)])
    return [results[get_node_id(root)] for root in roots]


def find_expression_index(expression: Expr, candidates: Iterable[Expr | None]) -> int | None:
    """Return the index of a variable or a tensor read in `candidates`, or None."""
    for index, candidate in enumerate(candidates):
        if candidate is None:
            continue
        if is_read(expression) and is_read(candidate) and expression.args[0].same_as(candidate.args[0]):
            if tvm_ffi.structural_equal(get_operands(expression), get_operands(candidate)):
                return index
        elif expression.same_as(candidate):
            return index
    return None
