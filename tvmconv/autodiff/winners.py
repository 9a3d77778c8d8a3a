"""A max or min reduction as two steps: find the index of the extreme term (the winner), then select that term."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from tvm import te, tirx
from tvm.runtime import convert

from tvmconv.schedules.ir.expressions import Expr, get_operands, is_conditional

from .conditions import guard_value, negate_condition, split_conjunction
from .expressions import NotDifferentiableError, cast, const_like, create_stage, get_dtype, is_float, is_nan
from .sharing import bind_shared_nodes
from .stages import Kind, Stage, get_extremum_identity, get_stage_kind, is_extremum_identity

type WinnerPredicate = Callable[[Sequence[Expr], Sequence[Expr]], Expr]


def _combine_maximum(a: Expr, b: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(get_dtype(a), "llvm.maximum", a, b) if is_float(a) else tirx.Max(a, b)


# te.max starts from the lowest finite value, and keeps or drops a NaN according to its position.
maximum = te.comm_reducer(_combine_maximum, lambda dtype: get_extremum_identity(str(dtype), "max"), name="maximum")


def winner(tensor: te.Tensor) -> te.Tensor:
    """Return the argmax or argmin of a max or min reduction: an int32 row-major index over the reduce axes.

    Padding is never selected. Of equal terms the first is selected, and of NaNs the last. With no term the index is -1.
    `winner(tensor).op.output(0)` is the selected value.
    """
    kind = _get_extremum_kind(tensor)

    def combine(old: Sequence[Expr], new: Sequence[Expr]) -> tuple[Expr, Expr]:
        is_better = new[0] > old[0] if kind == "max" else new[0] < old[0]
        if is_float(tensor):
            is_better = tirx.Or(is_better, is_nan(new[0]))
        is_selected = tirx.And(new[1] >= 0, tirx.Or(is_better, old[1] < 0))
        return tirx.Select(is_selected, new[0], old[0]), tirx.Select(is_selected, new[1], old[1])

    # TVM cannot lower a reduction of several values in bfloat16.
    dtype = "float32" if get_dtype(tensor) == "bfloat16" else get_dtype(tensor)
    initial_value, initial_index = get_extremum_identity(dtype, kind), tirx.const(-1, "int32")
    reducer = te.comm_reducer(combine, lambda *_: (initial_value, initial_index), name="winner")

    def compute_element(*indices: Expr) -> Expr:
        stage = _create_unpadded_stage(tensor, indices)
        value = guard_value(stage.conditions, cast(stage.term, dtype), initial_value)
        index = guard_value(stage.conditions, _get_term_index(stage.taps), initial_index)
        return reducer((bind_shared_nodes(value), bind_shared_nodes(index)), axis=stage.taps)

    return create_stage(tensor.shape, compute_element, "winner", tag=f"winner_{kind}")[1]


def selection(tensor: te.Tensor, is_winner: WinnerPredicate) -> te.Tensor:
    """Return a max or min reduction as the sum of the one term for which `is_winner(indices, reduce_indices)` holds."""
    _get_extremum_kind(tensor)

    def compute_element(*indices: Expr) -> Expr:
        stage = _create_unpadded_stage(tensor, indices)
        conditions = [*stage.conditions, convert(is_winner(indices, stage.tap_indices))]
        term = guard_value(conditions, stage.term, const_like(0, stage.term))
        return te.sum(bind_shared_nodes(term), axis=stage.taps)

    return create_stage(tensor.shape, compute_element, f"{tensor.op.name}_selection")


def select_winning_term(tensor: te.Tensor, indices: Sequence[Expr]) -> Stage:
    """Return the sum that `selection` computes at `indices` when `winner` supplies the index."""
    stage = _create_unpadded_stage(tensor, indices)
    is_winner = tirx.EQ(winner(tensor)(*indices), _get_term_index(stage.taps))
    return replace(stage, kind="sum", conditions=[*stage.conditions, is_winner])


def _get_extremum_kind(tensor: te.Tensor) -> Kind:
    kind = get_stage_kind(tensor)
    if kind not in ("max", "min"):
        raise ValueError(f"tensor must be a max or min reduction, but {tensor.name!r} is not")
    return kind


def _create_unpadded_stage(tensor: te.Tensor, indices: Sequence[Expr]) -> Stage:
    """Return the reduction of `tensor` at `indices`, with its padding turned into conditions."""
    stage = Stage.from_tensor(tensor, indices)
    if stage.initial is not None and not is_extremum_identity(stage.initial, stage.kind):
        raise NotDifferentiableError(f"cannot find the winner of {tensor.name!r}, a {stage.kind} with an `init` value")
    conditions, term, cast_dtypes = list(stage.conditions), stage.term, []
    while isinstance(term, tirx.Cast) or is_conditional(term):
        operands = get_operands(term)
        if isinstance(term, tirx.Cast):
            cast_dtypes.append(get_dtype(term))
            term = term.value
        elif is_extremum_identity(operands[2], stage.kind):
            conditions, term = conditions + split_conjunction(operands[0]), operands[1]
        elif is_extremum_identity(operands[1], stage.kind):
            conditions, term = conditions + split_conjunction(negate_condition(operands[0])), operands[2]
        else:
            break
    return replace(stage, conditions=conditions, term=reduce(cast, reversed(cast_dtypes), term), initial=None)


def _get_term_index(taps: Sequence[tirx.IterVar]) -> Expr:
    index = tirx.const(0, "int32")
    for tap in taps:
        index = index * cast(tap.dom.extent, "int32") + cast(tap.var - tap.dom.min, "int32")
    return index
