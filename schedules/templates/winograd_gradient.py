"""An alternative to the filter gradient's tile for 3x3 filters of stride 1, with 2.25 times fewer multiply-adds.

A task transforms the tiles of the image and of the output's gradient, sums their products for each point with the
tile of a pointwise filter gradient, and finally transforms those sums to weights.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx

from ..ir.builder import Builder, View
from ..ir.expressions import Expr
from ..ir.vectors import broadcast, store_vector
from ..microkernels.filter_tile import FilterTile
from ..microkernels.filter_tile_plan import FilterTilePlan
from ..microkernels.knobs import FilterKnobs
from ..microkernels.prefetch import Prefetcher
from ..microkernels.tasks import Region
from ..microkernels.winograd_tiles import FiniteCheck, RegionTiles, emit_transform
from ..microkernels.winograd_transforms import TAPS, TRANSFORMS, transform_filter_gradient, transform_head
from .staging import ScratchImage
from .winograd_layout import WinogradLayout


@dataclass(frozen=True, eq=False)
class WinogradGradientPlan(WinogradLayout):
    knobs: FilterKnobs

    @cached_property
    def product(self) -> FilterTilePlan:
        """Only the largest region has code for a remainder, so the unrolled tiles divide those of the others."""
        *short_counts, count = self.tiling.tile_counts
        columns = math.gcd(min(self.knobs.columns, count), *short_counts)
        knobs = replace(self.knobs, row_taps=1, column_taps=1, rows=1, columns=columns)
        return FilterTilePlan(self.tiling.product_geometry, self.tiling.machine, knobs)

    @property
    def scratch_images(self) -> list[ScratchImage]:
        return [self.inputs, self.outputs, self.weights]


class WinogradGradient:
    """Allocates one thread's scratch, and emits its parts of a task."""

    def __init__(self, builder: Builder, plan: WinogradGradientPlan) -> None:
        self._builder, self._plan, self._dtype = builder, plan, plan.tiling.grid.geometry.dtype
        self._inputs, self._heads, self._sums = [
            *image.allocate_views(builder, [self._dtype]) for image in plan.scratch_images
        ]

    def clear_sums(self) -> None:
        builder, lanes = self._builder, self._plan.weight_lanes
        with builder.open_covering_loop(self._plan.weights.extents[0] * self._sums.strides[0], lanes) as start:
            store_vector(builder, self._sums.add_offset(start), 0, broadcast(tirx.const(0, self._dtype), lanes))

    def sum_region(self, region: Region, image: View, head: View, prefetcher: Prefetcher) -> None:
        builder, plan, tiling = self._builder, self._plan, self._plan.tiling
        geometry, channels, tiles = (
            tiling.grid.geometry,
            tiling.grid.channels,
            RegionTiles(builder, tiling, region.ranges),
        )
        with channels.open_block_loop(builder, 0) as (major, group):
            source = builder.move_view(image, 0, 0, group * geometry.group_inputs)
            tiles.transform_image(TRANSFORMS[2].input, tiling.input_axes, source, self._inputs, plan.inputs.extents[2])
            with channels.open_block_loop(builder, 1) as (minor, output):
                source = builder.move_view(head, 0, 0, group * geometry.group_outputs + output)
                tiles.transform_image(transform_head, tiling.output_axes, source, self._heads, plan.outputs.extents[2])
                with builder.open_loop(0, tiling.point_count, name="point") as point:
                    FilterTile(builder, plan.product, prefetcher).emit(
                        builder.move_view(self._inputs, point, 0, 0),
                        builder.move_view(self._heads, point, 0, 0),
                        builder.move_view(self._sums, major + minor, point, 0).with_strides(plan.matrix_strides),
                        ((0, 1), (0, tiles.count)),
                    )

    def store_sums(self, sums: View) -> Expr:
        """Return the condition that some weight is not finite, in which case `sums` must be computed again."""
        builder, plan, offsets = self._builder, self._plan, self._plan.get_tap_offsets()
        check = FiniteCheck(builder, self._dtype, plan.weight_lanes)
        with plan.open_weight_loop(builder, sums, self._sums) as (taps, points):
            sources = plan.tiling.get_point_offsets(points)
            for row, column, value in emit_transform(
                builder, transform_filter_gradient, plan.tiling.side, points, sources, plan.weight_lanes
            ):
                check.add_value(value, ends_line=row == TAPS - 1)
                store_vector(builder, taps, offsets[row, column], value)
        return check.has_failed()
