"""Partitions the output channels among tasks and tiles, and lays out a task's weights in scratch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..analysis.geometry import Geometry
from ..ir.builder import Builder, Index, View, clamp_start
from ..ir.integers import ceil_div, round_up, round_up_to_power_of_two


@dataclass(frozen=True)
class ChannelPartition:
    """A task has a `chunk` of the output channels, and a tile a `block` of a chunk. Both are (groups, outputs)."""

    geometry: Geometry
    chunk: tuple[int, int]
    block: tuple[int, int]

    @staticmethod
    def create(geometry: Geometry, chunk: int, block: int) -> ChannelPartition:
        return ChannelPartition(geometry, geometry.get_block_shape(max(chunk, block)), geometry.get_block_shape(block))

    @property
    def chunks_per_group(self) -> int:
        return ceil_div(self.geometry.group_outputs, self.chunk[1])

    @property
    def chunk_count(self) -> int:
        return ceil_div(self.geometry.groups, self.chunk[0]) * self.chunks_per_group

    @property
    def blocks_per_group(self) -> int:
        return ceil_div(self.chunk[1], self.block[1])

    @property
    def blocks_per_chunk(self) -> int:
        return ceil_div(self.chunk[0], self.block[0]) * self.blocks_per_group

    @property
    def chunk_inputs(self) -> int:
        return self.chunk[0] * self.geometry.group_inputs

    @property
    def chunk_outputs(self) -> int:
        return math.prod(self.chunk)

    def get_origin(self, chunk: Index) -> tuple[Index, Index]:
        """Return the first group of `chunk`, and its first output within that group."""
        group = clamp_start(chunk // self.chunks_per_group * self.chunk[0], self.chunk[0], self.geometry.groups)
        output = clamp_start(chunk % self.chunks_per_group * self.chunk[1], self.chunk[1], self.geometry.group_outputs)
        return group, output

    @contextmanager
    def open_block_loop(self, builder: Builder, axis: int) -> Iterator[tuple[Index, Index]]:
        """Loop over a chunk's blocks along the groups (`axis` 0) or the outputs (1).

        Yields this axis's term of the block's index, and the block's first group or output.
        """
        extent, step = self.chunk[axis], self.block[axis]
        with builder.open_loop(0, ceil_div(extent, step), name="block") as index:
            stride = 1 if axis else self.blocks_per_group
            yield index * stride, builder.bind_index(clamp_start(index * step, step, extent))


@dataclass(frozen=True)
class PackedFilter:
    """The layout of a chunk's weights in scratch: block after block, each with its channels last."""

    channels: ChannelPartition
    block_size: int
    # Those of (row tap, column tap, input, group, output) within a block.
    strides: tuple[int, ...]

    @staticmethod
    def create(channels: ChannelPartition, order: Sequence[int], lanes: int) -> PackedFilter:
        """The row taps, column taps and inputs get strides in the same order as the first three values of `order`."""
        geometry, count = channels.geometry, math.prod(channels.block)
        extents = geometry.rows.taps, geometry.columns.taps, geometry.group_inputs
        size = round_up(count, min(lanes, round_up_to_power_of_two(count)))
        strides = [0, 0, 0, channels.block[1], 1]
        for axis in sorted(range(3), key=order.__getitem__):
            strides[axis] = size
            size *= extents[axis]
        return PackedFilter(channels, size, tuple(strides))

    @property
    def block_width(self) -> int:
        """The channels of a block, with their padding."""
        return min(self.strides[:3])

    @property
    def size(self) -> int:
        return self.block_size * self.channels.blocks_per_chunk

    def iterate_copies(self, packed: View, weights: View) -> Iterator[tuple[View, View, tuple[int, ...]]]:
        """Yield corresponding regions of the scratch `packed` and of the chunk's `weights`, and their extents.

        The blocks are two more axes of a region, so that a copy can traverse the filter in address order.
        """
        channels, geometry = self.channels, self.channels.geometry
        packed = packed.with_strides((*self.strides, self.block_size * channels.blocks_per_group, self.block_size))
        steps = [size * stride for size, stride in zip(channels.block, weights.strides[3:], strict=True)]
        # The (first block, first channel, count) of the aligned blocks, and of a last one that overlaps them.
        parts = [
            [(0, 0, extent // size), *[(extent // size, extent - size, 1)] * (extent % size > 0)]
            for extent, size in zip(channels.chunk, channels.block, strict=True)
        ]
        extents = geometry.rows.taps, geometry.columns.taps, geometry.group_inputs, *channels.block
        for (major, group, major_count), (minor, output, minor_count) in itertools.product(*parts):
            yield (
                packed.add_offset(packed.get_offset(0, 0, 0, 0, 0, major, minor)),
                weights.add_offset(weights.get_offset(0, 0, 0, group, output)).with_strides((*weights.strides, *steps)),
                (*extents, major_count, minor_count),
            )
