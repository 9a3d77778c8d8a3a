"""The knobs of the window and filter gradient templates. Every config that a scheduler accepts is correct."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WindowKnobs:
    # The tile: the outputs that are accumulated in registers at once, and how many of them share a vector.
    rows: int
    columns: int
    channels: int
    lanes: int
    # The axes whose taps are unrolled: "none", "columns", "rows" or "both".
    unroll: str
    # The unrolled taps that share their loads: "none", those of one column ("down"), or "all". Sharing uses registers.
    share: str
    # The inputs of a group that are unrolled.
    inputs: int
    # Compute in the other layout: vectors run along the channels in NCHW, and along the width in NHWC.
    transpose: bool = False
    # Copy a task's input to scratch first, in the layout and the dtype of the vectors.
    stage: bool = False
    # Copy a task's weights to scratch first, in the order in which the tile reads them.
    pack: bool = False
    # Reduce a pool's window in two passes, one for each axis.
    separate: bool = False
    # For max-pool's gradient: add each source to its one output, without a tile.
    scatter: bool = False
    # The rows, columns and channels of a task, and the axis that a thread completes first.
    band: int = 1
    strip: int = 1
    chunk: int = 1
    order: str = "pixels"
    # Prefetch the next task's region during this one.
    prefetch: bool = False
    # The side of a Winograd tile, or 0 for the direct sum. The tile above then multiplies `columns` Winograd tiles.
    winograd: int = 0
    # For max-pool's gradient from validated indices: add each source to its output in the array itself.
    in_place: bool = False


@dataclass(frozen=True)
class FilterKnobs:
    # The tile: the weights that are accumulated in registers at once. 0 taps means one, in a loop over all of them.
    row_taps: int
    column_taps: int
    inputs: int
    channels: int
    lanes: int
    # The pixels that are unrolled, and therefore share their loads.
    rows: int
    columns: int
    # Vectors run along the width, and each weight's lanes are summed at the end of a region.
    planar: bool = False
    # Copy a region of the input, or of the output's gradient, to scratch first, in the layout of the vectors.
    stage: bool = False
    stage_head: bool = False
    # The rows, columns and channels of a region, and the number of partial sums that the regions are assigned to.
    band: int = 1
    strip: int = 1
    chunk: int = 1
    slabs: int = 1
    # Prefetch the next region during this one.
    prefetch: bool = False
    # The side of a Winograd tile, or 0 for the direct sum. The tile above then unrolls `columns` Winograd tiles.
    winograd: int = 0
