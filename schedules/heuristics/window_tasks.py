"""The default band, strip, chunk and order for a window tile."""

from ..analysis.geometry import Axis, Geometry
from ..ir.integers import ceil_div, round_up
from ..ir.machine import LINE_BYTES, Machine, get_item_size
from ..microkernels.knobs import WindowKnobs
from ..microkernels.tasks import estimate_image_cycles
from ..templates.window import WindowPlan
from .memory_cost import UNCACHED_IMAGE_BYTES
from .sizes import SMALL_IMAGE_PIXELS, choose_even_chunk, choose_even_size, choose_long_chunk

# The tasks of one image that suffice for 64 threads, and the minimum work that amortises starting one.
MAX_TASKS, MIN_TASK_CYCLES = 320, 2000
# The outputs of a wide group that share one copy of its inputs.
WIDE_CHUNK = 32


def get_min_chunk(lanes: int) -> int:
    """Shorter runs of NHWC channels load slowly from main memory."""
    return max(4 * lanes, WIDE_CHUNK)


def can_split_channels(geometry: Geometry, lanes: int) -> bool:
    """Return whether the tasks that copy a depthwise NHWC image each take only some of its channels.

    Threads that store short runs of the same pixels invalidate the lines that each other's hardware prefetches.
    """
    return geometry.output_channels >= 4 * get_min_chunk(lanes)


class WindowTaskChooser:
    def __init__(self, geometry: Geometry, machine: Machine, lanes: int) -> None:
        self._geometry, self._machine, self._lanes = geometry, machine, lanes
        self._item_size, self._min_chunk = get_item_size(geometry.dtype), get_min_chunk(lanes)

    def choose_tasks(self, plan: WindowPlan) -> WindowPlan:
        geometry, knobs = self._geometry, plan.knobs
        chunk, order = self._choose_chunk_and_order(plan)
        plan = plan.with_knobs(
            band=plan.tile.size[0] if order == "pixels" else geometry.rows.outputs,
            strip=geometry.columns.outputs,
            chunk=choose_even_chunk(geometry, chunk, knobs.channels),
            order=order,
            # A depthwise NHWC tile reads its rows in order, for which hardware prefetching is better.
            prefetch=not knobs.scatter and (not geometry.channels_last or geometry.group_inputs > 1 or knobs.stage),
        )
        return self._split_for_threads(self._shrink_to_cache(plan))

    def _choose_chunk_and_order(self, plan: WindowPlan) -> tuple[int, str]:
        geometry, l2_bytes, knobs = self._geometry, self._machine.l2_bytes, plan.knobs
        if plan.tile.is_planar:
            return self._choose_planar_chunk(knobs), "images"
        if knobs.scatter:
            return knobs.channels if knobs.stage else 4 * WIDE_CHUNK, "images"
        if geometry.channels_last and geometry.group_inputs == 1 and _uses_scratch_images(knobs):
            return self._choose_depthwise_chunk(knobs), "images"
        if not _uses_scratch_images(knobs):
            if not knobs.pack:
                return geometry.output_channels, "pixels"
            filter_bytes = geometry.tap_count * geometry.group_inputs * geometry.output_channels * self._item_size
            if plan.stage.has_constant_filter and 2 * filter_bytes <= l2_bytes and geometry.output_pixels > 100:
                # In a network, each thread then keeps the same rows from layer to layer.
                return geometry.output_channels, "pixels"
            if geometry.groups > 1 and 3 * filter_bytes <= 2 * l2_bytes and geometry.output_pixels > 100:
                # The images are then read in address order.
                return geometry.output_channels, "pixels"
            if geometry.group_inputs > 8 and 2 * geometry.input_elements * self._item_size <= l2_bytes:
                # The image stays in cache, so each block is packed just before its use, by one thread only.
                return knobs.channels, "channels"
            if 4 * filter_bytes <= l2_bytes and (geometry.output_pixels > 100 or geometry.group_inputs == 1):
                return geometry.output_channels, "pixels"
        return self._choose_shared_chunk(knobs), "channels" if knobs.pack and geometry.group_inputs > 1 else "images"

    def _choose_planar_chunk(self, knobs: WindowKnobs) -> int:
        """The blocks of a wide group share its inputs. Otherwise a task is a few whole planes."""
        geometry, outputs = self._geometry, self._geometry.group_outputs
        if outputs > knobs.channels and not geometry.channels_last:
            return min(outputs, (8 if knobs.stage else 2) * WIDE_CHUNK)
        return max(knobs.channels, 1024 // geometry.output_pixels, (WIDE_CHUNK + outputs) * geometry.channels_last)

    def _choose_depthwise_chunk(self, knobs: WindowKnobs) -> int:
        """With few channels, scratch holds many rows, so fewer rows are copied by two adjacent bands."""
        geometry, machine, min_chunk = self._geometry, self._machine, self._min_chunk
        if not can_split_channels(geometry, self._lanes):
            return geometry.output_channels
        plane_bytes = self._item_size * geometry.rows.inputs * geometry.columns.inputs
        planes_in_l2 = min(machine.l2_bytes // (4 * plane_bytes), 2 * min_chunk)
        return max(knobs.channels, min_chunk, planes_in_l2, machine.l1_bytes // plane_bytes)

    def _choose_shared_chunk(self, knobs: WindowKnobs) -> int:
        """Return the channels that share one copy of their inputs, or one pass over them."""
        geometry, outputs = self._geometry, self._geometry.group_outputs
        line_size = LINE_BYTES // min(self._item_size, get_item_size(geometry.stored_dtype))
        min_chunk = max(knobs.channels, 2 * line_size * geometry.channels_last, min(outputs, WIDE_CHUNK))
        if knobs.stage and geometry.group_inputs > 1 and geometry.tap_count == 1:
            return max(min_chunk, min(outputs // 2, 4 * WIDE_CHUNK))
        if not geometry.channels_last:
            return min_chunk
        max_chunk = (2 if knobs.stage or geometry.groups == 1 else 4) * WIDE_CHUNK
        if knobs.stage and geometry.groups > 1 and geometry.output_pixels > SMALL_IMAGE_PIXELS:
            max_chunk = choose_long_chunk(geometry, self._machine)
        filters_in_l2 = self._machine.l2_bytes // (8 * self._item_size * geometry.tap_count * geometry.group_inputs)
        return max(min_chunk, min(outputs, 2 * WIDE_CHUNK) * (geometry.groups > 1), min(filters_in_l2, max_chunk))

    def _shrink_to_cache(self, plan: WindowPlan) -> WindowPlan:
        """Halve the band, and then the strip, until a task's scratch fits L2."""
        geometry, (rows, columns) = self._geometry, plan.tile.size
        # A scatter decodes every source that might contribute to its region, which must be much larger than a window.
        budget, min_windows = self._machine.l2_bytes / 4, 12 if plan.knobs.scatter else 2
        min_band = max(rows, min_windows * geometry.rows.window_extent)
        while plan.scratch_bytes > budget and (band := plan.knobs.band) > min_band:
            plan = plan.with_knobs(band=min(choose_even_size(geometry.rows.outputs, band // 2, rows), band - 1))
        # In NHWC, even a few pixels of a row are a long run in memory.
        min_strip = max(
            (2 if geometry.channels_last else 8) * columns, 2 * min_windows * geometry.columns.window_extent
        )
        while plan.scratch_bytes > (1 if geometry.channels_last else 2) * budget and plan.knobs.strip > min_strip:
            plan = plan.with_knobs(strip=choose_even_size(geometry.columns.outputs, plan.knobs.strip // 2, columns))
        return plan

    def _split_for_threads(self, plan: WindowPlan) -> WindowPlan:
        """Split the tasks further where that costs little, so that many threads get equal work."""
        geometry, knobs, (rows, columns) = self._geometry, plan.knobs, plan.tile.size
        height, width, is_streaming = geometry.rows.outputs, geometry.columns.outputs, knobs.order == "pixels"
        task_count = min(MAX_TASKS, estimate_image_cycles(geometry, self._machine) // MIN_TASK_CYCLES)
        task_count = max(task_count // (1 if is_streaming else 5), 2)

        def get_split_factor() -> int:
            return ceil_div(task_count, plan.grid.region_count)

        def get_min_size(axis: Axis) -> int:
            """Adjacent regions both copy the inputs that they share."""
            overlap = max(axis.window_extent * axis.divisor // axis.stride - 1, 0)
            if knobs.separate and geometry.channels_last:
                return 2 * overlap
            return (knobs.stage or knobs.separate or knobs.scatter) * ceil_div(overlap * 300, uses)

        uses = geometry.tap_count * min(geometry.group_outputs, knobs.chunk) if plan.stage.kind == "product" else 16
        min_band = get_min_size(geometry.rows)
        if get_split_factor() > 1 and (band := max(knobs.band // get_split_factor(), min_band, rows)) < knobs.band:
            plan = plan.with_knobs(band=choose_even_size(height, band, rows))
        if get_split_factor() > 1 and (geometry.channels_last or height < 8):
            min_strip = columns if is_streaming else max(2 * columns, 16)
            if not is_streaming and height >= 8:
                min_strip = max(columns, 8, get_min_size(geometry.columns))
            strip = max(knobs.strip // get_split_factor(), min_strip)
            plan = plan.with_knobs(strip=min(knobs.strip, choose_even_size(width, strip, columns)))
        min_chunk = 128 if knobs.scatter else 2 * self._min_chunk if geometry.channels_last else WIDE_CHUNK
        # A large image comes from main memory, where short runs of channels are slow.
        is_cached = geometry.image_bytes < UNCACHED_IMAGE_BYTES // 2
        is_cheap = (is_streaming and is_cached and (geometry.group_inputs == 1 or not knobs.pack)) or (
            _uses_scratch_images(knobs) and geometry.group_outputs == 1
        )
        if get_split_factor() > 1 and is_cheap and geometry.output_channels >= 2 * min_chunk * geometry.channels_last:
            chunk = max(knobs.chunk // get_split_factor(), min_chunk, knobs.channels)
            plan = plan.with_knobs(chunk=min(knobs.chunk, choose_even_chunk(geometry, chunk, knobs.channels)))
        if plan.grid.region_count == 1 and not knobs.scatter:
            plan = plan.with_knobs(band=min(round_up(ceil_div(height, 2), rows), height))
        if geometry.channels_last and geometry.group_inputs == 1 and plan.grid.rows.count > 1:
            # A few threads then store different pixels, and not different channels of the same ones.
            plan = plan.with_knobs(order="pixels")
        return plan


def _uses_scratch_images(knobs: WindowKnobs) -> bool:
    return knobs.stage or knobs.transpose or knobs.separate or knobs.scatter
