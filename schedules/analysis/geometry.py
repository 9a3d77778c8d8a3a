"""The sizes and index arithmetic of a sliding window."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..ir.integers import ceil_div, round_up
from ..ir.machine import get_item_size


@dataclass(frozen=True)
class Span:
    """Tiles of `size` outputs, from `start` to `stop`, that have the same taps in the padding and share their code."""

    start: int
    stop: int
    size: int
    # The range of taps outside the padding is computed at run time.
    is_guarded: bool = False

    @property
    def tile_count(self) -> int:
        return (self.stop - self.start) // self.size

    @property
    def first_tile(self) -> range:
        return range(self.start, self.start + self.size)


@dataclass(frozen=True)
class Axis:
    """Output `o` and tap `t` read input `(o * stride + t * dilation + offset) / divisor`, if that input exists.

    A forward pass has divisor 1. Its input gradient has the forward stride as the divisor.
    """

    inputs: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    offset: int = 0
    divisor: int = 1

    @cached_property
    def period(self) -> int:
        """The distance between outputs that use the same taps."""
        return self.divisor // math.gcd(self.stride, self.divisor)

    @property
    def is_pointwise(self) -> bool:
        return (self.inputs, self.taps, self.stride, self.offset) == (self.outputs, 1, self.divisor, 0)

    @property
    def window_extent(self) -> int:
        return self.get_input_extent(1)

    @property
    def max_live_taps(self) -> int:
        """The maximum number of taps through which one output reads an input."""
        return min(ceil_div(self.taps, self.divisor // math.gcd(self.dilation, self.divisor)), self.inputs)

    def get_numerator(self, output: Any, tap: Any) -> Any:
        return output * self.stride + tap * self.dilation + self.offset

    def get_input(self, output: Any, tap: Any) -> Any:
        """Return the index of the input that `output` reads through `tap`."""
        return self.get_numerator(output, tap) // self.divisor

    def has_input(self, output: Any, tap: Any) -> Any:
        """Return whether `output` reads an input through `tap`. Accepts ints or NumPy arrays."""
        numerator = self.get_numerator(output, tap)
        return (numerator >= 0) & (numerator < self.inputs * self.divisor) & (numerator % self.divisor == 0)

    def get_input_extent(self, output_count: int) -> int:
        """Return the maximum length of the range of inputs that `output_count` consecutive outputs read."""
        extent = (output_count - 1) * self.stride + (self.taps - 1) * abs(self.dilation)
        return min(extent // self.divisor + 1, self.inputs)

    def get_output_stop(self, input_index: Any) -> Any:
        """Return a bound above the outputs that read `input_index` or an earlier input, for a stride of 1."""
        return input_index * self.divisor - self.offset - min((self.taps - 1) * self.dilation, 0) + 1

    def get_unpadded_outputs(self, tap: int) -> tuple[int, int]:
        """Return the start and the stop of the outputs for which `tap` is not in the padding."""
        start = self.get_numerator(0, tap)
        edges = (ceil_div(edge - start, self.stride) for edge in (0, self.inputs * self.divisor))
        first, stop = (min(max(edge, 0), self.outputs) for edge in edges)
        return first, stop

    def split_unrolled(self, tile_size: int, taps: range) -> list[Span]:
        """Return the spans for code that unrolls `taps`. `tile_size` is a multiple of the period, or `outputs`."""
        edges = {self.outputs, *itertools.chain.from_iterable(map(self.get_unpadded_outputs, taps))}
        aligned = {0, *(edge // tile_size * tile_size for edge in edges), *(round_up(e, tile_size) for e in edges)}
        bounds = sorted({min(bound, self.outputs) for bound in aligned})
        return [Span(start, stop, min(tile_size, stop - start)) for start, stop in itertools.pairwise(bounds)]

    def split_rolled(self, tile_size: int) -> list[Span]:
        """Return the spans for code that loops over the taps. Outputs near the padding are computed one at a time."""
        starts, stops = zip(*map(self.get_unpadded_outputs, (0, self.taps - 1)), strict=True)
        first, stop = round_up(max(starts), tile_size), min(stops) // tile_size * tile_size
        if tile_size == 1 or self.divisor > 1 or first >= stop:
            return [Span(0, self.outputs, 1, is_guarded=True)]
        spans = Span(0, first, 1, True), Span(first, stop, tile_size), Span(stop, self.outputs, 1, True)
        return [span for span in spans if span.start < span.stop]


@dataclass(frozen=True)
class Geometry:
    """One image of a windowed operator. Depthwise convolution and pooling have one input per group."""

    rows: Axis
    columns: Axis
    groups: int
    group_inputs: int
    group_outputs: int
    channels_last: bool
    # The dtype of the accumulators, and that of the image in memory.
    dtype: str
    stored_dtype: str
    # The distance between adjacent NHWC pixels of the input and of the output, if it exceeds their channel count.
    input_pitch: int = 0
    output_pitch: int = 0

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.columns

    @property
    def is_half(self) -> bool:
        return self.stored_dtype in ("float16", "bfloat16")

    @property
    def input_channels(self) -> int:
        return self.groups * self.group_inputs

    @property
    def output_channels(self) -> int:
        return self.groups * self.group_outputs

    @property
    def output_pixels(self) -> int:
        return self.rows.outputs * self.columns.outputs

    @property
    def tap_count(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def phase_count(self) -> int:
        """The number of classes of output pixels that use the same taps."""
        return self.rows.period * self.columns.period

    @property
    def term_count(self) -> int:
        """The multiply-adds or comparisons of one image, including those in the padding."""
        pixels = self.output_pixels / self.phase_count
        return math.ceil(pixels * self.tap_count * self.group_inputs * self.output_channels)

    @cached_property
    def input_strides(self) -> tuple[int, ...]:
        return self._get_strides(self.rows.inputs, self.columns.inputs, self.input_pitch or self.input_channels)

    @cached_property
    def output_strides(self) -> tuple[int, ...]:
        return self.get_output_strides(self.output_pitch)

    def get_output_strides(self, pitch: int) -> tuple[int, ...]:
        return self._get_strides(self.rows.outputs, self.columns.outputs, pitch or self.output_channels)

    @property
    def input_elements(self) -> int:
        return self.rows.inputs * self.columns.inputs * self.input_channels

    @property
    def output_elements(self) -> int:
        return self.output_pixels * self.output_channels

    @property
    def image_elements(self) -> int:
        """The size of one image's input and output together."""
        return self.input_elements + self.output_elements

    @cached_property
    def image_bytes(self) -> int:
        return self.image_elements * get_item_size(self.stored_dtype)

    def get_block_shape(self, channels: int) -> tuple[int, int]:
        """Return at most `channels` output channels as (groups, outputs per group): whole groups, or part of one."""
        if channels < self.group_outputs:
            return 1, channels
        return min(channels // self.group_outputs, self.groups), self.group_outputs

    def count_blocks(self, channels: int) -> int:
        """Return the number of blocks of `channels` that cover the output channels."""
        groups, outputs = self.get_block_shape(channels)
        return ceil_div(self.groups, groups) * ceil_div(self.group_outputs, outputs)

    def flatten_pixels(self) -> Geometry:
        """Return a pointwise image as one row, so that a tile can cross the end of a row. Others are unchanged."""
        if not (self.rows.is_pointwise and self.columns.is_pointwise):
            return self
        return replace(self, rows=Axis(1, 1), columns=Axis(self.output_pixels, self.output_pixels))

    def _get_strides(self, rows: int, columns: int, channels: int) -> tuple[int, ...]:
        """Return the strides of (image, row, column, channel)."""
        inner = (columns * channels, channels, 1) if self.channels_last else (columns, 1, rows * columns)
        return rows * columns * channels, *inner
