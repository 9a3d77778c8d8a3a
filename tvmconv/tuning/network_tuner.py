"""Tunes a network: its distinct stages alone, the slowest first, and then their new configs inside the network."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tvmconv.compiler.network_code import StageInfo, compile_network
from tvmconv.compiler.network_plan import NetworkPlan
from tvmconv.records import history
from tvmconv.records.keys import Layer, get_family, hash_partition, hash_template
from tvmconv.records.record import Knob, Record, Status, get_cpu_key
from tvmconv.runtime import objects
from tvmconv.schedules import Machine
from tvmconv.toolchain.targets import get_architecture
from tvmconv.tuning.layer_tuner import tune_layer
from tvmconv.tuning.measurement import Candidate, Measurement, NetworkInterface
from tvmconv.tuning.options import NetworkResult, Result, StageResult
from tvmconv.tuning.report import ProgressBar
from tvmconv.tuning.search import DEFAULT_INDEX
from tvmconv.tuning.stage_tuner import TuningContext, is_significantly_faster
from tvmconv.workloads.subgraph import Subgraph

NETWORK_REPEAT_COUNT = 25
# Under a time budget, a stage below this fraction of the network's time is not searched.
MIN_TIME_FRACTION = 0.002

# The knobs of each loop nest of some stages.
type NetworkConfigs = Mapping[Subgraph, Sequence[Mapping[str, Knob]]]


class _Timing(NamedTuple):
    """Seconds in each repeat: of the whole network, and of each distinct stage, summed over its instances."""

    total: np.ndarray
    stages: dict[Subgraph, np.ndarray]


class NetworkTuner:
    """The baseline is the network as the logs select its configs at the start of the run."""

    def __init__(self, context: TuningContext, plan: NetworkPlan) -> None:
        self._context, self._runner, self._plan = context, context.runner, plan
        self._baseline, self._stages = self._compile_variant({})
        self._instances: dict[Subgraph, list[int]] = defaultdict(list)
        for index, stage in enumerate(self._stages):
            self._instances[stage.workload].append(index)
        self._baseline_configs = {stage.workload: list(map(dict, stage.configs)) for stage in self._stages}

    def run(self) -> NetworkResult:
        [profile] = self._measure_variants([self._baseline])
        searches = self._search_stages({op: float(np.median(costs)) for op, costs in profile.stages.items()})
        changes, before, after = self._confirm_changes(self._collect_changes(searches), profile)
        # A stage that was not searched must not borrow a sibling's record, since it was measured without it.
        families = {get_family(Layer.from_workload(op)) for op in searches}
        for op, configs in (self._baseline_configs | dict(changes)).items():
            if get_family(Layer.from_workload(op)) in families:
                self._record_confirmation(op, configs, before.stages[op], after.stages[op])
        stages = [
            StageResult(
                search, len(self._instances[op]), *_get_medians(before.stages[op], after.stages[op]), op in changes
            )
            for op, search in searches.items()
        ]
        total_seconds = _get_medians(before.total, after.total)
        return NetworkResult(tuple(stages), len(self._instances), *total_seconds, self._context.log)

    def _compile_variant(self, configs: NetworkConfigs) -> tuple[Candidate, tuple[StageInfo, ...]]:
        with history.prepend_logs([self._context.log]):
            code = compile_network(
                self._plan,
                self._runner.target,
                "main",
                lambda module, _: objects.get_object_code(module),
                is_packed=True,
                explicit_configs={op: list(map(dict, knobs)) for op, knobs in configs.items()},
            )
        return self._runner.link_candidate(Candidate(code.objects, constants=code.constants)), code.stages

    def _measure_variants(self, candidates: Sequence[Candidate]) -> list[_Timing]:
        plan, time_dtype = self._plan, "int32" if get_architecture(self._runner.target) == "arm" else "int64"
        interface = NetworkInterface(plan.inputs, plan.outputs, max(plan.arena_bytes, 1), len(plan.stages), time_dtype)
        return list(
            map(self._sum_instances, self._runner.measure_interleaved(interface, candidates, NETWORK_REPEAT_COUNT))
        )

    def _sum_instances(self, measurement: Measurement) -> _Timing:
        if measurement.status != Status.OK:
            error_type = TimeoutError if measurement.status == Status.TIMEOUT else ChildProcessError
            raise error_type(f"the whole network could not be measured, so no config changed: {measurement.error}")
        costs = np.array(measurement.stage_costs)
        stage_costs = {op: costs[:, indices].sum(axis=1) for op, indices in self._instances.items()}
        return _Timing(np.array(measurement.costs), stage_costs)

    def _search_stages(self, seconds: Mapping[Subgraph, float]) -> dict[Subgraph, Result]:
        """Each stage gets a share of the remaining budget in proportion to `seconds`, less its time in the log."""
        budget, logged_seconds = self._context.options.seconds or math.inf, self._sum_logged_seconds()
        min_seconds = MIN_TIME_FRACTION * sum(seconds.values()) if budget < math.inf else 0
        ops = sorted(seconds, key=seconds.__getitem__, reverse=True)
        ops = [op for op in ops if seconds[op] >= min_seconds or op in logged_seconds or op is ops[0]]
        deadline = time.monotonic() + budget - sum(logged_seconds.values())
        searches: dict[Subgraph, Result] = {}
        with ProgressBar(len(ops)) as progress_bar:
            for position, op in enumerate(ops):
                remaining_seconds = deadline - time.monotonic()
                if remaining_seconds <= 0 and op not in logged_seconds and (searches or logged_seconds):
                    continue
                # Earlier runs' time on the later stages is part of what these stages divide.
                pool = remaining_seconds + sum(logged_seconds.get(other, 0) for other in ops[position:])
                share = pool * seconds[op] / sum(seconds[other] for other in ops[position:])
                stage_budget = min(share - logged_seconds.get(op, 0), remaining_seconds)
                progress_bar.start_layer(name := self._format_stage_name(op))
                searches[op] = tune_layer(self._context, name, op, stage_budget, progress_bar.update)
        return searches

    def _sum_logged_seconds(self) -> dict[Subgraph, float]:
        ops = {Layer.from_workload(op): op for op in self._instances}
        logged_seconds: dict[Subgraph, float] = defaultdict(float)
        for record in self._context.records:
            if record.layer in ops and record.threads == self._runner.threads and not record.is_confirmed:
                logged_seconds[ops[record.layer]] += record.elapsed
        return dict(logged_seconds)

    def _format_stage_name(self, op: Subgraph) -> str:
        first_index, *other_indices = self._instances[op]
        name = next(iter(self._stages[first_index].sources), f"stage {first_index}")
        return f"{name} and {len(other_indices)} more" if other_indices else name

    def _collect_changes(self, searches: Mapping[Subgraph, Result]) -> NetworkConfigs:
        configs = {
            op: [new or old for new, old in zip(search.configs, self._baseline_configs[op], strict=True)]
            for op, search in searches.items()
        }
        return {op: knobs for op, knobs in configs.items() if knobs != self._baseline_configs[op]}

    def _confirm_changes(self, changes: NetworkConfigs, profile: _Timing) -> tuple[NetworkConfigs, _Timing, _Timing]:
        """Return the `changes` that hold inside the network, and its timings without and with them."""
        if not changes:
            return {}, profile, profile
        variant, _ = self._compile_variant(changes)
        before, after = self._measure_variants([self._baseline, variant])
        confirmed = {op: changes[op] for op in changes if is_significantly_faster(after.stages[op], before.stages[op])}
        if confirmed:
            # The measurement that selected these configs favours them, and a stage also affects its neighbours.
            variant = variant if confirmed == changes else self._compile_variant(confirmed)[0]
            before, after = self._measure_variants([self._baseline, variant])
            if np.median(after.total / before.total) < 1 and np.median(after.total) < np.median(before.total):
                return confirmed, before, after
        return {}, before, before

    def _record_confirmation(
        self, op: Subgraph, configs: Sequence[Mapping[str, Knob]], costs_before: np.ndarray, costs: np.ndarray
    ) -> None:
        program, count = op.create_program(Machine.from_target(self._runner.target)), len(self._instances[op])
        layer = Layer.from_workload(op)
        indices = {record.knobs: record.index for record in self._context.records if record.layer == layer}
        for index, (scheduler, config) in enumerate(zip(program.schedulers, configs, strict=True)):
            knobs = tuple(config.items())
            record = Record(
                cpu=get_cpu_key(self._runner.target),
                layer=layer,
                batch=op.batch,
                threads=self._runner.threads,
                template_hash=hash_template(scheduler),
                index=DEFAULT_INDEX if config == scheduler.get_default_config() else indices.get(knobs, -1),
                knobs=knobs,
                costs=(float(np.median(costs)) / count,),
                status=Status.OK,
                elapsed=0,
                timestamp=time.time(),
                is_selected=True,
                default_cost=float(np.median(costs_before)) / count,
                stage=None if index == program.primary_index else index,
                partition_hash=hash_partition(program),
                is_confirmed=True,
            )
            self._context.append_record(record)


def _get_medians(costs_before: np.ndarray, costs: np.ndarray) -> tuple[float, float]:
    return float(np.median(costs_before)), float(np.median(costs))
