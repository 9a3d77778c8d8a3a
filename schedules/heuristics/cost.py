"""The cost model of the tiled templates: a linear function of the events that a plan causes for one image."""

import tomllib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..analysis.geometry import Axis, Geometry
from ..ir.integers import ceil_div
from ..ir.machine import LINE_BYTES, Machine

COEFFICIENTS_PATH = Path(__file__).with_name("cost_coefficients.toml")
_COEFFICIENTS = tomllib.loads(COEFFICIENTS_PATH.read_text(encoding="utf-8"))
_COLUMNS = [{event: values[column] for event, values in _COEFFICIENTS.items()} for column in range(3)]
# The latency of a multiply-add in cycles, with a margin for a late load.
LATENCY = 6


class EventCounts(defaultdict[str, float]):
    """The keys are those of cost_coefficients.toml."""

    def __init__(self) -> None:
        super().__init__(float)

    def add_instructions(self, repeats: float, arithmetic: float, loads: float, shuffles: float, chain: float) -> None:
        """A core issues two multiply-adds and two loads per cycle, and shuffles compete for the arithmetic ports.

        `chain` is the length of the longest dependency chain among the `arithmetic` instructions.
        """
        issue = max(arithmetic / 2, loads / 2, (arithmetic + shuffles) / 2.5)
        self["issue"] += repeats * issue
        self["stall"] += repeats * max(LATENCY * chain - issue, 0)
        self["load"] += repeats * loads
        self["shuffle"] += repeats * shuffles


class InputVectors(NamedTuple):
    """The distinct input vectors of one tap of a block of channels, and the instructions that build each."""

    vector_count: int
    loads: float
    shuffles: float


def get_coefficient_column(machine: Machine) -> int:
    return 2 if machine.multiplies_by_lane else int(machine.vector_bytes == LINE_BYTES)


def get_coefficients(machine: Machine) -> Mapping[str, float]:
    return _COLUMNS[get_coefficient_column(machine)]


def estimate_cycles(counts: EventCounts, machine: Machine) -> float:
    coefficients = get_coefficients(machine)
    return sum(coefficients[event] * count for event, count in counts.items())


def estimate_channel_vectors(geometry: Geometry, machine: Machine, channels: int, lanes: int) -> InputVectors:
    """For vectors that run along the channels of one pixel."""
    groups, outputs = geometry.get_block_shape(channels)
    vectors, max_lanes = ceil_div(groups * outputs, lanes), machine.get_lane_count(geometry.dtype)
    if geometry.group_inputs == outputs == 1:
        return InputVectors(vectors, 1, 0)
    if groups == 1 or outputs % lanes == 0:
        return InputVectors(groups, 1 / min(max_lanes, geometry.group_inputs) if machine.multiplies_by_lane else 1, 0)
    if outputs > lanes and not machine.multiplies_by_lane:
        # A vector with the end of one group and the start of the next blends their broadcasts.
        return InputVectors(groups, 1, sum(group * outputs % lanes > 0 for group in range(groups)) / groups)
    groups_per_vector = ceil_div(lanes, outputs) + (lanes % outputs > 0)
    loads = min(groups_per_vector, ceil_div(groups_per_vector * geometry.group_inputs, max_lanes))
    return InputVectors(vectors, loads, loads)


def estimate_width_vectors(
    axis: Axis, machine: Machine, vector_count: int, lanes: int, pixel_stride: int, shared_taps: int
) -> InputVectors:
    """For vectors of consecutive outputs of `axis`. `shared_taps` adjacent taps select lanes from the same loads."""
    step = min(ceil_div(axis.stride, axis.divisor) * pixel_stride, lanes)
    is_one_shuffle = machine.has_masked_stores or (step == 2 and axis.outputs >= lanes)
    # Such loads are rarely aligned, and need a blend at the edges.
    loads, shuffles = 1.3 * step, 0.3 + (step - 1) * (1 if is_one_shuffle else 3)
    if machine.shifts_cheaply and (fraction := 1 / shared_taps + abs(axis.dilation) / lanes) < 1:
        return InputVectors(vector_count, loads * fraction, max(shuffles, 1 - 1 / shared_taps))
    return InputVectors(vector_count, loads, shuffles)
