"""Finds the sliding window, if there is one, in the index expressions of a te stage.

Each precondition of a template is proved from the canonical forms of the indices and guards, in a time that does not
depend on any extent. A stage for which a proof fails gets no pattern.
"""

import contextlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from tvm import tirx

from ..ir.builder import Index
from ..ir.expressions import (
    Expr,
    collect_nodes,
    collect_variables,
    find_expression_index,
    get_node_id,
    get_operands,
    get_scalar_dtype,
    is_read,
    may_trap,
)
from ..ir.vectorizer import ExpressionVectorizer
from .accesses import are_extents_equal
from .geometry import Axis, Geometry
from .guarded_terms import GuardedTerms, remove_widening
from .index_forms import IndexForm, IndexSpace, MismatchError, require
from .patterns import FilterGradient, Kind, Selection, Window


def match_window_pattern(op: Any) -> Window | FilterGradient | None:
    """Return the pattern that the `te.compute` operation `op` provably computes, or None."""
    if not isinstance(op.body[0], tirx.Reduce) or len(op.axis) != 4:
        return None
    with contextlib.suppress(MismatchError):
        stage = GuardedTerms(op)
        require(stage.reads and all(len(get_operands(read)) == 4 for read in stage.reads))
        for channels_last in (True, False):
            with contextlib.suppress(MismatchError):
                return _match_window(stage, channels_last)
        require(stage.is_product)
        for channels_last in (True, False):
            for image, head in (stage.reads, reversed(stage.reads)):
                with contextlib.suppress(MismatchError):
                    return _match_filter_gradient(stage, channels_last, image, head)
    return None


def to_logical_order(items: Any, channels_last: bool) -> list[Any]:
    """Return the four axes of an image as (batch, row, column, channel)."""
    return [items[axis] for axis in ((0, 1, 2, 3) if channels_last else (0, 2, 3, 1))]


def is_safe_in_any_lane(expr: Expr) -> bool:
    """Return whether `expr` can run on vectors whose unused lanes are arbitrary, with both branches evaluated."""
    return not any(map(may_trap, collect_nodes(expr)))


def _match_window(stage: GuardedTerms, channels_last: bool) -> Window:
    batch, row, column, channel = to_logical_order([axis.var for axis in stage.op.axis], channels_last)
    images, weights = stage.reads, None
    if stage.is_product:
        # The weights are the factor that does not depend on the output pixel.
        first, second = (bool({batch, row, column} & set(collect_variables(read))) for read in images)
        images, weights = ([images[1]], images[0]) if second and not first else ([images[0]], images[1])
    shape = to_logical_order(images[0].args[0].shape, channels_last)
    indices = to_logical_order(get_operands(images[0]), channels_last)
    height, width, channels = _get_static_extents(shape[1:])
    for other in images[1:]:
        require(are_extents_equal(to_logical_order(other.args[0].shape, channels_last)[1:], shape[1:]))
        require(find_expression_index(images[0].args[0](*get_operands(other)), images) == 0)
    _require_full_range(stage.space, indices[0], batch, shape[0])
    taps = _match_reduce_variables(stage, indices[1:])
    # Only a sum may be reordered. Another reducer may prefer the first of equal terms.
    tap_order = [stage.reduce_variables.index(tap) for tap in taps if tap is not None]
    require(stage.is_sum or (taps[2] is None and tap_order == sorted(tap_order)))
    rows = _match_axis(stage, indices[1], row, taps[0], height)
    columns = _match_axis(stage, indices[2], column, taps[1], width)

    group_inputs = stage.space.get_extent(taps[2])
    groups = _divide_exactly(channels, group_inputs)
    group_outputs = _divide_exactly(stage.space.get_extent(channel), groups)
    space, group, output = stage.space.split_variable(channel, group_outputs)
    require(space.are_equal(space.parse(indices[3]), _create_linear_form([group, taps[2]], [group_inputs, 1])))
    _require_no_other_guards(stage, space, {row, taps[0]}, {column, taps[1]})
    require(all(map(is_safe_in_any_lane, [*stage.terms, *stage.reducer.result])))

    is_maximum = stage.is_maximum and is_read(remove_widening(stage.terms[0]))
    kind: Kind = "product" if stage.is_product else "maximum" if is_maximum else "other"
    stored_dtype = str(images[0].args[0].dtype)
    geometry = Geometry(rows, columns, groups, group_inputs, group_outputs, channels_last, stage.dtype, stored_dtype)
    return Window(
        geometry,
        _get_symbolic_extent(stage.space, batch),
        kind,
        images,
        None if weights is None else weights.args[0],
        (0,) * 5 if weights is None else _match_filter_strides(space, weights, [*taps, group, output]),
        stage.terms,
        stage.reducer,
        (batch, row, column, channel),
        taps,
        [variable for variable in stage.reduce_variables if not space.collect_varying(variable)],
        _match_selection(stage, geometry, (row, column), taps[:2]),
    )


def _match_filter_strides(space: IndexSpace, weights: Expr, variables: Sequence[Expr | None]) -> tuple[int, ...]:
    """Return the stride of each of `variables` in the filter. A template reads it even where a guard is false."""
    shape, offset = _get_static_extents(weights.args[0].shape), IndexForm()
    for index, extent in zip(map(space.parse, get_operands(weights)), shape, strict=True):
        require(space.is_within(index, 0, extent))
        offset = offset * extent + space.simplify(index)
    strides = tuple(map(offset.get_coefficient, variables))
    require(offset == _create_linear_form(variables, strides))
    return strides


def _match_selection(
    stage: GuardedTerms, geometry: Geometry, position: Sequence[Expr], taps: Sequence[Expr | None]
) -> Selection | None:
    term, space = stage.terms[0], stage.space
    with contextlib.suppress(MismatchError):
        require(geometry.group_inputs == geometry.group_outputs == geometry.rows.stride == geometry.columns.stride == 1)
        require(stage.is_sum and isinstance(term, tirx.Select) and isinstance(term.condition, tirx.EQ))
        require(isinstance(term.false_value, tirx.FloatImm) and term.false_value.value == 0)
        key, expected_key = term.condition.a, term.condition.b
        operands = [*ExpressionVectorizer([key]).leaves, remove_widening(term.true_value)]
        images = tuple(find_expression_index(operand, stage.reads) for operand in operands)
        require(images in ((0, 1), (1, 0)) and get_scalar_dtype(key) == "int32")
        for by_position, variables in ((True, position), (False, taps)):
            row_major_index = _create_linear_form(variables, [space.get_extent(variables[1]), 1])
            if space.are_equal(space.parse(expected_key), row_major_index):
                condition = tirx.EQ(tirx.Cast("int32", operands[0]), expected_key)
                term_of_keys = tirx.Select(condition, term.true_value, term.false_value)
                return Selection(key, (0, 1) if images[1] else (1, 0), by_position, term_of_keys)
    return None


def _match_filter_gradient(stage: GuardedTerms, channels_last: bool, image: Expr, head: Expr) -> FilterGradient:
    space = stage.space
    image_indices, head_indices = (to_logical_order(get_operands(read), channels_last) for read in (image, head))
    image_shape, head_shape = (to_logical_order(read.args[0].shape, channels_last) for read in (image, head))
    height, width, channels, output_channels = _get_static_extents([*image_shape[1:], head_shape[3]])
    batch, row, column = summed = _match_reduce_variables(stage, head_indices[:3])
    for index, variable, extent in zip(head_indices, summed, head_shape, strict=False):
        _require_full_range(space, index, variable, extent)
    _require_full_range(space, image_indices[0], batch, image_shape[0])

    # The filter's axes may come in any order: two are the taps, and the others are its channels.
    axes, shape = [axis.var for axis in stage.op.axis], _get_static_extents(stage.op.output(0).shape)
    strides = {variable: math.prod(shape[position + 1 :]) for position, variable in enumerate(axes)}
    row_tap, column_tap = _match_distinct_variables(space, image_indices[1:3], axes)
    rows = _match_axis(stage, image_indices[1], row, row_tap, height)
    columns = _match_axis(stage, image_indices[2], column, column_tap, width)
    require(rows.divisor == columns.divisor == 1)
    _require_no_other_guards(stage, space, {row, row_tap}, {column, column_tap})

    channel_axes = [variable for variable in axes if space.collect_varying(variable) - {row_tap, column_tap}]
    group_inputs = _divide_exactly(math.prod(map(space.get_extent, channel_axes)), output_channels)
    groups = _divide_exactly(channels, group_inputs)
    group_outputs = _divide_exactly(output_channels, groups)
    output = space.simplify(space.parse(head_indices[3]))
    group_input = space.simplify(space.parse(image_indices[3]) - output // group_outputs * group_inputs)
    channel_strides = []
    for form, extent in (group_input, group_inputs), (output, output_channels):
        coefficients = list(map(form.get_coefficient, channel_axes))
        require(form == _create_linear_form(channel_axes, coefficients) and space.is_within(form, 0, extent))
        channel_strides.append(strides[channel_axes[coefficients.index(1)]] if 1 in coefficients else 0)
    input_stride, output_stride = channel_strides
    # Each element has its own offset, so this also proves that each (input, output) pair occurs exactly once.
    offset = _create_linear_form(channel_axes, [strides[variable] for variable in channel_axes])
    require(offset == group_input * input_stride + output * output_stride)
    stored_dtype = str(image.args[0].dtype)
    tap_strides = strides.get(row_tap, 0), strides.get(column_tap, 0)
    return FilterGradient(
        Geometry(rows, columns, groups, group_inputs, group_outputs, channels_last, stage.dtype, stored_dtype),
        _get_symbolic_extent(space, batch),
        image.args[0],
        head.args[0],
        (*tap_strides, input_stride, output_stride * group_outputs, output_stride),
    )


def _match_axis(stage: GuardedTerms, index: Expr, output: Expr | None, tap: Expr | None, input_count: int) -> Axis:
    """Return the axis that reads `index`, if the guards on `output` and `tap` hold exactly where it has an input."""
    space = stage.space
    numerator, divisor = space.parse(index).to_fraction()
    stride, dilation = numerator.get_coefficient(output) or divisor, numerator.get_coefficient(tap) or 1
    offset, numerator = numerator.constant, space.simplify(numerator)
    require(stride > 0 and space.are_equal(numerator, _create_linear_form([output, tap], [stride, dilation]) + offset))
    for guards in stage.guard_sets:
        axis_guards = [guard for guard in guards if _is_guard_of(space, guard, {output, tap})]
        _require_padding_guards(space, axis_guards, numerator, divisor, input_count)
    return Axis(input_count, space.get_extent(output), space.get_extent(tap), stride, dilation, offset, divisor)


def _require_padding_guards(
    space: IndexSpace, guards: Sequence[Expr], numerator: IndexForm, divisor: int, input_count: int
) -> None:
    """Require that `guards` all hold exactly where `numerator` is `divisor` times an index below `input_count`."""
    min_value, max_value = space.get_bounds(numerator)
    low, high = Fraction(min_value), Fraction(max_value)
    remainder = numerator % divisor
    is_divisible = space.are_equal(remainder, IndexForm())
    for guard in guards:
        if space.can_prove(guard):
            continue
        if isinstance(guard, tirx.EQ):
            difference = space.parse(guard.a) - space.parse(guard.b)
            require(any(space.are_equal(difference * sign, remainder) for sign in (1, -1)))
            is_divisible = True
            continue
        # The guard must be a bound on the numerator: margin == slope * numerator + intercept.
        margin = space.parse_margin(guard)
        coefficients = dict(numerator.terms)
        require(margin.terms and dict(margin.terms).keys() == coefficients.keys())
        slope, *other_slopes = {Fraction(coefficient, coefficients[atom]) for atom, coefficient in margin.terms}
        require(not other_slopes)
        bound = numerator.constant - margin.constant / slope
        low, high = (max(low, bound), high) if slope > 0 else (low, min(high, bound))
    actual = range(math.ceil(low / divisor), math.floor(high / divisor) + 1)
    expected = range(max(-(-min_value // divisor), 0), min(max_value // divisor + 1, input_count))
    require(is_divisible and actual == expected)


def _is_guard_of(space: IndexSpace, guard: Expr, variables: set[Expr | None]) -> bool:
    return bool(varying := space.collect_varying(guard)) and varying <= variables


def _require_no_other_guards(stage: GuardedTerms, space: IndexSpace, *axes: set[Expr | None]) -> None:
    for guards in stage.guard_sets:
        require(all(any(_is_guard_of(space, g, axis) for axis in axes) or space.can_prove(g) for g in guards))


def _match_distinct_variables(
    space: IndexSpace, indices: Sequence[Expr], candidates: Sequence[Expr]
) -> tuple[Expr | None, ...]:
    """Return the one of `candidates` that varies in each index, or None. No two indices may share one."""
    matches = [space.collect_varying(index) & set(candidates) for index in indices]
    require(all(len(match) <= 1 for match in matches) and len(set().union(*matches)) == sum(map(len, matches)))
    return tuple(next(iter(match), None) for match in matches)


def _match_reduce_variables(stage: GuardedTerms, indices: Sequence[Expr]) -> tuple[Expr | None, ...]:
    """Return the reduce variable of each index, or None. Each reduce variable that varies must be in one of them."""
    variables = _match_distinct_variables(stage.space, indices, stage.reduce_variables)
    require(all(stage.space.collect_varying(variable) <= set(variables) for variable in stage.reduce_variables))
    return variables


def _require_full_range(space: IndexSpace, index: Expr, variable: Expr | None, extent: Expr) -> None:
    """Require that `index` is `variable`, and that its range is a whole dimension of `extent`."""
    # In a 1x1 filter gradient both factors span the image. The head is the one whose indices have no tap.
    is_bare_variable = all(isinstance(node, tirx.Var | tirx.Cast) for node in collect_nodes(index))
    require(is_bare_variable or not space.collect_varying(index))
    require(space.are_equal(space.parse(index), IndexForm.from_variable(variable)))
    require(are_extents_equal([_get_symbolic_extent(space, variable)], [extent]))


def _get_symbolic_extent(space: IndexSpace, variable: Expr | None) -> Index:
    """Return the extent of `variable`, which may be symbolic."""
    return 1 if variable is None else space.extents[get_node_id(variable)]


def _create_linear_form(variables: Sequence[Expr | None], coefficients: Sequence[int]) -> IndexForm:
    pairs = zip(variables, coefficients, strict=True)
    return sum((IndexForm.from_variable(variable) * coefficient for variable, coefficient in pairs), IndexForm())


def _divide_exactly(dividend: int, divisor: int) -> int:
    require(dividend % divisor == 0)
    return dividend // divisor


def _get_static_extents(extents: Sequence[Expr]) -> tuple[int, ...]:
    require(all(isinstance(extent, tirx.IntImm) and extent.value > 0 for extent in extents))
    return tuple(map(int, extents))
