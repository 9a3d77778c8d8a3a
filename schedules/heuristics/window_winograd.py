"""The window plans that use Winograd's algorithm, and their events."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..ir.integers import ceil_div
from ..microkernels.knobs import WindowKnobs
from ..templates.window import WindowPlan
from ..templates.window_stage import WindowStage
from ..templates.winograd import WinogradPlan
from .cost import EventCounts
from .sizes import choose_even_chunk, choose_even_size
from .window_cost import count_tile_instructions, estimate_code_size, fits_registers
from .window_memory import count_copies
from .winograd import count_image_tiles, count_transform_events, estimate_transform_size, list_regions

# The limits of a region's tiles to consider.
TILE_COUNTS = (8, 14, 28, 64)
MAX_UNROLLED_INPUTS = 16
# The rate at which one core reads main memory.
MEMORY_BYTES_PER_CYCLE = 4.5
# The channels of an NHWC task. Shorter runs load slowly from main memory.
MIN_NHWC_CHUNK = 64


def iterate_winograd_plans(stage: WindowStage, blocks: Sequence[tuple[int, int]]) -> Iterator[WindowPlan]:
    """Yield plans with their tasks. `blocks` are the (channels, lanes) to consider."""
    geometry, is_nchw = stage.geometry, not stage.geometry.channels_last
    inputs = geometry.group_inputs
    if inputs > MAX_UNROLLED_INPUTS:
        inputs = max(n for n in range(1, 9) if inputs % n == 0 or inputs >= 8 * n)
    for size, (channels, lanes) in itertools.product(stage.winograd_sizes, blocks):
        sizes = [channels if is_nchw or geometry.groups == 1 else MIN_NHWC_CHUNK, geometry.group_outputs]
        if geometry.groups > 1 and not is_nchw:
            sizes[1] = 4 * MIN_NHWC_CHUNK if geometry.group_inputs > 16 else geometry.output_channels
        chunks = {choose_even_chunk(geometry, max(chunk, channels), channels) for chunk in sizes}
        for (band, strip), chunk in itertools.product(list_regions(geometry, size, TILE_COUNTS), sorted(chunks)):
            knobs = WindowKnobs(1, 1, channels, lanes, "both", "all", inputs, is_nchw, is_nchw, pack=True)
            knobs = replace(knobs, band=band, strip=strip, chunk=chunk, order="channels", prefetch=True, winograd=size)
            if plan := _widen_tile(WindowPlan(stage, knobs)):
                yield plan


def _widen_tile(plan: WindowPlan) -> WindowPlan | None:
    """Return `plan` with the most columns that fit the registers and divide a region's tiles evenly."""
    assert plan.winograd
    limit = min(
        plan.stage.machine.registers // ceil_div(plan.knobs.channels, plan.knobs.lanes),
        plan.stage.geometry.columns.outputs,
    )
    product, tile_count = _create_product_plan(plan.winograd), plan.winograd.tiling.tile_count
    widths = dict.fromkeys(choose_even_size(tile_count, columns) for columns in range(limit, 0, -1))
    return next((plan.with_knobs(columns=n) for n in widths if fits_registers(product.with_knobs(columns=n))), None)


def count_winograd_events(counts: EventCounts, plan: WindowPlan, winograd: WinogradPlan, lanes: int) -> None:
    tiling, product_counts = winograd.tiling, EventCounts()
    count_tile_instructions(product_counts, _create_product_plan(winograd))
    for event, count in product_counts.items():
        counts[event] += count * tiling.point_count * count_image_tiles(tiling, plan.knobs.columns) / tiling.tile_count
    count_transform_events(counts, winograd, not plan.stage.has_constant_filter, plan.knobs.stage)
    # On average, the other threads wait for a part of the last task.
    counts["last_task"] += counts["issue"] / plan.grid.region_count
    count_copies(counts, plan, lanes)
    if plan.stage.has_constant_filter:
        batch = plan.stage.window.batch
        transfer_cycles = (
            winograd.filter_bytes / MEMORY_BYTES_PER_CYCLE / (max(batch, 1) if isinstance(batch, int) else 1)
        )
        counts["weight_wait"] += max(transfer_cycles - counts["issue"], 0) + transfer_cycles / 8


def estimate_winograd_size(plan: WindowPlan, winograd: WinogradPlan) -> int:
    transform_size = estimate_transform_size(winograd.tiling, plan.stage.epilogue.instruction_count)
    return transform_size + estimate_code_size(_create_product_plan(winograd))


def _create_product_plan(winograd: WinogradPlan) -> WindowPlan:
    product = winograd.product
    return WindowPlan(replace(winograd.stage, geometry=product.geometry), replace(product.knobs, winograd=0))
