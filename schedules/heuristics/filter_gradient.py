"""Configs of the filter gradient template."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from ..analysis.patterns import FilterGradient
from ..analysis.stage import Stage
from ..ir.integers import ceil_div, round_up, round_up_to_power_of_two
from ..ir.machine import Machine, get_item_size
from ..microkernels.channels import ChannelPartition
from ..microkernels.filter_tile_plan import FilterTilePlan
from ..microkernels.knobs import FilterKnobs
from ..microkernels.winograd_tiles import supports_winograd
from ..templates.filter_gradient import FilterGradientPlan, get_partial_sum_limit
from .cost import EventCounts, estimate_cycles
from .filter_cost import count_events, count_tile_instructions, estimate_code_size, fits_registers
from .sizes import SMALL_IMAGE_PIXELS, choose_even_chunk, choose_even_size, choose_long_chunk, list_sizes
from .tiled import DEFAULT_CODE_SIZE, FLAGS, MAX_UNROLLED_TAPS, TiledScheduler
from .winograd import estimate_transform_size, list_regions

TILES_PER_CATEGORY = 5
TYPICAL_BATCH = 8
# The limits of a region's Winograd tiles to consider.
WINOGRAD_TILE_COUNTS = (16, 32, 64)
# The terms that one lane accumulates before it is added to a partial sum. Rounding errors grow with them.
MAX_REGION_PIXELS = 1024


class FilterGradientScheduler(TiledScheduler[FilterGradientPlan]):
    template = "filter_gradient"
    revision = 1
    knobs_type = FilterKnobs
    optional_knobs = ("winograd",)

    def __init__(self, pattern: FilterGradient, output: Any, machine: Machine) -> None:
        super().__init__(pattern.geometry.flatten_pixels(), machine)
        self._pattern, self._output = replace(pattern, geometry=self.geometry), output

    @classmethod
    def match(cls, stage: Stage, machine: Machine) -> Self | None:
        if not isinstance(stage.pattern, FilterGradient) or stage.pitches:
            return None
        scheduler = cls(stage.pattern, stage.outputs[0], machine)
        return scheduler if scheduler.default_knobs else None

    def _create_plan(self, knobs: FilterKnobs) -> FilterGradientPlan:
        return FilterGradientPlan(self._pattern, self._output, self.machine, knobs)

    def _get_domains(self) -> dict[str, Sequence[Any]]:
        return super()._get_domains() | {
            "row_taps": range(self.geometry.rows.taps + 1),
            "column_taps": range(self.geometry.columns.taps + 1),
            "planar": FLAGS,
            "stage_head": FLAGS,
            "winograd": (0, *[2] * supports_winograd(self.geometry)),
            "slabs": list_sizes(256),
        }

    def _iterate_tiles(self) -> Iterator[FilterGradientPlan]:
        if supports_winograd(self.geometry):
            yield from self._iterate_winograd_plans()
        # Each tile is combined with several regions, so only the best tiles of each category are kept.
        categories = defaultdict(list)
        for knobs in self._iterate_shapes():
            tile = FilterTilePlan(self.geometry, self.machine, knobs)
            if fits_registers(tile) and estimate_code_size(tile) <= DEFAULT_CODE_SIZE:
                categories[knobs.planar, min(knobs.rows, 3), knobs.columns > 2, knobs.column_taps > 0].append(tile)

        def estimate_tile_cycles(tile: FilterTilePlan) -> float:
            return estimate_cycles(count_tile_instructions(tile), self.machine)

        for tiles in categories.values():
            for tile in heapq.nsmallest(TILES_PER_CATEGORY, tiles, estimate_tile_cycles):
                yield from map(self._create_plan, self._list_regions(tile.knobs))

    def _iterate_winograd_plans(self) -> Iterator[FilterGradientPlan]:
        geometry, is_nchw = self.geometry, not self.geometry.channels_last
        # A vector that spans two groups would need shuffles.
        blocks = dict.fromkeys(
            (min(channels, geometry.group_outputs) if geometry.group_outputs % lanes else channels, lanes)
            for channels, lanes in self._list_channel_blocks(self.machine.registers // 4)
        )
        for (channels, lanes), (band, strip), min_chunk in itertools.product(
            blocks,
            list_regions(geometry, 2, WINOGRAD_TILE_COUNTS),
            (1,) if is_nchw else (64, 256),
        ):
            tile = FilterKnobs(1, 1, 1, channels, lanes, 1, 1, stage=is_nchw, stage_head=is_nchw, prefetch=True)
            chunk = max(channels, min(geometry.group_outputs, 64), min_chunk)
            knobs = self._set_region(replace(tile, winograd=2), band, strip, chunk)
            limit = self.machine.registers // ceil_div(channels, lanes)
            input_counts = dict.fromkeys(choose_even_size(geometry.group_inputs, n) for n in range(limit, 0, -1))
            plans = (self._create_plan(replace(knobs, inputs=n, columns=min(4, strip))) for n in input_counts)
            yield from itertools.islice((p for p in plans if p.winograd and fits_registers(p.winograd.product)), 1)

    def _iterate_shapes(self) -> Iterator[FilterKnobs]:
        geometry, registers, (rows, columns) = self.geometry, self.machine.registers, self.geometry.axes
        row_tap_counts = _list_tap_counts(rows.taps, (registers // 2 - 1, registers - 3)) - {int(rows.taps > 1)}
        column_tap_counts = _list_tap_counts(columns.taps, range(1, registers - 2))
        input_counts = sorted({min(n, geometry.group_inputs) for n in (1, 2, 3, 4, 6, 8, 12)})
        heights = sorted({choose_even_size(rows.outputs, max_size) for max_size in (1, 2, 4, 7)})
        widths = sorted({choose_even_size(columns.outputs, max_size) for max_size in (1, 2, 4, 7, 8)})
        # The widths to consider for each (planar, channels, lanes).
        blocks = {(False, *block): widths for block in self._list_channel_blocks(registers // 4)}
        if not geometry.channels_last or 2 * geometry.output_channels <= self.lanes:
            lanes = min(self.lanes, round_up_to_power_of_two(columns.outputs))
            widths = sorted({min(n * lanes, columns.outputs) for n in (1, 2, 4, 8)})
            blocks |= {(True, min(n, geometry.group_outputs), lanes): widths for n in (1, 2, 3, 4)}
        for row_taps, column_taps, inputs, (planar, channels, lanes) in itertools.product(
            sorted(row_tap_counts), sorted(column_tap_counts), input_counts, blocks
        ):
            if row_taps * column_taps * inputs * channels > registers * (1 if planar else lanes):
                continue
            for height, width in itertools.product(
                heights if row_taps > 1 else [1], blocks[planar, channels, lanes] if column_taps else [1] * (not planar)
            ):
                yield FilterKnobs(row_taps, column_taps, inputs, channels, lanes, height, width, planar)

    def _count_events(self, plan: FilterGradientPlan) -> EventCounts:
        return count_events(plan)

    def _estimate_code_size(self, plan: FilterGradientPlan) -> int:
        if plan.winograd:
            return estimate_code_size(plan.winograd.product) + estimate_transform_size(plan.winograd.tiling, 0)
        return estimate_code_size(plan.tile)

    def _find_plan_conflict(self, plan: FilterGradientPlan) -> str | None:
        if plan.knobs.planar and plan.knobs.lanes != round_up_to_power_of_two(plan.knobs.lanes):
            return "planar needs lanes to be a power of two"
        has_channels_last = self.geometry.channels_last or (plan.knobs.stage and plan.knobs.stage_head)
        if plan.knobs.winograd and (plan.knobs.planar or not has_channels_last):
            return "winograd needs the image and the output's gradient with channels last, in place or in scratch"
        return super()._find_plan_conflict(plan)

    def _list_regions(self, tile: FilterKnobs) -> list[FilterKnobs]:
        """Return `tile` with each combination of copies and region to consider."""
        geometry, staged = self.geometry, replace(tile, stage=True, stage_head=True)
        # A broadcast widens half-precision values one at a time, unless a copy has widened them.
        if geometry.is_half and (geometry.group_outputs > 1 or not geometry.channels_last):
            return [self._choose_large_region(staged)]
        if tile.planar:
            is_interleaved = geometry.channels_last and geometry.output_channels > 1
            return list(map(self._choose_large_region, [tile, *[staged] * is_interleaved]))
        if not geometry.channels_last:
            broadcasts = geometry.get_block_shape(tile.channels)[0] == 1
            return list(map(self._choose_large_region, [staged, *[replace(staged, stage=False)] * broadcasts]))
        # Small images allow few partial sums, so the chunks of channels must provide the tasks.
        filter_size = geometry.tap_count * geometry.group_inputs * geometry.output_channels
        sum_count = get_partial_sum_limit(geometry, TYPICAL_BATCH, filter_size)
        chunk = max(geometry.output_channels * sum_count // 16, 64 if geometry.group_inputs >= 16 else 256)
        # A depthwise region takes too little time to gain from prefetching the next.
        tile = replace(tile, prefetch=geometry.group_inputs > 1)
        sizes = {(tile.rows, tile.columns), (4, tile.columns), (4, 4), (8, 2), (1, 32), (2, 64)}
        in_place = [self._set_region(tile, band, strip, chunk) for band, strip in sorted(sizes)]
        return list(dict.fromkeys([self._choose_large_region(staged), *in_place]))

    def _choose_large_region(self, knobs: FilterKnobs) -> FilterKnobs:
        """Return `knobs` with as many pixels of a few channels as fit L2."""
        geometry, (rows, columns) = self.geometry, self.geometry.axes
        pixels = MAX_REGION_PIXELS * (knobs.lanes if knobs.planar else 1)
        strip = choose_even_size(columns.outputs, pixels // 2, knobs.columns)
        staged = replace(knobs, stage=True, stage_head=True)
        plan = self._create_plan(self._set_region(staged, pixels // strip, strip, self._choose_staged_chunk(knobs)))
        budget = self.machine.l2_bytes / 4
        while plan.scratch_bytes > budget and (band := plan.knobs.band) > max(2 * rows.window_extent, knobs.rows):
            plan = plan.with_knobs(band=min(choose_even_size(rows.outputs, band // 2, knobs.rows), band - 1))
        min_strip = max(16 if geometry.channels_last else 64, 2 * knobs.columns, 4 * columns.window_extent)
        while plan.scratch_bytes > budget and plan.knobs.strip > min_strip:
            plan = plan.with_knobs(strip=choose_even_size(columns.outputs, plan.knobs.strip // 2, knobs.columns))
        return replace(plan.knobs, stage=knobs.stage, stage_head=knobs.stage_head, prefetch=True)

    def _choose_staged_chunk(self, knobs: FilterKnobs) -> int:
        geometry, chunk = self.geometry, knobs.channels
        if knobs.planar:
            interleaved_channels = geometry.output_channels * geometry.channels_last
            return max(geometry.group_outputs, 1024 // geometry.output_pixels, interleaved_channels)
        if geometry.channels_last:
            chunk = round_up(max(256 // get_item_size(geometry.dtype), 4 * self.lanes), knobs.channels)
        if geometry.group_outputs > chunk:
            return min(geometry.group_outputs, 64)
        if geometry.channels_last and geometry.group_inputs > 1 and geometry.output_pixels > SMALL_IMAGE_PIXELS:
            return choose_long_chunk(geometry, self.machine)
        return chunk

    def _set_region(self, knobs: FilterKnobs, band: int, strip: int, chunk: int) -> FilterKnobs:
        """Return `knobs` with an even region of about that size, and with partial sums for about 64 tasks."""
        geometry, chunk = self.geometry, choose_even_chunk(self.geometry, chunk, knobs.channels)
        chunk_count = ChannelPartition.create(geometry, chunk, knobs.channels).chunk_count
        return replace(
            knobs,
            band=choose_even_size(geometry.rows.outputs, band, knobs.winograd or knobs.rows),
            strip=choose_even_size(geometry.columns.outputs, strip, knobs.winograd or knobs.columns),
            chunk=chunk,
            slabs=round_up(ceil_div(64, chunk_count), 1 + chunk_count % 2),
        )

    def _iterate_variants(self, plan: FilterGradientPlan) -> Iterator[FilterGradientPlan]:
        knobs = plan.knobs
        for band, strip, chunk in (0.25, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 4), (1, 1, 0.25):
            sizes = int(band * knobs.band), int(strip * knobs.strip), math.ceil(chunk * knobs.chunk)
            yield self._create_plan(self._set_region(knobs, *sizes))


def _list_tap_counts(taps: int, limits: Iterable[int]) -> set[int]:
    """Return the numbers of an axis's taps that a tile may unroll."""
    return {0, *(choose_even_size(taps, limit) for limit in limits if taps <= MAX_UNROLLED_TAPS)}
