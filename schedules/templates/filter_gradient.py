"""The template for filter gradients: the accumulators of some weights stay in registers while pixels are loaded.

The pixels are partitioned into regions, and the regions are assigned to partial sums. A task computes one partial sum
for one chunk of channels, region by region, and a second step adds the partial sums. All of that follows from the
shapes, so the result does not depend on the thread count.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from tvm import tirx

from ..analysis.geometry import Geometry
from ..analysis.patterns import FilterGradient
from ..ir.builder import Builder, Index, View, as_expr, emit_max, emit_min, unravel_index
from ..ir.integers import ceil_div
from ..ir.machine import Machine, get_item_size
from ..ir.vectors import broadcast, load_vector, store_vector
from ..microkernels.channels import PackedFilter
from ..microkernels.copy import emit_copy
from ..microkernels.filter_tile import FilterTile
from ..microkernels.filter_tile_plan import FilterTilePlan
from ..microkernels.knobs import FilterKnobs
from ..microkernels.prefetch import Prefetcher, PrefetchPlan
from ..microkernels.tasks import Grid, Region, estimate_image_cycles
from ..microkernels.winograd_tiles import WinogradTiling
from .staging import ScratchImage, copy_input_region, view_as_image
from .winograd_gradient import WinogradGradient, WinogradGradientPlan

# Adds the terms of a region, given its image and its output's gradient.
type _RegionSum = Callable[[Region, View, View, Prefetcher], None]

# The partial sums may take the memory of this many filters, or of the activations divided by the ratio.
MIN_PARTIAL_SUM_LIMIT, ACTIVATION_RATIO = 2, 12
# The pixels that amortise clearing a partial sum and adding it to the others.
MIN_PARTIAL_SUM_PIXELS = 288
# Rounding errors grow with the regions of one partial sum, so a large batch gets more partial sums than `slabs`.
# The first value applies within the limit on their memory, and the second in any case.
REGIONS_PER_PARTIAL_SUM, MAX_REGIONS_PER_PARTIAL_SUM = 256, 4096
# The partial sums are added in a tree, for the same reason.
SUM_TREE_ARITY, SUM_TREE_DEPTH = 256, 3


def get_partial_sum_limit(geometry: Geometry, batch: Index, filter_size: int) -> Index:
    """Return the number of partial sums whose memory and time are small beside those of the activations."""
    by_memory = batch * geometry.image_elements // (ACTIVATION_RATIO * filter_size)
    return emit_max(
        emit_min(by_memory, batch * geometry.output_pixels // MIN_PARTIAL_SUM_PIXELS), MIN_PARTIAL_SUM_LIMIT
    )


@dataclass(frozen=True, eq=False)
class FilterGradientPlan:
    """A scratch layout is None if the knobs do not use it."""

    pattern: FilterGradient
    output: Any
    machine: Machine
    knobs: FilterKnobs

    def with_knobs(self, **values: Any) -> FilterGradientPlan:
        return FilterGradientPlan(self.pattern, self.output, self.machine, replace(self.knobs, **values))

    @property
    def geometry(self) -> Geometry:
        return self.pattern.geometry

    @cached_property
    def tile(self) -> FilterTilePlan:
        """With `winograd`, the smallest tile, which recomputes a task whose results are not all finite."""
        knobs = replace(self.knobs, row_taps=0, column_taps=0, rows=1, columns=1) if self.knobs.winograd else self.knobs
        return FilterTilePlan(self.geometry, self.machine, knobs)

    @cached_property
    def winograd(self) -> WinogradGradientPlan | None:
        if not self.knobs.winograd:
            return None
        tiling = WinogradTiling(self.grid, self.knobs.winograd, self.machine)
        return WinogradGradientPlan(tiling, self.sum_layout, self.knobs)

    @cached_property
    def grid(self) -> Grid:
        side = self.knobs.winograd
        return Grid.create(self.geometry, self.knobs, (side, side) if side else self.tile.size)

    @cached_property
    def sum_layout(self) -> PackedFilter:
        """One chunk of one partial sum."""
        return PackedFilter.create(self.grid.channels, self.pattern.filter_strides, self.knobs.lanes)

    @property
    def staged_input(self) -> ScratchImage | None:
        return ScratchImage("staged", self.grid.input_extents, not self.knobs.planar) if self.knobs.stage else None

    @property
    def staged_head(self) -> ScratchImage | None:
        return ScratchImage("head", self.grid.output_extents, not self.knobs.planar) if self.knobs.stage_head else None

    @property
    def scratch_bytes(self) -> int:
        """The size of a thread's scratch images, without their padding."""
        images = [*filter(None, (self.staged_input, self.staged_head))]
        images += self.winograd.scratch_images if self.winograd else ()
        return get_item_size(self.geometry.dtype) * sum(math.prod(image.extents) for image in images)

    @property
    def prefetch(self) -> PrefetchPlan | None:
        grid = self.grid
        steps = self.tile.tile_count * ceil_div(grid.rows.size, self.knobs.rows)
        if self.winograd:
            steps = self.winograd.product.tile_count * self.winograd.tiling.point_count
        return (
            PrefetchPlan(grid.channels.blocks_per_chunk * steps, grid.rows.count > 1) if self.knobs.prefetch else None
        )

    @property
    def _region_counts(self) -> list[Index]:
        return [self.pattern.batch, self.grid.rows.count, self.grid.columns.count]

    def emit(self, builder: Builder, memory: Mapping[Any, View]) -> None:
        region_count = builder.bind_index(math.prod(self._region_counts))
        filter_size = self.grid.channels.chunk_count * self.sum_layout.size
        limit = get_partial_sum_limit(self.geometry, self.pattern.batch, filter_size)
        count = emit_min(limit, emit_max(region_count // REGIONS_PER_PARTIAL_SUM, self.knobs.slabs))
        count = emit_max(count, region_count // MAX_REGIONS_PER_PARTIAL_SUM)
        count = emit_min(count, SUM_TREE_ARITY**SUM_TREE_DEPTH)
        count = builder.bind_index(emit_max(emit_min(count, region_count) // 2 * 2, 1), "partial_sum_count")
        sums = builder.allocate_scratch(self.geometry.dtype, count * filter_size, "partial_sums")
        self._emit_partial_sums(builder, memory[self.pattern.image], memory[self.pattern.head], sums, count)
        self._emit_final_sum(builder, memory[self.output], sums, count)

    def _emit_partial_sums(self, builder: Builder, image: View, head: View, sums: View, sum_count: Index) -> None:
        batch, dtype, chunk_count = self.pattern.batch, self.geometry.dtype, self.grid.channels.chunk_count

        def locate_task(task: Index) -> tuple[Index, Index, Index]:
            """Return the chunk of `task`, and the start and the stop of its regions."""
            index, chunk = unravel_index(builder, task, [sum_count, chunk_count])
            bounds = (as_expr((index + end) * math.prod(self._region_counts)) for end in (0, 1))
            first, stop = (builder.bind_index(tirx.truncdiv(bound, as_expr(sum_count))) for bound in bounds)
            return chunk, first, stop

        def locate_region(chunk: Index, index: Index) -> Region:
            chunk = builder.bind_index(chunk)
            return Region(
                builder, self.grid, chunk, *unravel_index(builder, builder.bind_index(index), self._region_counts)
            )

        def emit_regions(task: Index, task_stop: Index, scratch: list[View | None], sum_region: _RegionSum) -> None:
            chunk, first, stop = locate_task(task)
            next_task = locate_task(builder.bind_index(emit_min(task + 1, task_stop - 1)))[:2]
            with builder.open_loop(first, stop, name="region") as index:
                prefetcher = Prefetcher()
                if self.prefetch:
                    pairs = zip((chunk, index + 1), next_task, strict=True)
                    following = locate_region(*(tirx.Select(index + 1 < stop, *map(as_expr, p)) for p in pairs))
                    prefetcher = Prefetcher.create(builder, self.prefetch, batch, following, [image], [head])
                region = locate_region(chunk, index)
                sum_region(region, *self._stage_region(builder, region, image, head, *scratch), prefetcher)

        cycles = batch * estimate_image_cycles(self.geometry, self.machine)
        with builder.open_parallel_region(sum_count * chunk_count, cycles, [sum_count]) as tasks:
            layouts = self.staged_input, self.staged_head
            scratch = [layout.allocate_views(builder, [dtype])[0] if layout else None for layout in layouts]
            winograd = self.winograd and WinogradGradient(builder, self.winograd)
            with builder.open_loop(*tasks, name="task") as task:
                task_sums = builder.move_view(sums.add_offset(task * self.sum_layout.size))
                with ExitStack() as fallback:
                    if winograd:
                        winograd.clear_sums()
                        emit_regions(task, tasks[1], scratch, winograd.sum_region)
                        fallback.enter_context(builder.open_if(winograd.store_sums(task_sums)))
                    with self._open_vector_loop(builder) as (start, lanes):
                        store_vector(builder, task_sums.add_offset(start), 0, broadcast(tirx.const(0, dtype), lanes))
                    emit_regions(task, tasks[1], scratch, partial(self._sum_region, builder, task_sums))

    def _stage_region(
        self, builder: Builder, region: Region, image: View, head: View, staged: View | None, staged_head: View | None
    ) -> tuple[View, View]:
        image, head = region.select_input(image), region.select_output(head)
        if staged:
            copy_input_region(builder, self.machine, region, staged, image)
            image = view_as_image(builder, staged, region.input_origin)
        if staged_head:
            source = builder.move_view(head, *region.origin, 0)
            emit_copy(builder, self.machine, staged_head, source, region.output_extents, region.min_output_extents)
            head = view_as_image(builder, staged_head, region.origin)
        return image, head

    def _sum_region(
        self, builder: Builder, sums: View, region: Region, image: View, head: View, prefetcher: Prefetcher
    ) -> None:
        geometry, channels, layout = self.geometry, self.grid.channels, self.sum_layout
        with (
            channels.open_block_loop(builder, 0) as (major, group),
            channels.open_block_loop(builder, 1) as (minor, output),
        ):
            FilterTile(builder, self.tile, prefetcher).emit(
                builder.move_view(image, 0, 0, group * geometry.group_inputs),
                builder.move_view(head, 0, 0, group * geometry.group_outputs + output),
                sums.add_offset((major + minor) * layout.block_size).with_strides(layout.strides),
                region.ranges,
            )

    def _emit_final_sum(self, builder: Builder, output: View, sums: View, sum_count: Index) -> None:
        channels, size = self.grid.channels, self.sum_layout.size
        cycles = (sum_count + 2) * (channels.chunk_count * size // self.knobs.lanes)
        with (
            builder.open_parallel_region(channels.chunk_count, cycles, [sum_count]) as tasks,
            builder.open_loop(*tasks, name="chunk") as chunk,
        ):
            first_sum = builder.move_view(sums.add_offset(chunk * size))
            for level in range(SUM_TREE_DEPTH):
                self._emit_tree_level(builder, first_sum, sum_count, level)
            weights = output.with_strides(self.pattern.filter_strides)
            weights = builder.move_view(weights, 0, 0, 0, *map(builder.bind_index, channels.get_origin(chunk)))
            for source, target, extents in self.sum_layout.iterate_copies(first_sum, weights):
                emit_copy(builder, self.machine, target, source, extents)

    def _emit_tree_level(self, builder: Builder, sums: View, sum_count: Index, level: int) -> None:
        """Add the partial sums that remain at `level` of a tree, in groups, each to the first of its group."""
        step, stride = SUM_TREE_ARITY**level, self.grid.channels.chunk_count * self.sum_layout.size
        group_size = step * SUM_TREE_ARITY
        with builder.open_loop(0, sum_count, group_size, "group") as first:
            stop = builder.bind_index(emit_min(first + group_size, sum_count))
            with (
                builder.open_loop(first + step, stop, step, "partial_sum") as index,
                self._open_vector_loop(builder) as (start, lanes),
            ):
                target, source = (builder.move_view(sums.add_offset(n * stride + start)) for n in (first, index))
                store_vector(builder, target, 0, load_vector(target, 0, lanes) + load_vector(source, 0, lanes))

    @contextmanager
    def _open_vector_loop(self, builder: Builder) -> Iterator[tuple[Index, int]]:
        """Loop over one chunk of a partial sum. Yields the offset and the lane count of a vector."""
        lanes = math.gcd(self.sum_layout.size, self.machine.get_lane_count(self.geometry.dtype))
        with builder.open_loop(0, self.sum_layout.size, lanes) as start:
            yield start, lanes
