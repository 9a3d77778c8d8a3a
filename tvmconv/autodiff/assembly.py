"""Turns the gathers of a tensor into the stages of its gradient."""

import operator
from collections.abc import Sequence
from functools import reduce

from tvm import te, tirx

from tvmconv.schedules.ir.expressions import Expr, substitute

from .conditions import guard_value
from .expressions import cast, const_like, create_stage, get_dtype, has_read, widen_float
from .inversion import Gather
from .sharing import bind_shared_nodes


def create_axes(shape: Sequence[Expr], prefix: str) -> list[tirx.IterVar]:
    return [tirx.IterVar((0, size), f"{prefix}{index}", tirx.IterVar.DataPar) for index, size in enumerate(shape)]


def assemble_gradient(gathers: Sequence[Gather], axes: Sequence[tirx.IterVar], dtype: str, name: str) -> te.Tensor:
    """Return the sum of `gathers` as a tensor over `axes`. It is accumulated in float32 or wider, and rounded once."""
    sums = [_create_reduction(gather, axes, dtype, name) for gather in gathers if gather.taps]
    if len(gathers) == len(sums) == 1 and get_dtype(sums[0]) == dtype:
        return sums[0]

    def compute_element(*indices: Expr) -> Expr:
        terms = [partial_sum(*indices) for partial_sum in sums]
        terms += [_create_term(gather, axes, indices, dtype) for gather in gathers if not gather.taps]
        return cast(reduce(operator.add, terms), dtype) if terms else tirx.const(0, dtype)

    return create_stage([axis.dom.extent for axis in axes], compute_element, name)


def _create_reduction(gather: Gather, axes: Sequence[tirx.IterVar], dtype: str, name: str) -> te.Tensor:
    def compute_element(*indices: Expr) -> Expr:
        return te.sum(_create_term(gather, axes, indices, dtype), axis=list(gather.taps))

    return create_stage([axis.dom.extent for axis in axes], compute_element, name)


def _create_term(gather: Gather, axes: Sequence[tirx.IterVar], indices: Sequence[Expr], dtype: str) -> Expr:
    conditions, value = list(gather.conditions), widen_float(widen_float(gather.value, "float32"), dtype)
    zero = const_like(0, value)
    # A condition on data becomes a Select where that is safe, since a Select vectorises.
    if gather.is_value_safe and conditions and has_read(conditions[-1]):
        value = tirx.Select(conditions.pop(), value, zero)
    term = bind_shared_nodes(guard_value(conditions, value, zero), [*axes, *gather.taps])
    return substitute([term], {axis.var: index for axis, index in zip(axes, indices, strict=True)})[0]
