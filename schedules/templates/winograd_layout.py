"""The transformed tensors of a Winograd task, which the window and filter gradient templates share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..ir.builder import Builder, View
from ..microkernels.channels import PackedFilter
from ..microkernels.winograd_tiles import WinogradTiling
from ..microkernels.winograd_transforms import TAPS
from .staging import ScratchImage


@dataclass(frozen=True, eq=False)
class WinogradLayout:
    """A task works block by block, so only its weights are transformed for its whole chunk."""

    tiling: WinogradTiling
    packed_filter: PackedFilter

    @property
    def inputs(self) -> ScratchImage:
        """The inputs of one block's groups, by (point, tile, channel)."""
        grid = self.tiling.grid
        return self._create_image("inputs", grid.channels.block[0] * grid.geometry.group_inputs)

    @property
    def outputs(self) -> ScratchImage:
        return self._create_image("outputs", math.prod(self.tiling.grid.channels.block))

    @property
    def weights(self) -> ScratchImage:
        """By (block, point, element of the matrix)."""
        grid = self.tiling.grid
        matrix_size = grid.geometry.group_inputs * self.packed_filter.block_width
        return ScratchImage("weights", (grid.channels.blocks_per_chunk, self.tiling.point_count, matrix_size), True)

    @property
    def matrix_strides(self) -> tuple[int, ...]:
        """Those of one point's weights, as the filter of a pointwise convolution."""
        return 0, 0, self.packed_filter.block_width, *self.packed_filter.strides[3:]

    @property
    def weight_lanes(self) -> int:
        return self.tiling.get_vector_lanes(self.packed_filter.block_width)

    def get_tap_offsets(self) -> dict[tuple[int, int], int]:
        """Return the packed offset of each weight, by the (row, column) of the input that it multiplies."""
        rows, columns = (range(TAPS)[:: axis.dilation] for axis in self.tiling.grid.geometry.axes)
        row_stride, column_stride = self.packed_filter.strides[:2]
        return {
            (row, column): row_tap * row_stride + column_tap * column_stride
            for row, row_tap in enumerate(rows)
            for column, column_tap in enumerate(columns)
        }

    @contextmanager
    def open_weight_loop(self, builder: Builder, packed: View, transformed: View) -> Iterator[tuple[View, View]]:
        """Loop over the vectors of a chunk's weights. Yields one's first tap, and a view of it by point."""
        layout, grid = self.packed_filter, self.tiling.grid
        with (
            builder.open_loop(0, grid.channels.blocks_per_chunk, name="block") as block,
            builder.open_loop(0, grid.geometry.group_inputs, name="input") as index,
            builder.open_covering_loop(layout.block_width, self.weight_lanes, "channel") as channel,
        ):
            taps = packed.with_strides((layout.block_size, layout.strides[2], 1))
            points = builder.move_view(transformed, block, 0, index * layout.block_width + channel)
            yield builder.move_view(taps, block, index, channel), points.with_strides(transformed.strides[1:2])

    def _create_image(self, name: str, channel_count: int) -> ScratchImage:
        return ScratchImage(name, (self.tiling.point_count, self.tiling.tile_count, channel_count), True)
