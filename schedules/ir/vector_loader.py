"""Loads a vector whose lanes have any compile-time offsets, in few instructions."""

from collections.abc import Hashable, Iterable

from tvm import tirx

from .builder import Builder, View
from .expressions import Expr
from .integers import round_down_to_power_of_two, round_up_to_power_of_two
from .machine import Machine, get_item_size
from .vectors import (
    broadcast,
    create_constant_vector,
    emit_arithmetic_fence,
    load_masked,
    load_vector,
    shuffle,
    shuffle_lanes,
)

# The offset of each lane from a view's origin. None is a lane in the padding.
type Offsets = tuple[int | None, ...]


def get_register_key(machine: Machine, offsets: Offsets, anchor: int) -> Hashable:
    """Return a key that is equal for operands that share a register, as broadcasts of one vector's lanes may."""
    if machine.multiplies_by_lane and offsets[0] is not None and len(set(offsets)) == 1:
        return offsets[0] - (offsets[0] - anchor) % round_up_to_power_of_two(len(offsets))
    return offsets


def _find_starts(offsets: Offsets, step: int) -> set[int]:
    """Return the offsets of lane 0 that the lanes imply. There is only one if they are `step` apart."""
    return {offset - step * lane for lane, offset in enumerate(offsets) if offset is not None}


class VectorLoader:
    """Builds vectors from a view, and emits each load once.

    Whole-vector loads stay between the minimum and the maximum offset in `patterns`. Those two are inside the array,
    so every offset between them is too.
    """

    def __init__(self, builder: Builder, machine: Machine, view: View, patterns: Iterable[Offsets]) -> None:
        self._builder, self._machine, self._view = builder, machine, view
        self._patterns = set(patterns)
        offsets = {offset for pattern in self._patterns for offset in pattern if offset is not None}
        self._low, self._high = min(offsets, default=0), max(offsets, default=0) + 1
        self._vectors: dict[Offsets, Expr] = {}
        self._loads: dict[tuple[int, int], Expr] = {}
        self._phases: dict[tuple[int, int], list[Expr]] = {}

    def clear_cache(self) -> None:
        self._vectors.clear()
        self._loads.clear()
        self._phases.clear()

    def load_vector(self, offsets: Offsets, fill: Expr | None = None, anchor: int | None = None) -> Expr:
        """Where it costs nothing, loads start a whole number of vectors from `anchor`, so that taps share them."""
        if offsets not in self._vectors:
            value = self._gather_lanes(offsets, fill, anchor)
            self._vectors[offsets] = self._builder.bind_value(value, self._view.buffer.name)
        return self._vectors[offsets]

    def preload_vector(self, offsets: Offsets, fill: Expr | None = None, anchor: int | None = None) -> None:
        """Emit the loads of `load_vector` without its shuffles."""
        if offsets not in self._vectors:
            self._gather_lanes(offsets, fill, anchor)

    def count_temporary_registers(self, offsets: Offsets, anchor: int | None) -> int:
        """Return the registers that `load_vector` may need besides its result."""
        if len(set(offsets)) == 1:
            return 0
        starts = _find_starts(offsets, 1)
        if len(starts) > 1:
            # A de-interleaving load writes consecutive registers, which the allocator finds only among several.
            return 4 if anchor is not None and self._find_interleave_step(offsets) else 2
        is_shifted = anchor is not None and self._can_shift(anchor, min(starts), len(offsets))
        return 2 * (is_shifted or None in offsets)

    def _gather_lanes(self, offsets: Offsets, fill: Expr | None, anchor: int | None) -> Expr:
        width = round_up_to_power_of_two(len(offsets))
        starts = _find_starts(offsets, 1)
        if len(starts) == 1 and width > 1:
            (start,) = starts
            if anchor is not None and None not in offsets and self._can_shift(anchor, start, width):
                pair = [self._load_range(anchor, width), self._load_range(anchor + width, width)]
                return shuffle_lanes(pair, [divmod(start - anchor + lane, width) for lane in range(len(offsets))])
            if self._low <= start <= self._high - width:
                selections = [None if offset is None else (0, lane) for lane, offset in enumerate(offsets)]
                return shuffle_lanes([self._load_range(start, width)], selections, fill)
            if self._machine.has_masked_loads and get_item_size(self._view.dtype) >= 4:
                is_used = tuple(lane < len(offsets) and offsets[lane] is not None for lane in range(width))
                fill = tirx.const(0, self._view.dtype) if fill is None else fill
                return load_masked(self._view, start, create_constant_vector(is_used, "bool"), fill)
        if anchor is not None and (step := self._find_interleave_step(offsets)):
            return self._gather_interleaved_lanes(offsets, fill, anchor, step)
        ranges = self._find_covering_ranges(sorted({offset for offset in offsets if offset is not None}), width, anchor)
        sources = {start + lane: (index, lane) for index, (start, size) in enumerate(ranges) for lane in range(size)}
        selections = [None if offset is None else sources[offset] for offset in offsets]
        is_lane_factor = self._machine.multiplies_by_lane and len(set(offsets)) == 1
        return shuffle_lanes([self._load_range(*load_range, is_lane_factor) for load_range in ranges], selections, fill)

    def _find_interleave_step(self, offsets: Offsets) -> int | None:
        """Return the distance between the lanes of `offsets`, if a de-interleaving load has that distance."""
        if not self._machine.can_deinterleave(self._view.dtype, len(offsets)):
            return None
        return next((step for step in (2, 4) if len(_find_starts(offsets, step)) == 1), None)

    def _gather_interleaved_lanes(self, offsets: Offsets, fill: Expr | None, anchor: int, step: int) -> Expr:
        """Shift one phase of two consecutive blocks of `step` vectors into one. Adjacent taps share those blocks."""
        width, size, (start,) = len(offsets), step * len(offsets), _find_starts(offsets, step)
        shift, phase = divmod((start - anchor) % size, step)
        first = start - shift * step - phase

        def load_block(block: int) -> Expr | None:
            lanes = tuple(offset if offset in offsets else None for offset in range(block + phase, block + size, step))
            if lanes.count(None) == width:
                return None
            is_shared = all(tuple(range(block + n, block + size, step)) in self._patterns for n in range(step))
            if (is_shared or block == anchor) and self._low <= block <= self._high - size:
                return self._load_phases(block, step)[phase]
            # LLVM would extract these lanes from an overlapping load, which then could not de-interleave.
            self._builder.emit_fence()
            return self._gather_lanes(lanes, None, None)

        blocks = [load_block(first), load_block(first + size)]
        padding = broadcast(tirx.const(0, self._view.dtype) if fill is None else fill, width)
        origins = [divmod(shift + lane, width) for lane in range(width)]
        selections = [
            None if offset is None and blocks[origin[0]] is not None else origin
            for offset, origin in zip(offsets, origins, strict=True)
        ]
        return shuffle_lanes([padding if block is None else block for block in blocks], selections, fill)

    def _load_phases(self, start: int, step: int) -> list[Expr]:
        """Return the `step` vectors at `start`, de-interleaved: vector n has the elements n, n + step, and so on."""
        if (start, step) not in self._phases:
            size = step * self._machine.get_lane_count(self._view.dtype)
            block = self._load_range(start, size)
            phases = (emit_arithmetic_fence(shuffle([block], range(phase, size, step))) for phase in range(step))
            self._phases[start, step] = [self._builder.bind_value(value, self._view.buffer.name) for value in phases]
        return self._phases[start, step]

    def _can_shift(self, anchor: int, start: int, width: int) -> bool:
        is_inside = self._low <= anchor <= self._high - 2 * width
        return self._machine.shifts_cheaply and is_inside and 0 < start - anchor < width

    def _find_covering_ranges(self, offsets: list[int], width: int, anchor: int | None) -> list[tuple[int, int]]:
        """Return the (start, size) of loads that contain all of `offsets`."""
        size = min(width, round_down_to_power_of_two(self._high - self._low))

        def cover_from(alignment_origin: int | None) -> list[tuple[int, int]]:
            ranges, remaining = [], offsets
            while remaining:
                first = remaining[0]
                start = first if alignment_origin is None else first - (first - alignment_origin) % size
                start = max(min(start, self._high - size), self._low)
                count = sum(offset < start + size for offset in remaining)
                is_broadcast = count == 1 and not (self._machine.multiplies_by_lane and alignment_origin is not None)
                ranges.append((first, 1) if is_broadcast else (start, size))
                remaining = remaining[count:]
            return ranges

        return min(cover_from(anchor), cover_from(None), key=len)

    def _load_range(self, start: int, size: int, is_indivisible: bool = False) -> Expr:
        """Unless it `is_indivisible`, LLVM splits a load of which three lanes are used, and needs two registers."""
        if (start, size) not in self._loads:
            value = load_vector(self._view, start, size)
            if is_indivisible and self._view.dtype == "float32":
                value = emit_arithmetic_fence(value)
            self._loads[start, size] = self._builder.bind_value(value, self._view.buffer.name)
        return self._loads[start, size]
