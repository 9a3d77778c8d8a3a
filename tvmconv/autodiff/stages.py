"""One output of a `te.compute`, as terms that a reducer combines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import ir, te, tirx

from tvmconv.schedules.ir.expressions import (
    INEQUALITIES,
    Expr,
    get_llvm_intrinsic_name,
    get_node_id,
    get_operands,
    inline_lets,
    is_conditional,
    substitute,
)

from .conditions import split_conjunction
from .expressions import cast, get_dtype, is_float

Kind = Literal["elementwise", "sum", "product", "max", "min", "other"]

_NODE_KINDS: dict[type, Kind] = {tirx.Add: "sum", tirx.Mul: "product", tirx.Max: "max", tirx.Min: "min"}
_LLVM_KINDS: dict[str, Kind] = {
    "llvm.maximum": "max",
    "llvm.maxnum": "max",
    "llvm.minimum": "min",
    "llvm.minnum": "min",
}
_WINNER_KINDS: dict[str, Kind] = {"winner_max": "max", "winner_min": "min"}


@dataclass(frozen=True)
class Stage:
    """At `indices`, the tensor combines `term` over all `taps` for which the `conditions` hold."""

    kind: Kind
    indices: Sequence[Expr]
    taps: Sequence[tirx.IterVar]
    conditions: Sequence[Expr]
    term: Expr
    initial: Expr | None = None

    @classmethod
    def from_tensor(cls, tensor: te.Tensor, indices: Sequence[Expr]) -> Stage:
        """Return the definition of `tensor` at `indices`, with fresh reduce axes and without `Let` nodes."""
        op, output = tensor.op, tensor.value_index
        body = op.body[output]
        values = {axis.var: index for axis, index in zip(op.axis, indices, strict=True)}

        def instantiate(expr: Expr) -> Expr:
            return substitute(inline_lets([expr]), values)[0]

        if not isinstance(body, tirx.Reduce):
            return cls("elementwise", indices, [], [], instantiate(body))
        taps = []
        for axis in body.axis:
            start, extent = (cast(instantiate(bound), get_dtype(axis.var)) for bound in (axis.dom.min, axis.dom.extent))
            taps.append(tirx.IterVar(ir.Range.from_min_extent(start, extent), axis.var.name, tirx.IterVar.CommReduce))
            values[axis.var] = taps[-1].var
        return cls(
            get_stage_kind(tensor),
            indices,
            taps,
            split_conjunction(instantiate(body.condition)),
            instantiate(body.source[output]),
            instantiate(body.init[output]) if body.init else None,
        )

    @property
    def tap_indices(self) -> list[tirx.Var]:
        return [tap.var for tap in self.taps]


def get_stage_kind(tensor: te.Tensor) -> Kind:
    """Return how the terms of `tensor` are combined."""
    if not isinstance(tensor.op, te.ComputeOp):
        return "other"
    output = tensor.value_index
    body = tensor.op.body[output]
    if not isinstance(body, tirx.Reduce):
        return "elementwise"
    if output == 0 and tensor.op.tag in _WINNER_KINDS:
        return _WINNER_KINDS[tensor.op.tag]
    reducer = body.combiner
    kind = _get_combiner_kind(inline_lets([reducer.result[output]])[0], reducer.lhs[output], reducer.rhs[output])
    return (
        "other" if kind in ("max", "min") and not is_extremum_identity(reducer.identity_element[output], kind) else kind
    )


def _get_combiner_kind(result: Expr, old: tirx.Var, new: tirx.Var) -> Kind:
    def are_both_parameters(pair: Sequence[Expr]) -> bool:
        return set(map(get_node_id, pair)) == {get_node_id(old), get_node_id(new)}

    operands = get_operands(result)
    if type(result) in _NODE_KINDS and are_both_parameters(operands):
        return _NODE_KINDS[type(result)]
    if are_both_parameters(operands[-2:]):
        if name := get_llvm_intrinsic_name(result):
            return _LLVM_KINDS.get(name, "other")
        condition = operands[0]
        if (
            is_conditional(result)
            and isinstance(condition, INEQUALITIES)
            and are_both_parameters(get_operands(condition))
        ):
            greater = condition.a if isinstance(condition, tirx.GT | tirx.GE) else condition.b
            return "max" if greater.same_as(operands[1]) else "min"
    return "other"


def get_extremum_identity(dtype: str, kind: Kind) -> Expr:
    """Return the initial value of a max or a min."""
    if is_float(tirx.const(0, dtype)):
        return tirx.const(float("-inf" if kind == "max" else "inf"), dtype)
    return tirx.min_value(dtype) if kind == "max" else tirx.max_value(dtype)


def is_extremum_identity(expr: Expr, kind: Kind) -> bool:
    """Return whether `expr` is the lowest (for a max) or highest constant of its dtype, finite or infinite."""
    if isinstance(expr, tirx.Cast):
        return is_extremum_identity(expr.value, kind)
    if not isinstance(expr, tirx.FloatImm | tirx.IntImm):
        return False
    dtype = get_dtype(expr)
    return expr.value <= tirx.min_value(dtype).value if kind == "max" else expr.value >= tirx.max_value(dtype).value
