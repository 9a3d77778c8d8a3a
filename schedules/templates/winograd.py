"""An alternative to the window tile for 3x3 filters of stride 1, with 2.25 or 4 times fewer multiply-adds.

A task transforms its input tiles, multiplies each point of them by the transformed weights with the window tile of a
pointwise convolution, and transforms the products to outputs.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..ir.builder import Builder, Index, View
from ..ir.expressions import Expr
from ..ir.integers import ceil_div
from ..ir.machine import get_item_size
from ..microkernels.accumulators import StreamingAccumulators
from ..microkernels.knobs import WindowKnobs
from ..microkernels.lanes import Lane
from ..microkernels.outputs import Destination, OutputWriter
from ..microkernels.prefetch import FilterPrefetcher, Prefetcher
from ..microkernels.tasks import Region, iterate_tiles
from ..microkernels.window_tile import Sources, WindowTile
from ..microkernels.window_tile_plan import VectorLayout, WindowTilePlan
from ..microkernels.winograd_tiles import FiniteCheck, RegionTiles, emit_transform
from ..microkernels.winograd_transforms import TAPS, TRANSFORMS, transform_square
from .constant_filter import ConstantFilter
from .staging import ScratchImage, ScratchKey
from .window_stage import WindowStage
from .winograd_layout import WinogradLayout

# The elements by which prefetching at least precedes the weights in use.
MIN_PREFETCH_DISTANCE = 1024


@dataclass(frozen=True, eq=False)
class WinogradPlan(WinogradLayout):
    stage: WindowStage
    knobs: WindowKnobs

    @cached_property
    def product(self) -> WindowTilePlan:
        knobs = replace(self.knobs, transpose=False, stage=True)
        return WindowTilePlan(self.tiling.product_geometry, self.stage.machine, "product", False, knobs)

    @property
    def scratch_images(self) -> list[ScratchImage]:
        return [self.inputs, self.outputs, *[self.weights] * (not self.stage.has_constant_filter)]

    @property
    def filter_bytes(self) -> int:
        geometry = self.stage.geometry
        return math.prod(self.weights.extents) * self.tiling.grid.channels.chunk_count * get_item_size(geometry.dtype)

    @property
    def filter_prefetch_step(self) -> int | None:
        """The constant weights to prefetch in each iteration of a tile's loop, if they do not stay in L2."""
        if not self.stage.has_constant_filter or self.filter_bytes < self.stage.machine.l2_bytes:
            return None
        tile_count = ceil_div(self.tiling.tile_count, self.product.size[1])
        return ceil_div(self.weights.extents[2], tile_count * (self.stage.geometry.group_inputs // self.knobs.inputs))

    def get_constant_offset(self, chunk: Index) -> Index:
        """Return the offset of a chunk's transformed weights in a constant filter. They follow all the packed ones."""
        layout = self.packed_filter
        return layout.size * layout.channels.chunk_count + chunk * math.prod(self.weights.extents)


@dataclass(frozen=True, eq=False)
class ConstantWinogradFilter(ConstantFilter):
    """`layout` has the taps of an input together."""

    plan: WinogradPlan

    @property
    def size(self) -> int:
        return self.plan.get_constant_offset(self.layout.channels.chunk_count)

    def pack(self, array: np.ndarray) -> np.ndarray:
        plan, packed = self.plan, super().pack(array)
        width, offsets = self.layout.block_width, plan.get_tap_offsets()
        taps = packed[: super().size].reshape(-1, plan.stage.geometry.group_inputs, TAPS**2 * width)
        points = packed[super().size :].reshape(len(taps), plan.tiling.point_count, -1, width)

        def load_tap(row: int, column: int) -> np.ndarray:
            return taps[..., offsets[row, column] :][..., :width]

        with np.errstate(invalid="ignore", over="ignore"):
            for row, column, values in transform_square(TRANSFORMS[plan.tiling.size].filter, TAPS, load_tap):
                points[:, plan.tiling.get_point(row, column)] = values
        return packed


class Winograd:
    """Allocates one thread's scratch, and emits its part of a task. `weights` is the kernel's argument."""

    def __init__(self, builder: Builder, plan: WinogradPlan, weights: View) -> None:
        self._builder, self._plan, self._constants = builder, plan, weights
        self._transforms, dtypes = TRANSFORMS[plan.tiling.size], [plan.stage.geometry.dtype]
        self._inputs, self._products, *self._weights = [
            *image.allocate_views(builder, dtypes) for image in plan.scratch_images
        ]
        self._input_key, self._filter_key = ScratchKey(builder), ScratchKey(builder)
        step = plan.filter_prefetch_step
        self._filter_prefetcher = FilterPrefetcher(builder, weights, step) if step else None

    def emit(self, region: Region, sources: Sources, destination: Destination, prefetcher: Prefetcher) -> Expr:
        """Return the condition that some result was not finite, in which case the outputs must be computed again."""
        builder, plan, tiling = self._builder, self._plan, self._plan.tiling
        geometry, channels = plan.stage.geometry, tiling.grid.channels
        assert sources.filter
        tiles, weights = RegionTiles(builder, tiling, region.ranges), self._emit_filter(region, sources.filter)
        check = FiniteCheck(builder, geometry.dtype, tiling.get_vector_lanes(plan.outputs.extents[2]))
        with channels.open_block_loop(builder, 0) as (major, group):
            with self._input_key.open_if_changed(region.input_key * geometry.groups + group):
                image = builder.move_view(sources.images[0], 0, 0, group * geometry.group_inputs)
                tiles.transform_image(
                    self._transforms.input, tiling.input_axes, image, self._inputs, plan.inputs.extents[2]
                )
            with channels.open_block_loop(builder, 1) as (minor, output):
                self._multiply_points(tiles, builder.move_view(weights, major + minor, 0, 0), prefetcher)
                block = destination.move_to_channel(builder, group * geometry.group_outputs + output)
                self._transform_products(tiles, block, check)
        return check.has_failed()

    def _emit_filter(self, region: Region, packed: View) -> View:
        """Return the chunk's transformed weights."""
        builder, plan = self._builder, self._plan
        if plan.stage.has_constant_filter:
            _, point_count, size = plan.weights.extents
            chunk = self._constants.add_offset(plan.get_constant_offset(region.chunk))
            return chunk.with_strides((point_count * size, size, 1))
        with (
            self._filter_key.open_if_changed(region.chunk),
            plan.open_weight_loop(builder, packed, self._weights[0]) as (taps, points),
        ):
            values = emit_transform(
                builder, self._transforms.filter, TAPS, taps, plan.get_tap_offsets(), plan.weight_lanes
            )
            plan.tiling.store_points(builder, points, values)
        return self._weights[0]

    def _multiply_points(self, tiles: RegionTiles, weights: View, prefetcher: Prefetcher) -> None:
        builder, plan = self._builder, self._plan
        tile, (row_spans, column_spans) = WindowTile(builder, plan.product, plan.stage.window, None), plan.product.spans
        with builder.open_loop(0, plan.tiling.point_count, name="point") as point:
            prefetcher.advance()
            matrix = builder.move_view(weights, 0, point, 0).with_strides(plan.matrix_strides)
            if self._filter_prefetcher:
                self._filter_prefetcher.seek(matrix.origin + max(weights.strides[1], MIN_PREFETCH_DISTANCE))
            sources = Sources([builder.move_view(self._inputs, point, 0, 0)], matrix, self._filter_prefetcher)
            destination = Destination([builder.move_view(self._products, point, 0, 0)], [], 0, 0)
            # In a short region, the last tile also multiplies stale inputs, whose products nothing reads.
            for span, first in iterate_tiles(builder, column_spans, (0, tiles.count), "tile"):
                tile.emit(sources, destination, (row_spans[0], span), (0, first))

    def _transform_products(self, tiles: RegionTiles, destination: Destination, check: FiniteCheck) -> None:
        builder, tiling, stage = self._builder, self._plan.tiling, self._plan.stage
        channel_count, offsets = self._plan.outputs.extents[2], tiling.get_point_offsets(self._products)
        lanes = tiling.get_vector_lanes(channel_count)
        for (rows, columns), origin, index in tiles.iterate_tiles(tiling.output_axes):
            pixels = [(row, column) for row in range(rows.size) for column in range(columns.size)]
            vectors = [tuple(Lane(*pixel, 0, lane) for lane in range(lanes)) for pixel in pixels]
            layout = VectorLayout(vectors, {v: [(n, lane) for lane in range(lanes)] for n, v in enumerate(vectors)})
            with builder.open_covering_loop(channel_count, lanes, "channel") as channel:
                target = destination.move_to_channel(builder, channel)
                writer = OutputWriter(builder, stage.machine, stage.geometry, layout, stage.epilogue, target, origin)
                results = StreamingAccumulators(
                    builder, stage.machine, [()] * len(pixels), range(len(pixels)), writer.store_vectors
                )
                source = builder.move_view(self._products, 0, index, channel)
                values = emit_transform(builder, self._transforms.output, tiling.side, source, offsets, lanes)
                for row, column, value in values:
                    if (row, column) in pixels:
                        check.add_value(value, ends_line=row == rows.size - 1)
                        results.set_values(pixels.index((row, column)), [value])
                writer.store_vectors(results)
