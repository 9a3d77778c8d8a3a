"""The template for forward kernels and input gradients: the tasks, their scratch, and the loops around the tile.

A task is a band of rows, a strip of columns and a chunk of channels of one image. It accesses the arrays in place,
unless a knob makes it work on a copy of its region.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ..ir.builder import Builder, Index, View, emit_min, unravel_index
from ..ir.integers import ceil_div
from ..ir.machine import get_item_size, get_register_dtype
from ..microkernels.accumulators import cast_lanes
from ..microkernels.channels import PackedFilter
from ..microkernels.copy import emit_copy
from ..microkernels.knobs import WindowKnobs
from ..microkernels.outputs import Destination
from ..microkernels.prefetch import FilterPrefetcher, Prefetcher, PrefetchPlan
from ..microkernels.tasks import Grid, Region, estimate_image_cycles, iterate_tiles
from ..microkernels.tiling import Range
from ..microkernels.window_tile import Sources, WindowTile
from ..microkernels.window_tile_plan import WindowTilePlan
from ..microkernels.winograd_tiles import WinogradTiling
from .constant_filter import ConstantFilter
from .in_place_scatter import emit_in_place_scatter
from .scatter import Scatter
from .staging import ScratchImage, ScratchKey, copy_input_region, view_as_image
from .window_stage import WindowStage
from .winograd import ConstantWinogradFilter, Winograd, WinogradPlan

# With more tiles for each block of weights, the first one's cache misses cost less than the prefetch instructions.
MAX_PREFETCHED_TILES = 100


@dataclass(frozen=True, eq=False)
class WindowPlan:
    """A scratch layout is None if the knobs do not use it."""

    stage: WindowStage
    knobs: WindowKnobs

    def with_knobs(self, **values: Any) -> WindowPlan:
        return WindowPlan(self.stage, replace(self.knobs, **values))

    @cached_property
    def tile(self) -> WindowTilePlan:
        """With `winograd`, the smallest tile, which recomputes a task whose results are not all finite."""
        stage, knobs = self.stage, self.knobs
        if knobs.winograd:
            knobs = replace(knobs, rows=1, columns=1, unroll="none", inputs=1)
        return WindowTilePlan(stage.geometry, stage.machine, stage.kind, stage.is_long_sum, knobs)

    @cached_property
    def winograd(self) -> WinogradPlan | None:
        if not (self.knobs.winograd and self.packed_filter):
            return None
        tiling = WinogradTiling(self.grid, self.knobs.winograd, self.stage.machine)
        return WinogradPlan(tiling, self.packed_filter, self.stage, self.knobs)

    @property
    def tile_size(self) -> tuple[int, int]:
        return (self.knobs.winograd, self.knobs.winograd) if self.knobs.winograd else self.tile.size

    @cached_property
    def grid(self) -> Grid:
        return Grid.create(self.stage.geometry, self.knobs, self.tile_size)

    @property
    def staged_inputs(self) -> ScratchImage | None:
        return ScratchImage("staged", self.grid.input_extents, not self.tile.is_planar) if self.knobs.stage else None

    @property
    def staged_outputs(self) -> ScratchImage | None:
        is_staged = self.knobs.transpose or self.knobs.scatter
        return ScratchImage("results", self.grid.output_extents, not self.tile.is_planar) if is_staged else None

    @property
    def scatters_in_float64(self) -> bool:
        return self.knobs.scatter and self.stage.is_long_sum

    @property
    def row_results(self) -> ScratchImage | None:
        """The outputs of the first of two separate passes."""
        if not self.knobs.separate:
            return None
        extents = self.grid.rows.input_extent, *self.grid.output_extents[1:]
        return ScratchImage("row_results", extents, not self.tile.is_planar)

    @property
    def scratch_bytes(self) -> int:
        """The size of a thread's scratch images, without their padding."""
        images = [*filter(None, (self.staged_inputs, self.staged_outputs, self.row_results))]
        images += self.winograd.scratch_images if self.winograd else ()
        dtype = "float64" if self.scatters_in_float64 else self.stage.geometry.dtype
        return get_item_size(dtype) * sum(math.prod(image.extents) for image in images)

    @cached_property
    def packed_filter(self) -> PackedFilter | None:
        # The unrolled taps of an input are read together. Otherwise the filter's own order is the fastest to copy.
        has_unrolled_taps = self.knobs.unroll == "both" or self.knobs.winograd
        order = (1, 0, 2) if has_unrolled_taps else self.stage.window.filter_strides
        return PackedFilter.create(self.grid.channels, order, self.knobs.lanes) if self.knobs.pack else None

    @property
    def packed_chunk_count(self) -> int:
        """The chunks whose packed weights a thread keeps: all, if its tasks alternate between them and they fit L2."""
        layout, count = self.packed_filter, self.grid.channels.chunk_count
        size_bytes = layout.size * count * get_item_size(self.stage.geometry.dtype) if layout else 0
        return count if self.knobs.order == "pixels" and size_bytes <= self.stage.machine.l2_bytes else 1

    @property
    def constant_packer(self) -> ConstantFilter | None:
        window, layout = self.stage.window, self.packed_filter
        if not (layout and self.stage.has_constant_filter):
            return None
        if self.winograd:
            return ConstantWinogradFilter(window.filter, window.filter_strides, layout, self.winograd)
        return ConstantFilter(window.filter, window.filter_strides, layout)

    @property
    def tasks_per_band(self) -> int:
        """The number of consecutive tasks that have the same rows."""
        return self.grid.columns.count * (self.grid.channels.chunk_count if self.knobs.order == "pixels" else 1)

    @property
    def prefetch(self) -> PrefetchPlan | None:
        grid, (rows, columns) = self.grid, self.tile.size
        steps = ceil_div(grid.rows.size, rows) * ceil_div(grid.columns.size, columns)
        steps = (self.winograd.tiling.point_count if self.winograd else steps) * grid.channels.blocks_per_chunk
        return PrefetchPlan(steps, grid.rows.count > 1) if self.knobs.prefetch else None

    @property
    def filter_prefetch_step(self) -> int | None:
        """The elements of the next chunk's constant filter to prefetch in each iteration of a tile's loop, if any."""
        geometry, tile, channels = self.stage.geometry, self.tile, self.grid.channels
        is_streamed = self.constant_packer and self.knobs.order == "channels" and not self.winograd
        if not (is_streamed and self.packed_filter and tile.has_loop):
            return None
        tile_count = math.prod(sum(span.tile_count for span in spans) for spans in tile.spans)
        iterations = geometry.tap_count // math.prod(tile.unrolled_taps) * geometry.group_inputs // self.knobs.inputs
        step = ceil_div(self.packed_filter.size, max(tile_count * channels.blocks_per_chunk * iterations, 1))
        return step if 1 < tile_count <= MAX_PREFETCHED_TILES else None

    def emit(self, builder: Builder, memory: Mapping[Any, View]) -> None:
        grid, batch = self.grid, self.stage.window.batch
        counts = [batch, grid.rows.count, grid.columns.count]
        chunk_axis = {"channels": 0, "images": 1, "pixels": 3}[self.knobs.order]
        counts.insert(chunk_axis, grid.channels.chunk_count)

        def locate_region(task: Index) -> Region:
            coordinates = unravel_index(builder, builder.bind_index(task), counts)
            return Region(builder, grid, coordinates.pop(chunk_axis), *coordinates)

        cycles = batch * estimate_image_cycles(self.stage.geometry, self.stage.machine)
        # Threads are assigned rows rather than bands, since the last band may be short.
        row_count = batch * (grid.region_count // grid.rows.count * grid.rows.axis.outputs)
        with builder.open_parallel_region(row_count, cycles) as rows:
            first, stop = (builder.bind_index(grid.rows.find_nearest_task(row, self.tasks_per_band)) for row in rows)
            emitter = _TaskEmitter(builder, memory, self)
            with builder.open_loop(first, stop, name="task") as task:
                prefetcher = Prefetcher()
                if self.prefetch:
                    following = locate_region(emit_min(task + 1, stop - 1))
                    prefetcher = Prefetcher.create(
                        builder, self.prefetch, batch, following, emitter.inputs, emitter.outputs
                    )
                emitter.emit_task(locate_region(task), task - first, prefetcher)


class _TaskEmitter:
    """Allocates one thread's scratch, and emits the body of its loop over the tasks."""

    def __init__(self, builder: Builder, memory: Mapping[Any, View], plan: WindowPlan) -> None:
        window, dtype, knobs = plan.stage.window, plan.stage.geometry.dtype, plan.knobs
        self._builder, self._memory, self._plan, self._machine = builder, memory, plan, plan.stage.machine
        self.inputs = [memory[read.args[0]] for read in window.images]
        self.outputs = [memory[tensor] for tensor in plan.stage.epilogue.outputs]

        def allocate_images(layout: ScratchImage | None, dtypes: list[str]) -> list[View]:
            return layout.allocate_views(builder, dtypes) if layout else []

        # Saved argmax values are converted to int32 keys once, as they are staged, instead of at each tap.
        selection = window.selection if knobs.stage else None
        self._conversions = {selection.images[0]: partial(selection.emit_keys, builder)} if selection else {}
        self._window = replace(window, terms=[selection.term_of_keys]) if selection else window
        dtypes = ["int32" if index in self._conversions else view.dtype for index, view in enumerate(self.inputs)]
        self._staged_inputs = allocate_images(plan.staged_inputs, dtypes)
        dtypes = ["float64"] if plan.scatters_in_float64 else [view.dtype for view in self.outputs]
        self._staged_outputs = allocate_images(plan.staged_outputs, dtypes)
        scattered = window.selection if knobs.scatter else None
        self._scatter = scattered and Scatter(builder, plan.grid, scattered, knobs.lanes)
        self._row_results = allocate_images(plan.row_results, [dtype])
        packed = None if plan.constant_packer else plan.packed_filter
        self._packed = packed and builder.allocate_scratch(
            get_register_dtype(dtype), packed.size * plan.packed_chunk_count, "packed"
        )
        self._input_key, self._filter_key = ScratchKey(builder), ScratchKey(builder)
        step = plan.filter_prefetch_step
        self._filter_prefetcher = FilterPrefetcher(builder, memory[window.filter], step) if step else None
        self._winograd = plan.winograd and Winograd(builder, plan.winograd, memory[window.filter])

    def emit_task(self, region: Region, index: Index, prefetcher: Prefetcher) -> None:
        """`index` counts the thread's tasks."""
        builder, plan, epilogue = self._builder, self._plan, self._plan.stage.epilogue
        images = list(map(region.select_input, self.inputs))
        output_strides = map(plan.stage.geometry.get_output_strides, plan.stage.output_pitches)
        outputs = list(map(region.select_output, self.outputs, output_strides, strict=True))
        reads = [region.select_output(self._memory[tensor], strides) for tensor, strides in epilogue.reads]
        if self._staged_inputs:
            with self._input_key.open_if_changed(region.input_key):
                for n, (scratch, image) in enumerate(zip(self._staged_inputs, images, strict=True)):
                    copy_input_region(builder, self._machine, region, scratch, image, self._conversions.get(n))
            images = [view_as_image(builder, scratch, region.input_origin) for scratch in self._staged_inputs]
        results = [view_as_image(builder, scratch, region.origin) for scratch in self._staged_outputs] or outputs
        sources = Sources(images, self._emit_filter(region, index), self._filter_prefetcher)
        destination = Destination(results, reads, region.image, region.channel)

        if self._scatter:
            self._scatter.emit(region, images, results[0], plan.knobs.stage)
        elif plan.knobs.in_place and self._window.selection:
            emit_in_place_scatter(builder, plan.grid, self._window.selection, plan.knobs.lanes, images, outputs[0])
        elif self._winograd:
            with builder.open_if(self._winograd.emit(region, sources, destination, prefetcher)):
                tile = WindowTile(builder, plan.tile, self._window, epilogue)
                self._emit_tiles(tile, sources, destination, region.ranges, Prefetcher())
        else:
            if self._row_results:
                sources = self._emit_row_pass(region, sources, destination, prefetcher)
            tile = WindowTile(builder, plan.tile.passes[-1], self._window, epilogue)
            self._emit_tiles(tile, sources, destination, region.ranges, prefetcher)
        for scratch, view in zip(self._staged_outputs, outputs, strict=False):
            target = builder.move_view(view, *region.origin, 0)
            convert = partial(cast_lanes, dtype=get_register_dtype(view.dtype))
            extents = region.output_extents, region.min_output_extents
            emit_copy(builder, self._machine, target, scratch, *extents, convert)

    def _emit_filter(self, region: Region, task_index: Index) -> View | None:
        """Return the weights of the region's chunk, after packing them if the plan does."""
        builder, window, layout = self._builder, self._window, self._plan.packed_filter
        if window.filter is None:
            return None
        if layout and self._plan.constant_packer:
            if self._filter_prefetcher:
                with self._filter_key.open_if_changed(region.chunk):
                    self._filter_prefetcher.seek((region.chunk + 1) * layout.size)
            chunks = self._memory[window.filter].with_strides([layout.size])
            return builder.move_view(chunks, region.chunk).with_strides(layout.strides)
        weights = self._memory[window.filter].with_strides(window.filter_strides)
        weights = builder.move_view(weights, 0, 0, 0, region.group, region.output)
        if not (layout and self._packed):
            return weights
        count = self._plan.packed_chunk_count
        packed = builder.move_view(self._packed.add_offset(region.chunk * layout.size if count > 1 else 0))
        with builder.open_if(task_index < count) if count > 1 else self._filter_key.open_if_changed(region.chunk):
            for target, source, extents in layout.iterate_copies(packed, weights):
                emit_copy(builder, self._machine, target, source, extents)
        return packed.with_strides(layout.strides)

    def _emit_row_pass(
        self, region: Region, sources: Sources, destination: Destination, prefetcher: Prefetcher
    ) -> Sources:
        """Reduce each input row of the region along its width. Return the sources of the second pass."""
        first_row = region.input_origin[0]
        results = [view_as_image(self._builder, self._row_results[0], (first_row, region.origin[1]))]
        ranges = (first_row, first_row + region.grid.rows.input_extent), region.ranges[1]
        tile = WindowTile(self._builder, self._plan.tile.passes[0], self._window, None)
        self._emit_tiles(tile, sources, replace(destination, outputs=results, epilogue_reads=[]), ranges, prefetcher)
        return replace(sources, images=results)

    def _emit_tiles(
        self,
        tile: WindowTile,
        sources: Sources,
        destination: Destination,
        ranges: tuple[Range, Range],
        prefetcher: Prefetcher,
    ) -> None:
        """Cover `ranges` and the task's channels with tiles, in address order."""
        builder, channels, (row_spans, column_spans) = self._builder, self._plan.grid.channels, tile.plan.spans
        with ExitStack() as outer:
            planes = outer.enter_context(channels.open_block_loop(builder, 0)) if tile.plan.is_planar else None
            for row_span, row in iterate_tiles(builder, row_spans, ranges[0], "row"):
                for column_span, column in iterate_tiles(builder, column_spans, ranges[1], "column"):
                    with ExitStack() as inner:
                        major, group = planes or inner.enter_context(channels.open_block_loop(builder, 0))
                        minor, output = inner.enter_context(channels.open_block_loop(builder, 1))
                        prefetcher.advance()
                        tile.emit(
                            self._select_block(sources, major + minor, group, output),
                            destination.move_to_channel(builder, group * channels.geometry.group_outputs + output),
                            (row_span, column_span),
                            (row, column),
                        )

    def _select_block(self, sources: Sources, block: Index, group: Index, output: Index) -> Sources:
        weights, packed = sources.filter, self._plan.packed_filter
        if weights:
            offset = block * packed.block_size if packed else weights.get_offset(0, 0, 0, group, output)
            weights = weights.add_offset(offset)
        first_input = group * self._plan.stage.geometry.group_inputs
        images = [self._builder.move_view(view, 0, 0, first_input) for view in sources.images]
        return replace(sources, images=images, filter=weights)
