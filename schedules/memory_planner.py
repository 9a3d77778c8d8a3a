"""Assigns the intermediate tensors of a program to one arena, in which tensors that are not live together overlap."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .ir.integers import round_up, round_up_to_power_of_two
from .ir.machine import LINE_BYTES


class Lifetime(NamedTuple):
    """A tensor is live from the stage that writes it to the last stage that reads it, inclusive.

    It takes `size` bytes times a run-time factor, such as the batch. Equal factors have equal `factor_key`s.
    """

    size: int
    first_stage: int
    last_stage: int
    factor_key: Hashable = ()


@dataclass(frozen=True)
class MemoryPlan:
    """The arena has one segment for each factor. Sizes, and offsets within a segment, are multiplied by its factor."""

    segment_sizes: dict[Hashable, int]
    offsets: tuple[int, ...]


def plan_memory(lifetimes: Sequence[Lifetime]) -> MemoryPlan:
    """Assign each tensor, the largest first, to the lowest offset that is free throughout its lifetime."""
    occupied: dict[tuple[Hashable, int], list[tuple[int, int]]] = defaultdict(list)
    segment_sizes: dict[Hashable, int] = defaultdict(int)
    offsets = [0] * len(lifetimes)
    for index in sorted(range(len(lifetimes)), key=lambda index: -lifetimes[index].size):
        size, first_stage, last_stage, key = lifetimes[index]
        stages = range(first_stage, last_stage + 1)
        alignment = min(round_up_to_power_of_two(max(size, 1)), LINE_BYTES)
        offset = 0
        for start, stop in sorted({interval for stage in stages for interval in occupied[key, stage]}):
            if offset + size <= start:
                break
            offset = max(offset, round_up(stop, alignment))
        for stage in stages:
            occupied[key, stage].append((offset, offset + size))
        offsets[index], segment_sizes[key] = offset, max(segment_sizes[key], offset + size)
    return MemoryPlan(dict(segment_sizes), tuple(offsets))
