"""Lists the terms of one basic block of a window tile, with the offset of every lane's input and weight."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .lanes import Vector
from .multiply_add import Operand, Term
from .taps import TapWindow


class InputPosition(NamedTuple):
    group: int
    row: int
    column: int
    input: int


@dataclass(frozen=True, slots=True)
class WindowTerm(Term):
    """`left` reads the images, and `right` the filter if there is one."""

    # (row tap, column tap, input), and the input of the first lane.
    taps: tuple[int, int, int]
    position: InputPosition


def iterate_terms(
    vectors: Sequence[Vector],
    rows: TapWindow,
    columns: TapWindow,
    input_count: int,
    image_strides: Sequence[int],
    filter_strides: Sequence[int],
    anchor_columns: Sequence[int],
) -> Iterator[WindowTerm]:
    """`image_strides` are those of (row, column, input, group). A term that is entirely in the padding is omitted.

    `anchor_columns` has the input column at which each vector's shared loads start.
    """
    row_stride, column_stride, input_stride, group_stride = image_strides
    for row_tap, column_tap in itertools.product(rows.taps, columns.taps):
        input_rows, input_columns = rows.list_inputs(row_tap), columns.list_inputs(column_tap)
        for accumulator, vector in enumerate(vectors):
            sources = [(input_rows[lane.row], input_columns[lane.column], lane.group) for lane in vector]
            offsets = [
                None if row is None or column is None else row * row_stride + column * column_stride + n * group_stride
                for row, column, n in sources
            ]
            if offsets.count(None) == len(offsets):
                continue
            first = vector[0]
            row, column = rows.get_input(first.row, row_tap), columns.get_input(first.column, column_tap)
            # The taps of a row share their loads if the columns are contiguous.
            anchor_column = column if column_stride > input_stride else anchor_columns[accumulator]
            anchor = row * row_stride + anchor_column * column_stride + first.group * group_stride
            weights = [lane.group * filter_strides[3] + lane.output * filter_strides[4] for lane in vector]
            for index in range(input_count):
                taps = (row_tap, column_tap, index)
                tap_offset = sum(tap * stride for tap, stride in zip(taps, filter_strides, strict=False))
                image = tuple(None if offset is None else offset + index * input_stride for offset in offsets)
                weight_anchor = tap_offset if filter_strides[4] == 1 else weights[0]
                yield WindowTerm(
                    accumulator,
                    Operand(image, anchor),
                    Operand(tuple(offset + tap_offset for offset in weights), weight_anchor),
                    taps,
                    InputPosition(first.group, row, column, index),
                )


def sort_by_input(terms: Sequence[WindowTerm], rows: TapWindow, columns: TapWindow) -> list[WindowTerm]:
    """Sort by input position, in the direction that gives each accumulator its taps in ascending order."""

    def get_key(term: WindowTerm) -> tuple[int, ...]:
        group, row, column, index = term.position
        return group, row * rows.axis.dilation, column * columns.axis.dilation, index

    return sorted(terms, key=get_key)
