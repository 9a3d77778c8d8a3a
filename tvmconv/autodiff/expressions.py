"""The operations on scalar expressions that only differentiation needs. All are iterative and linear in the DAG."""

import hashlib
from collections import deque
from collections.abc import Callable, Sequence

from tvm import ir, te, tirx

from tvmconv.schedules.ir.expressions import (
    Expr,
    collect_nodes,
    get_call_name,
    get_node_id,
    get_operands,
    is_read,
    replace_operands,
)

# An error message prints this many nodes of an expression, and abbreviates the rest.
_MAX_FORMATTED_NODES = 200


class NotDifferentiableError(ValueError, NotImplementedError):
    """`gradient` found an expression or a stage that it has no rule for."""


def get_dtype(value: Expr | te.Tensor) -> str:
    """Return the dtype of a tensor or an expression, or "" for a string constant."""
    value_type = value.dtype if isinstance(value, te.Tensor) else value.ty
    return str(value_type.dtype) if isinstance(value_type, ir.PrimType) else ""


def is_float(value: Expr | te.Tensor) -> bool:
    return get_dtype(value).startswith(("float", "bfloat"))


def is_index(expr: Expr) -> bool:
    return get_dtype(expr) in ("int32", "int64")


def cast(expr: Expr, dtype: str) -> Expr:
    return expr if get_dtype(expr) == dtype else expr.astype(dtype)


def widen_float(value: Expr, dtype: str) -> Expr:
    """Return `value` in the wider of its own float dtype and `dtype`."""
    zero = tirx.const(0, dtype)
    return cast(value, dtype) if is_float(zero) and zero.ty.dtype.bits > value.ty.dtype.bits else value


def is_nan(value: Expr) -> Expr:
    return tirx.isnan(widen_float(value, "float32"))  # TVM has no isnan for bfloat16.


def const_like(value: float, like: Expr) -> Expr:
    return tirx.const(value, get_dtype(like))


def contains_node(expr: Expr, predicate: Callable[[Expr], bool]) -> bool:
    """Search breadth first, and stop at the first match, so that the rest of a deep expression is not visited."""
    pending, visited = deque([expr]), set()
    while pending:
        node = pending.popleft()
        if (node_id := get_node_id(node)) not in visited:
            if predicate(node):
                return True
            visited.add(node_id)
            pending.extend(get_operands(node))
    return False


def has_read(expr: Expr) -> bool:
    return contains_node(expr, is_read)


def is_index_arithmetic(expr: Expr) -> bool:
    """Return whether `expr` has no read, no float and no call other than `if_then_else`."""
    return not contains_node(expr, lambda node: get_call_name(node) not in ("", "if_then_else") or is_float(node))


class Fingerprints:
    """Digests that are equal for the same expression of the same variables and tensors, cached by node."""

    def __init__(self) -> None:
        # Each entry keeps its node alive, and so its id valid.
        self._entries: dict[int, tuple[Expr, bytes]] = {}

    def compute(self, expr: Expr) -> bytes:
        for node in collect_nodes(expr, get_children=self._get_pending_operands):
            if (node_id := get_node_id(node)) not in self._entries:
                operands = [self._entries[get_node_id(operand)][1] for operand in get_operands(node)]
                self._entries[node_id] = node, hashlib.sha256(repr((_get_label(node), operands)).encode()).digest()
        return self._entries[get_node_id(expr)][1]

    def _get_pending_operands(self, node: Expr) -> list[Expr]:
        return [] if get_node_id(node) in self._entries else get_operands(node)


def _get_label(node: Expr) -> object:
    if isinstance(node, tirx.Var):
        return get_node_id(node)
    if isinstance(node, ir.expr.Constant):
        return repr(node.value)
    if is_read(node):
        return get_node_id(node.args[0].op), node.args[0].value_index
    return get_call_name(node) or type(node).__name__, get_dtype(node)


def format_expression(expr: Expr) -> str:
    """Return `expr` as a user would write it. TVM's printer omits the names of tensors, and repeats shared nodes."""
    texts: dict[str, str] = {}

    def create_placeholder(text: str, like: Expr) -> Expr:
        texts[name := f"__text{len(texts)}_"] = text
        return tirx.Var(name, like.ty)

    def format_node(node: Expr) -> str:
        text = str(node).splitlines()[-1].replace("T.", "")
        for name, replacement in texts.items():
            text = text.replace(name, replacement)
        return text

    # Only the nodes nearest to the root are printed.
    pending = deque([expr])
    for _ in range(_MAX_FORMATTED_NODES):
        pending.extend(get_operands(pending.popleft()) if pending else ())
    omitted = {get_node_id(node) for node in pending if get_operands(node)}
    results: dict[int, Expr] = {}
    for node in collect_nodes(expr, get_children=lambda node: get_operands(node) * (get_node_id(node) not in omitted)):
        if get_node_id(node) in omitted:
            result = create_placeholder("...", node)
        elif is_read(node):
            indices = ", ".join(format_node(results[get_node_id(index)]) for index in get_operands(node))
            result = create_placeholder(f"{node.args[0].name}[{indices}]", node)
        else:
            result = replace_operands(node, [results[get_node_id(operand)] for operand in get_operands(node)])
        results[get_node_id(node)] = result
    return format_node(results[get_node_id(expr)])


def create_stage(shape: Sequence[Expr], body: Callable[..., Expr], name: str, tag: str = "") -> te.Tensor:
    """Call `te.compute`, without `tag` inside a user's `te.tag_scope`, where TVM rejects a second one."""
    return te.compute(tuple(shape), body, name=name, tag="" if te.tag.TagScope.get_current() else tag)
