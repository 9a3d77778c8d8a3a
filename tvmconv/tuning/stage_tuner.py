"""Tunes one stage: rounds of trials, then a final measurement of the fastest against the default."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tvmconv.records import history, logs
from tvmconv.records.keys import Layer, hash_partition, hash_template
from tvmconv.records.record import Record, Status, get_cpu_key
from tvmconv.schedules import Machine, Program
from tvmconv.tuning.features import extract_features
from tvmconv.tuning.measurement import Candidate, Measurement, StageConfigs
from tvmconv.tuning.options import Options
from tvmconv.tuning.runner import Runner
from tvmconv.tuning.search import DEFAULT_INDEX, ROUND_SIZE, Search
from tvmconv.tuning.transfer import collect_seed_configs, collect_transfer_groups
from tvmconv.workloads import Workload

FINAL_CANDIDATE_COUNT, FINAL_REPEAT_COUNT = 4, 15
# To replace the default, a config needs this median gain, and must be faster in this fraction of the repeats.
MIN_GAIN, MIN_FASTER_FRACTION = 0.02, 0.8


@dataclass(frozen=True)
class TuningContext:
    """The state that the stages of all layers share."""

    runner: Runner
    options: Options
    log: Path
    # The records of `log` for the runner's CPU, which grow with the log, and all others for its vector unit.
    records: list[Record]
    other_records: Sequence[Record]

    @staticmethod
    def open(runner: Runner, options: Options, log: Path) -> TuningContext:
        """Create `log` if it is missing, and read it with every log that the search can learn from."""
        cpu = get_cpu_key(runner.target)
        logs.create_log(log)
        paths = [path for _, path in history.list_active_logs(cpu)]
        paths += [] if history.is_lookup_disabled() else logs.list_cpu_logs(logs.SHIPPED_DIRECTORY, cpu)
        other_paths = [path for path in dict.fromkeys(paths) if not path.samefile(log)]
        other_records = [record for path in reversed(other_paths) for record in logs.read_records(path, cpu)]
        records: list[Record] = []
        for record in logs.read_records(log, cpu):
            (records if record.cpu == cpu else other_records).append(record)
        return TuningContext(runner, options, log, records, other_records)

    def append_record(self, record: Record) -> Record:
        logs.append_record(self.log, record)
        self.records.append(record)
        return record


def is_significantly_faster(costs: Sequence[float] | np.ndarray, default_costs: Sequence[float] | np.ndarray) -> bool:
    """Compare the costs pairwise, as each pair was measured under the same load."""
    ratios = np.divide(costs, default_costs)
    return bool(np.median(ratios) < 1 - MIN_GAIN and np.mean(ratios < 1) >= MIN_FASTER_FRACTION)


class StageTuner:
    """Each trial measures the whole kernel, with one config of stage `stage_index`."""

    def __init__(self, context: TuningContext, op: Workload, program: Program, stage_index: int) -> None:
        self._context, self._runner = context, context.runner
        self._op, self._program, self._stage_index = op, program, stage_index
        scheduler = program.schedulers[stage_index]
        self._layer, self._template_hash = Layer.from_workload(op), hash_template(scheduler)
        self._cpu = get_cpu_key(self._runner.target)
        all_records = [*context.other_records, *context.records]
        seed_configs = collect_seed_configs(all_records, self._layer, self._cpu, program, stage_index)
        self.space = scheduler.get_search_space(op.batch)
        self.space += [config for config in seed_configs if config not in self.space]
        self._indices = {frozenset(config.items()): index for index, config in enumerate(self.space)}
        self._seed_indices = [self._indices[frozenset(config.items())] for config in seed_configs]
        self._partition_hash = hash_partition(program)
        self._stage_field = None if stage_index == program.primary_index else stage_index
        self._binaries: dict[int, Candidate | Measurement] = {}
        logged_trials = {
            index: record
            for record in self._get_stage_records()
            if not record.is_selected and (index := self._find_comparable_index(record)) is not None
        }
        self._retry_indices = [index for index, record in logged_trials.items() if self._runner.should_retry(record)]
        # By index in `space`, in the order measured.
        self.trials = {index: record for index, record in logged_trials.items() if index not in self._retry_indices}
        self.resumed_count = len(self.trials)
        self._last_record_time = time.monotonic()

    def run(
        self, other_configs: StageConfigs, trial_count: int, deadline: float, on_trial: Callable[[], None]
    ) -> Record | None:
        """Return the record of the selected config, or None if no config works.

        The other stages use `other_configs`. No round starts after `deadline`, a value of `time.monotonic`.
        """
        self._last_record_time = time.monotonic()

        def record_trial(index: int, measurement: Measurement) -> None:
            self.trials[index] = self._context.append_record(self._create_record(index, measurement))
            on_trial()

        while indices := self._propose_round(trial_count, deadline):
            self._compile_configs(indices, other_configs)
            self._runner.run_trials(self._op, {index: self._binaries[index] for index in indices}, record_trial)
        return self._find_valid_selection() or self._run_final_measurement(other_configs, record_trial)

    def _is_of_this_stage(self, record: Record) -> bool:
        expected_key = self._layer, self._op.batch, self._stage_field, self._template_hash
        actual_key = record.layer, record.batch, record.stage, record.template_hash
        return actual_key == expected_key and record.partition_hash in (None, self._partition_hash)

    def _get_stage_records(self) -> list[Record]:
        return [
            record for record in self._context.records if self._is_of_this_stage(record) and not record.is_confirmed
        ]

    def _find_comparable_index(self, record: Record) -> int | None:
        """Return the index of the record's config, or None if its time is not comparable with this run's."""
        return self._indices.get(frozenset(record.knobs)) if record.threads == self._runner.threads else None

    def _get_trial_seconds(self) -> dict[int, float]:
        return {index: record.seconds for index, record in self.trials.items()}

    def _propose_round(self, trial_count: int, deadline: float) -> list[int]:
        """Return the indices to measure next, or none when the search is complete."""
        seconds, early_stopping = self._get_trial_seconds(), self._context.options.early_stopping
        if DEFAULT_INDEX in seconds and time.monotonic() >= deadline:
            return []
        if retry_indices := sorted(index for index in self._retry_indices if index not in seconds):
            return retry_indices[:ROUND_SIZE]
        if DEFAULT_INDEX in seconds and early_stopping is not None:
            trial_count = min(trial_count, int(np.argmin(list(seconds.values()))) + 1 + early_stopping)
        if (remaining_count := max(trial_count - len(seconds), DEFAULT_INDEX not in seconds)) <= 0:
            return []
        count = min(int(remaining_count), max(ROUND_SIZE, 2 * self._runner.count_devices()))
        first_indices = [index for index in (DEFAULT_INDEX, *self._seed_indices) if index not in seconds]
        return list(dict.fromkeys(first_indices + self._search.propose_indices(seconds, count)))[:count]

    @cached_property
    def _search(self) -> Search:
        options, machine = self._context.options, Machine.from_target(self._runner.target)
        other_trials = [
            record
            for record in (*self._context.other_records, *self._context.records)
            if options.search == "xgboost" and record.template_hash == self._template_hash and not record.is_selected
            if record.cpu == self._cpu
            and not (self._is_of_this_stage(record) and record.threads == self._runner.threads)
        ]
        features = extract_features(self._op, machine, self._program, self._stage_index, self.space)
        transfer_groups = collect_transfer_groups(other_trials, self._layer.task, machine)
        return Search(options.search, features, options.seed, transfer_groups)

    def _compile_configs(self, indices: Sequence[int], other_configs: StageConfigs) -> None:
        candidates = {
            index: {**other_configs, self._stage_index: self.space[index]}
            for index in indices
            if index not in self._binaries
        }
        self._binaries |= self._runner.compile_candidates(self._op, candidates)

    def _create_record(self, index: int, measurement: Measurement) -> Record:
        previous_time, self._last_record_time = self._last_record_time, time.monotonic()
        return Record(
            cpu=self._cpu,
            layer=self._layer,
            batch=self._op.batch,
            threads=self._runner.threads,
            template_hash=self._template_hash,
            index=index,
            knobs=tuple(self.space[index].items()),
            costs=tuple(measurement.costs),
            status=measurement.status,
            elapsed=round(self._last_record_time - previous_time, 3),
            timestamp=time.time(),
            error=measurement.error,
            timeout=measurement.timeout,
            stage=self._stage_field,
            partition_hash=self._partition_hash,
        )

    def _find_valid_selection(self) -> Record | None:
        """Return an earlier run's selection, if its final measurement completed and no trial followed it."""
        latest = self._get_stage_records()[-1]
        is_complete = latest.is_selected and len(latest.costs) == FINAL_REPEAT_COUNT
        return latest if is_complete and self._find_comparable_index(latest) is not None else None

    def _list_final_candidates(self) -> list[int]:
        """Return the default, the fastest trials, and the last selection, which a log may hold without its trial."""
        seconds = self._get_trial_seconds()
        selections = [record for record in self._get_stage_records() if record.is_selected]
        selected_indices = [self._indices.get(frozenset(record.knobs)) for record in selections[-1:]]
        fastest_indices = sorted(seconds, key=seconds.__getitem__)[:FINAL_CANDIDATE_COUNT]
        indices = dict.fromkeys([DEFAULT_INDEX, *selected_indices, *fastest_indices])
        return [index for index in indices if index is not None and seconds.get(index) != math.inf]

    def _run_final_measurement(
        self, other_configs: StageConfigs, record_trial: Callable[[int, Measurement], None]
    ) -> Record | None:
        """Append and return the record of the selected config, or return None if no config works."""
        indices = self._list_final_candidates()
        self._compile_configs(indices, other_configs)
        binaries = {index: binary for index in indices if isinstance(binary := self._binaries[index], Candidate)}
        if not binaries:
            return None
        results = self._runner.measure_interleaved(self._op, list(binaries.values()), FINAL_REPEAT_COUNT)
        costs: dict[int, Sequence[float]] = {}
        for index, measurement in zip(binaries, results, strict=True):
            if measurement.status == Status.OK:
                costs[index] = measurement.costs
            elif measurement.status == Status.WRONG_RESULT:
                record_trial(index, measurement)
        if not costs and self.trials[DEFAULT_INDEX].status == Status.OK:
            logs.emit_warning(f"the final measurement failed ({results[0].error}); the default config is kept")
            costs = {DEFAULT_INDEX: self.trials[DEFAULT_INDEX].costs}
        if not costs:
            return None
        default_costs = costs.get(DEFAULT_INDEX)
        faster_indices = [i for i in costs if default_costs is None or is_significantly_faster(costs[i], default_costs)]
        selected_index = min(faster_indices, key=lambda index: float(np.median(costs[index])), default=DEFAULT_INDEX)
        record = self._create_record(selected_index, Measurement(costs[selected_index]))
        default_cost = float(np.median(default_costs)) if default_costs else None
        return self._context.append_record(replace(record, is_selected=True, default_cost=default_cost))
