"""What the window and filter gradient schedulers share: they rank the plans of many tiles by estimated cycles."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..analysis.geometry import Geometry
from ..ir.integers import ceil_div, round_up_to_power_of_two
from ..ir.machine import Machine
from ..microkernels.prefetch import CACHED_BATCH_BYTES
from ..templates.filter_gradient import FilterGradientPlan
from ..templates.window import WindowPlan
from .cost import EventCounts, estimate_cycles
from .scheduler import KnobValues, Scheduler
from .sizes import list_sizes

# The multiply-adds in the code of a default kernel, and in that of any kernel. Compile time grows with them.
DEFAULT_CODE_SIZE, MAX_CODE_SIZE = 2200, 6000
# The taps of one axis that a default kernel unrolls, and that any kernel does.
MAX_UNROLLED_TAPS, MAX_CONFIG_TAPS = 128, 1024
# The limit of a thread's copies of its task's input and output.
MAX_SCRATCH_BYTES = 8 << 20
TUNED_TILE_COUNT = 40
FLAGS = (False, True)


class TiledScheduler[Plan: (WindowPlan, FilterGradientPlan)](Scheduler[Any]):
    def __init__(self, geometry: Geometry, machine: Machine, max_lanes: int = 32) -> None:
        self.geometry, self.machine = geometry, machine
        self.lanes = min(machine.get_lane_count(geometry.dtype), max_lanes)

    @abstractmethod
    def _create_plan(self, knobs: Any) -> Plan: ...

    @abstractmethod
    def _iterate_tiles(self) -> Iterator[Plan]:
        """Yield a plan for each tile that fits the registers."""

    @abstractmethod
    def _count_events(self, plan: Plan) -> EventCounts: ...

    @abstractmethod
    def _estimate_code_size(self, plan: Plan) -> int: ...

    @abstractmethod
    def _iterate_variants(self, plan: Plan) -> Iterator[Plan]:
        """Yield the plan's tile with other tasks and copies, for the tuner."""

    def _choose_tasks(self, plan: Plan) -> Plan:
        """Return the plan's tile with the default of every knob that `_iterate_tiles` does not set."""
        return plan

    @property
    def default_knobs(self) -> Any:
        return self._default_plan and self._default_plan.knobs

    def list_tile_configs(self, count: int) -> list[KnobValues]:
        """Return the `count` tiles that the cost model ranks first, each with its default tasks."""
        return [self._to_dict(plan.knobs) for plan in itertools.islice(self._rank_plans(DEFAULT_CODE_SIZE), count)]

    def count_ranked_events(self, config: Mapping[str, Any]) -> dict[str, float]:
        """Return the event counts whose sum, weighted by the cost coefficients, is the ranking key of `config`."""
        plan = self._create_plan(self._parse_config(config))
        penalty = _get_size_penalty(self._estimate_code_size(plan))
        return {event: count * penalty for event, count in self._count_events(plan).items()}

    @cached_property
    def _default_plan(self) -> Plan | None:
        """None if no tile is within the limits, in which case `match` declines the stage."""
        return next(self._rank_plans(DEFAULT_CODE_SIZE), None)

    def _get_base_knobs(self, config: Mapping[str, Any]) -> Any:
        """The knobs of one algorithm do not suit another."""

        def has_algorithm(knobs: Any) -> bool:
            return all(getattr(knobs, name) == config.get(name, 0) for name in self.optional_knobs)

        if has_algorithm(self.default_knobs):
            return self.default_knobs
        candidates = (plan.knobs for plan in self._rank_plans(DEFAULT_CODE_SIZE))
        return next(
            filter(has_algorithm, candidates), replace(self.default_knobs, **dict.fromkeys(self.optional_knobs, 0))
        )

    def _estimate_cycles(self, plan: Plan) -> float:
        return estimate_cycles(self._count_events(plan), self.machine)

    def _rank_plans(self, max_code_size: int) -> Iterator[Plan]:
        entries = [
            (self._estimate_cycles(plan) * _get_size_penalty(size), plan)
            for plan in self._iterate_tiles()
            if (size := self._estimate_code_size(plan)) <= max_code_size
        ]
        for _, tile_plan in sorted(entries, key=lambda entry: entry[0]):
            if self._find_plan_conflict(plan := self._choose_tasks(tile_plan)):
                # The input region of a sparse window over a large image may be too large to copy.
                plan = plan.with_knobs(stage=False)
            if not self._find_plan_conflict(plan):
                yield plan

    def _find_conflict(self, knobs: Any) -> str | None:
        plan = self._create_plan(knobs)
        # Estimating the code size takes a time that grows with these.
        for size, taps in zip(plan.tile.size, plan.tile.unrolled_taps, strict=True):
            if taps > MAX_CONFIG_TAPS or size * taps > MAX_CONFIG_TAPS**2:
                return f"its tile unrolls {taps} taps for {size} outputs of one axis"
        return self._find_plan_conflict(plan)

    def _find_plan_conflict(self, plan: Plan) -> str | None:
        if self._estimate_code_size(plan) > MAX_CODE_SIZE:
            return f"its tile unrolls to over {MAX_CODE_SIZE} terms"
        if plan.scratch_bytes > MAX_SCRATCH_BYTES:
            return f"its band, strip and chunk need over {MAX_SCRATCH_BYTES >> 20} MiB of scratch"
        return None

    def _list_candidates(self, batch: int) -> list[Any]:
        plans = [self._create_plan(self.default_knobs)]
        plans += itertools.islice(self._rank_plans(2 * DEFAULT_CODE_SIZE), TUNED_TILE_COUNT)
        candidates = [plan.knobs for plan in plans]
        for plan in plans:
            candidates += [
                variant.knobs for variant in self._iterate_variants(plan) if not self._find_plan_conflict(variant)
            ]
        # A smaller batch never prefetches, so its measurements would select that knob at random.
        if batch * self.geometry.image_bytes > CACHED_BATCH_BYTES:
            candidates += [replace(plan.knobs, prefetch=not plan.knobs.prefetch) for plan in plans]
        return candidates

    def _compute_features(self, knobs: Any) -> dict[str, float]:
        plan, default = self._create_plan(knobs), self._create_plan(self.default_knobs)
        return {
            "estimate": min(self._estimate_cycles(plan) / self._estimate_cycles(default), 100),
            "code_size": self._estimate_code_size(plan),
            "scratch_bytes": plan.scratch_bytes,
            "region_count": plan.grid.region_count,
        }

    def _get_domains(self) -> dict[str, Sequence[Any]]:
        geometry = self.geometry
        return {
            **dict.fromkeys(("rows", "band"), list_sizes(geometry.rows.outputs)),
            **dict.fromkeys(("columns", "strip"), list_sizes(geometry.columns.outputs)),
            **dict.fromkeys(("channels", "chunk"), list_sizes(geometry.output_channels)),
            **dict.fromkeys(("stage", "prefetch"), FLAGS),
            "lanes": list_sizes(self.lanes),
            "inputs": list_sizes(geometry.group_inputs),
        }

    def _list_channel_blocks(self, max_vectors: int) -> list[tuple[int, int]]:
        """Return the (channels, lanes) of blocks of up to `max_vectors` vectors along the channels."""
        geometry, blocks = self.geometry, set()
        # A vector of whole groups takes one load and one permute.
        for lanes in self.lanes // geometry.group_outputs * geometry.group_outputs or self.lanes, self.lanes:
            for vectors in list_sizes(max_vectors):
                groups, outputs = geometry.get_block_shape(min(vectors * lanes, geometry.output_channels))
                blocks.add((groups * outputs, min(lanes, round_up_to_power_of_two(groups * outputs))))
        if ceil_div(geometry.group_outputs, self.lanes) == max_vectors + 1:
            # Two blocks would compute a vector twice.
            blocks.add((geometry.group_outputs, self.lanes))
        return sorted(blocks)


def _get_size_penalty(code_size: int) -> float:
    """A longer kernel must be faster, to justify its compile time and its use of the instruction cache."""
    return 1 + 0.05 / DEFAULT_CODE_SIZE * code_size
