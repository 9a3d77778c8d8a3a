"""Assigns the outputs of a tile to the lanes of vectors."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Lane(NamedTuple):
    """The coordinates of one output, relative to the tile's origin. Also the extents of a tile."""

    row: int
    column: int
    group: int
    output: int


type Vector = tuple[Lane, ...]


def split_into_runs(shape: Lane, strides: Sequence[int], lanes: int) -> list[list[Lane]]:
    """Return the outputs of a tile of `shape` as runs of consecutive addresses.

    A run ends with the innermost axis, unless that would leave half of a vector unused. Then it continues into the
    next pixel or row, if that is contiguous.
    """
    row_stride, column_stride, channel_stride = strides
    channels = shape.group * shape.output
    length = 1
    for stride, extent in sorted([(channel_stride, channels), (column_stride, shape.column), (row_stride, shape.row)]):
        if stride == length and 2 * length <= lanes:
            length *= extent

    def get_offset(lane: Lane) -> int:
        channel = lane.group * shape.output + lane.output
        return lane.row * row_stride + lane.column * column_stride + channel * channel_stride

    ordered = sorted(itertools.starmap(Lane, itertools.product(*map(range, shape))), key=get_offset)
    return [ordered[start : start + length] for start in range(0, len(ordered), length)]


def split_into_vectors(run: Sequence[Lane], lanes: int) -> list[Vector]:
    """Return full vectors that cover `run`. The last one moves back to overlap the previous one."""
    starts = (max(min(start, len(run) - lanes), 0) for start in range(0, len(run), lanes))
    return [tuple(run[start : start + lanes]) for start in starts]


def group_by_phase(run: Sequence[Lane], row_period: int, column_period: int) -> list[list[Lane]]:
    """Group the outputs that use the same taps, so that no lane of a vector multiplies a zero."""
    phases: dict[tuple[int, int], list[Lane]] = {}
    for lane in run:
        phases.setdefault((lane.row % row_period, lane.column % column_period), []).append(lane)
    return list(phases.values())


def swap_middle_quarters(vector: Vector) -> Vector:
    """Return the order in which one AVX instruction selects every second element of two vectors."""
    quarter = len(vector) // 4
    return tuple(lane for part in (0, 2, 1, 3) for lane in vector[part * quarter : (part + 1) * quarter])
