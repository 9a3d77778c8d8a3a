"""Configs of the window template."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from ..analysis.patterns import Window
from ..analysis.stage import Stage
from ..ir.integers import round_up
from ..ir.machine import Machine
from ..microkernels.knobs import WindowKnobs
from ..microkernels.tasks import Grid
from ..templates.window import WindowPlan
from ..templates.window_stage import WindowStage
from .cost import EventCounts, estimate_channel_vectors
from .sizes import choose_even_chunk, choose_even_size, find_largest_divisor, list_sizes
from .tiled import DEFAULT_CODE_SIZE, FLAGS, MAX_UNROLLED_TAPS, TiledScheduler
from .window_cost import count_tile_instructions, estimate_code_size, fits_registers
from .window_memory import count_memory_events
from .window_tasks import WindowTaskChooser
from .window_winograd import count_winograd_events, estimate_winograd_size, iterate_winograd_plans

# A global NHWC sum with more taps is faster in the reduction template.
MAX_GLOBAL_TAPS = 64
# The multiply-adds to which the body of the loop over a group's inputs is unrolled.
LOOP_BODY_SIZE = 48


class _Mode(NamedTuple):
    unroll: str
    share: str
    separate: bool = False


class WindowScheduler(TiledScheduler[WindowPlan]):
    template = "window"
    revision = 1
    knobs_type = WindowKnobs
    optional_knobs = ("winograd", "in_place")

    def __init__(self, stage: WindowStage) -> None:
        # An arbitrary term may compute with int32 indices, which must fit one register too.
        max_lanes = stage.machine.get_lane_count("int32") if stage.kind == "other" else 32
        super().__init__(stage.geometry, stage.machine, max_lanes)
        self._stage, self._is_product, window = stage, stage.kind == "product", stage.window
        self._has_int64_keys = window.selection is not None and any(r.args[0].dtype == "int64" for r in window.images)
        self._tasks = WindowTaskChooser(stage.geometry, stage.machine, self.lanes)

    @classmethod
    def match(cls, stage: Stage, machine: Machine) -> Self | None:
        if not isinstance(stage.pattern, Window):
            return None
        window_stage = WindowStage.create(stage, stage.pattern, machine)
        if window_stage is None or _prefers_reduction_template(window_stage):
            return None
        scheduler = cls(window_stage)
        return scheduler if scheduler.default_knobs else None

    def _create_plan(self, knobs: WindowKnobs) -> WindowPlan:
        return WindowPlan(self._stage, knobs)

    def _get_domains(self) -> dict[str, Sequence[Any]]:
        return super()._get_domains() | {
            # Only a sum of products may take its taps column by column: the order selects among equal maxima.
            "unroll": ("none", "columns", "both", *["rows"] * self._is_product),
            "share": ("none", "all", *["down"] * self._is_product),
            "transpose": FLAGS,
            "pack": FLAGS[: 1 + self._is_product],
            "separate": FLAGS[: 1 + self._stage.can_separate],
            "scatter": FLAGS[: 1 + self._stage.can_scatter],
            "in_place": FLAGS[: 1 + self._stage.can_scatter_in_place],
            "winograd": (0, *self._stage.winograd_sizes),
            "order": ("pixels", "images", "channels"),
        }

    def _iterate_tiles(self) -> Iterator[WindowPlan]:
        geometry, modes = self.geometry, self._list_modes()
        if self._stage.can_scatter:
            channels, is_nchw = min(self.lanes, geometry.output_channels), not geometry.channels_last
            knobs = WindowKnobs(1, 1, channels, self.lanes, "none", "all", 1, is_nchw, stage=is_nchw, scatter=True)
            yield self._create_plan(knobs)
        if self._stage.can_scatter_in_place:
            yield self._create_in_place_plan()
        yield from iterate_winograd_plans(self._stage, self._list_channel_blocks(self.machine.registers // 4))
        # NHWC gains from planar vectors only if its channels fill half a vector, or its groups fit one badly.
        inputs, outputs = geometry.group_inputs, geometry.group_outputs
        has_unaligned_groups = inputs > 1 and outputs < self.lanes and (self.lanes % outputs > 0 or inputs > outputs)
        can_transpose = not geometry.channels_last or 2 * geometry.output_channels <= self.lanes or has_unaligned_groups
        for transpose in FLAGS[: 1 + can_transpose]:
            is_planar = transpose == geometry.channels_last
            for columns, channels, lanes in self._list_shapes(is_planar):
                input_counts = self._list_input_counts(is_planar, channels, lanes)
                for (unroll, share, separate), heights in modes.items():
                    for rows, count in itertools.product(heights, input_counts):
                        knobs = WindowKnobs(
                            rows, columns, channels, lanes, unroll, share, count, transpose, separate=separate
                        )
                        if fits_registers(plan := self._create_plan(knobs)):
                            yield from self._list_copy_options(plan)

    def _create_in_place_plan(self) -> WindowPlan:
        geometry = self.geometry
        chunk = find_largest_divisor(geometry.groups, 256 if geometry.channels_last else 4)
        knobs = WindowKnobs(1, 1, find_largest_divisor(chunk, 8), self.lanes, "none", "all", 1, in_place=True)
        band, strip = geometry.rows.outputs, geometry.columns.outputs
        return self._create_plan(replace(knobs, band=band, strip=strip, chunk=chunk, order="images"))

    def _list_modes(self) -> dict[_Mode, Sequence[int]]:
        """Return the tile heights to consider for each way of unrolling."""
        geometry, (rows, columns) = self.geometry, self.geometry.axes
        sizes = {1, 2, 3, 4, *(choose_even_size(rows.outputs, max_size) for max_size in (5, 8, 10))}
        heights = sorted({min(round_up(size, rows.period), rows.outputs) for size in sizes})
        modes: dict[_Mode, Sequence[int]] = {_Mode("both", "all"): heights, _Mode("columns", "all"): [1]}
        if geometry.group_inputs >= 16 and rows.taps > 1 and len(heights) > 1 and rows.period == 1:
            # One row has no more loads to share, and the body of the long loop would spill.
            modes[_Mode("both", "all")] = heights[1:]
        if geometry.group_inputs > 1 and columns.taps > 1:
            modes[_Mode("columns", "none")] = [1]
        if geometry.group_inputs == 1 and self._is_product and rows.taps > 2 and columns.taps > 1:
            modes[_Mode("both", "down")] = modes[_Mode("rows", "all")] = heights[3:]
        if max(columns.taps, columns.period) > 7:
            modes[_Mode("none", "all")] = [1]
        if self._stage.can_separate:
            modes[_Mode("both", "all", True)] = sorted({choose_even_size(rows.outputs, size) for size in (4, 10, 20)})
        lengths = {"none": 0, "columns": columns.taps, "rows": rows.taps, "both": max(rows.taps, columns.taps)}
        return {mode: heights for mode, heights in modes.items() if lengths[mode.unroll] <= MAX_UNROLLED_TAPS}

    def _list_shapes(self, is_planar: bool) -> list[tuple[int, int, int]]:
        """Return the (columns, channels, lanes) to consider."""
        geometry, registers = self.geometry, self.machine.registers
        width, period = geometry.columns.outputs, geometry.columns.period
        if is_planar:
            full_widths = {min(vectors * self.lanes * period, width) for vectors in list_sizes(7)}
            widths = {*full_widths, *(choose_even_size(width, max_size, period) for max_size in full_widths)}
            blocks = {math.prod(geometry.get_block_shape(n)) for n in (1, 2, 3, 4, 5, 6, 8, 12)}
            return [(columns, channels, self.lanes) for columns in sorted(widths) for channels in sorted(blocks)]
        widths = {1, *(min(round_up(n, period), width) for n in list_sizes(registers // 2))}
        pairs = itertools.product(sorted(widths), self._list_channel_blocks(registers // 4))
        shapes = [(columns, *block) for columns, block in pairs]
        if 2 * geometry.output_channels <= self.lanes:
            # A vector holds several pixels.
            shapes += [(min(n * self.lanes, width), geometry.output_channels, self.lanes) for n in (1, 2, 4)]
        return shapes

    def _list_input_counts(self, is_planar: bool, channels: int, lanes: int) -> list[int]:
        inputs = self.geometry.group_inputs
        if self.machine.multiplies_by_lane:
            return [1 if is_planar else min(inputs, self.lanes)]
        if is_planar or not 1 < inputs <= 8:
            return [1]
        # A permute's lanes must be known at compile time for its loads to stay aligned.
        needs_permute = estimate_channel_vectors(self.geometry, self.machine, channels, lanes).shuffles
        return [inputs] if needs_permute else [1, inputs]

    def _list_copy_options(self, plan: WindowPlan) -> list[WindowPlan]:
        """Return the tile with the copies that it requires, and with those that may make it faster."""
        geometry, is_planar = self.geometry, plan.tile.is_planar
        stage, pack = self._requires_stage(plan), self._requires_pack(plan)
        base = plan.with_knobs(stage=stage, pack=pack) if stage or pack else plan
        options = [(False, self._is_product), (True, self._is_product)]
        if is_planar or geometry.group_inputs > 1:
            is_deep = geometry.group_inputs >= 32
            may_gain = is_deep or geometry.is_half
            may_gain = may_gain or any(map(self._count_events(base).get, ("cache_conflict", "strided_group_access")))
            options = [(True, pack or not (is_deep or is_planar))] * may_gain
        others = dict.fromkeys((stage or is_staged, is_packed) for is_staged, is_packed in options)
        return [base, *(plan.with_knobs(stage=s, pack=p) for s, p in others if (s, p) != (stage, pack))]

    def _requires_stage(self, plan: WindowPlan) -> bool:
        """A broadcast can read any layout, but the inputs of a vector must be contiguous."""
        geometry, tile = self.geometry, plan.tile
        broadcasts = not tile.is_planar and tile.block_shape[0] == 1 and not self.machine.multiplies_by_lane
        # Narrowing an int64 index is slow, and a planar tile repeats it for each tap.
        is_reloaded = geometry.tap_count / geometry.phase_count > (1 if tile.is_planar else 4)
        return (
            (plan.knobs.transpose and not broadcasts)
            or (self._has_int64_keys and not plan.knobs.scatter and is_reloaded)
            or (geometry.is_half and geometry.group_outputs > 1)
        )

    def _requires_pack(self, plan: WindowPlan) -> bool:
        geometry, inputs = self.geometry, self.geometry.group_inputs
        if not self._is_product:
            return False
        if plan.tile.is_planar:
            return geometry.is_half or (self.machine.multiplies_by_lane and inputs > 1)
        if self._stage.has_constant_filter:
            return True
        (groups, outputs), (*_, group_stride, output_stride) = plan.tile.block_shape, self._stage.window.filter_strides
        is_contiguous = (outputs == 1 or output_stride == 1) and (groups == 1 or group_stride == outputs)
        # Many rows of a wide filter, read one block at a time, would conflict in a few cache sets.
        has_many_rows = inputs > 8 or geometry.tap_count > 64 or (inputs == 8 and geometry.output_pixels > 64)
        return not is_contiguous or has_many_rows or (geometry.is_half and inputs > 1)

    def _count_events(self, plan: WindowPlan) -> EventCounts:
        counts, channels = EventCounts(), plan.knobs.channels
        if plan.winograd:
            count_winograd_events(counts, plan, plan.winograd, self.lanes)
            return counts
        if plan.knobs.in_place:
            # LLVM unrolls the loop over contiguous channels, whatever the block.
            unrolled_count = 8 if self.geometry.channels_last else channels
            counts["in_place_source"] = self.geometry.input_elements * (1 + 1 / unrolled_count)
            counts["store"] = self.geometry.output_elements / self.lanes
            return counts
        if plan.knobs.scatter:
            # Half of the work is decoding, in vectors that few channels fill only partly.
            counts["scatter"] = self.geometry.input_elements * (1 + self.lanes / channels) / 2
            counts["copy"] = self.geometry.output_elements / channels
        else:
            count_tile_instructions(counts, plan)
        if self._has_int64_keys and plan.knobs.stage and self.geometry.channels_last:
            counts["staged_key"] = self.geometry.input_elements
        count_memory_events(counts, plan, self.lanes)
        return counts

    def _estimate_code_size(self, plan: WindowPlan) -> int:
        if plan.winograd:
            return estimate_winograd_size(plan, plan.winograd)
        return 0 if plan.knobs.scatter or plan.knobs.in_place else estimate_code_size(plan)

    def _find_plan_conflict(self, plan: WindowPlan) -> str | None:
        knobs = plan.knobs
        if knobs.scatter and (plan.tile.is_planar or (knobs.transpose and not knobs.stage)):
            return "scatter needs its inputs and outputs with channels last, in place or in scratch"
        if knobs.in_place and (knobs.scatter or knobs.stage or knobs.transpose or not _has_exclusive_planes(plan.grid)):
            return "in_place needs tasks of whole planes in whole blocks, without scatter, stage or transpose"
        if knobs.winograd and (plan.tile.is_planar or (knobs.transpose and not knobs.stage)):
            return "winograd needs its inputs and outputs with channels last, in place or in scratch"
        if knobs.winograd and not (knobs.pack and knobs.rows == 1):
            return "winograd needs pack, and 1 for rows"
        return super()._find_plan_conflict(plan)

    def _choose_tasks(self, plan: WindowPlan) -> WindowPlan:
        if plan.knobs.winograd or plan.knobs.in_place:
            return plan
        return self._tasks.choose_tasks(self._unroll_inputs(plan))

    def _unroll_inputs(self, plan: WindowPlan) -> WindowPlan:
        """A loop's own instructions compete with a short body for the decoder, above all on a core shared by SMT."""
        tile, inputs = plan.tile, self.geometry.group_inputs
        if not self._is_product or plan.knobs.inputs > 1 or inputs < 8:
            return plan
        body_size = math.prod((*tile.count_vectors(*tile.size), *tile.unrolled_taps))
        counts = range(min(LOOP_BODY_SIZE // body_size, inputs // 2), 1, -1)
        # A remainder has code of its own, which only a long loop justifies.
        for count in (count for count in counts if inputs % count == 0 or inputs >= 8 * count):
            if estimate_code_size(unrolled := plan.with_knobs(inputs=count)) <= DEFAULT_CODE_SIZE:
                return unrolled
        return plan

    def _iterate_variants(self, plan: WindowPlan) -> Iterator[WindowPlan]:
        if plan.knobs.winograd or plan.knobs.in_place:
            yield plan.with_knobs(stage=True)
            yield plan.with_knobs(chunk=choose_even_chunk(self.geometry, 4 * plan.knobs.chunk, plan.knobs.channels))
            return
        stages = (True,) if plan.knobs.transpose and self._requires_stage(plan) else FLAGS
        packs = {plan.knobs.pack, self._is_product and not plan.tile.is_planar}
        for stage, pack in itertools.product(stages, sorted(packs)):
            yield (base := self._choose_tasks(plan.with_knobs(stage=stage, pack=pack)))
            knobs = base.knobs
            yield base.with_knobs(chunk=choose_even_chunk(self.geometry, 4 * knobs.chunk, knobs.channels))
            yield base.with_knobs(band=choose_even_size(self.geometry.rows.outputs, knobs.band // 4, knobs.rows))
            yield base.with_knobs(order="images" if knobs.order == "pixels" else "pixels")


def _has_exclusive_planes(grid: Grid) -> bool:
    """Return whether no output is in two tasks or two blocks, and each task has whole planes."""
    channels = grid.channels
    is_disjoint = grid.geometry.groups % channels.chunk[0] == channels.chunk[0] % channels.block[0] == 0
    return is_disjoint and grid.rows.count == grid.columns.count == 1


def _prefers_reduction_template(stage: WindowStage) -> bool:
    """That template vectorises a reduction of whole axes along contiguous terms, and divides many among threads."""
    geometry, window = stage.geometry, stage.window
    # That template would visit every tap in the padding, however many there are.
    reduces_whole_axes = all(a.is_pointwise or (a.outputs == 1 and a.taps <= a.inputs) for a in geometry.axes)
    if (
        not reduces_whole_axes
        or geometry.group_inputs > 1
        or stage.kind == "product"
        or len(window.terms) > 1
        or window.selection
    ):
        return False
    if geometry.output_pixels > 1:
        return not geometry.channels_last and not geometry.columns.is_pointwise
    # A global max-pool has tuning records of this template.
    return stage.kind != "maximum" and (not geometry.channels_last or geometry.tap_count > MAX_GLOBAL_TAPS)
