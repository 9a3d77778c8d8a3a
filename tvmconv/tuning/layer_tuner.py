"""Tunes one layer: its stages in sequence, each with the configs selected for the earlier ones."""

import math
import time
from collections.abc import Callable, Mapping

from tvmconv.records.record import Knob, Record
from tvmconv.schedules import Machine
from tvmconv.tuning.options import Result
from tvmconv.tuning.stage_tuner import StageTuner, TuningContext
from tvmconv.workloads import Workload

# Receives the finished trial count, the planned trial count and the best time.
type ProgressCallback = Callable[[int, int, float], None]


def divide_trials(trial_count: int, space_sizes: Mapping[int, int]) -> dict[int, int]:
    """Divide `trial_count` evenly between the stages, up to the size of each space. Earlier keys get the remainder."""
    counts = dict.fromkeys(space_sizes, 0)
    for _ in range(min(trial_count, sum(space_sizes.values()))):
        counts[min((stage for stage in counts if counts[stage] < space_sizes[stage]), key=counts.__getitem__)] += 1
    return counts


def tune_layer(
    context: TuningContext, name: str, op: Workload, seconds_budget: float, on_progress: ProgressCallback
) -> Result:
    """No round of trials starts after `seconds_budget`, except each stage's first."""
    deadline = time.monotonic() + seconds_budget
    program = op.create_program(Machine.from_target(context.runner.target))
    primary_index, stage_indices = program.primary_index, range(len(program.stages))
    tuners = {
        index: StageTuner(context, op, program, index) for index in dict.fromkeys([primary_index, *stage_indices])
    }
    space_sizes = {i: len(tuner.space) for i, tuner in tuners.items() if i == primary_index or len(tuner.space) > 1}
    trial_counts = {
        index: count for index, count in divide_trials(context.options.trials, space_sizes).items() if count
    }

    def list_trials() -> list[Record]:
        return [record for tuner in tuners.values() for record in tuner.trials.values()]

    def report_progress() -> None:
        seconds = [record.seconds for record in list_trials()]
        on_progress(len(seconds), max(sum(trial_counts.values()), len(seconds)), min(seconds, default=math.inf))

    report_progress()
    configs: dict[int, dict[str, Knob]] = {}
    seconds = default_seconds = math.inf
    for position, (index, trial_count) in enumerate(trial_counts.items()):
        now = time.monotonic()
        stage_deadline = now + (deadline - now) / (len(trial_counts) - position)
        if (selection := tuners[index].run(configs, trial_count, stage_deadline, report_progress)) is None:
            break
        configs[index] = dict(selection.knobs)
        if index == primary_index:
            seconds, default_seconds = selection.seconds, selection.default_cost or math.inf
        elif selection.default_cost:
            # Only times from one final measurement are comparable, so each further stage contributes its ratio.
            seconds *= selection.seconds / selection.default_cost
    return Result(
        name=name,
        op=op,
        config=configs.get(primary_index),
        configs=tuple(map(configs.get, stage_indices)),
        seconds=seconds,
        default_seconds=default_seconds,
        trials=tuple(list_trials()),
        resumed=sum(tuner.resumed_count for tuner in tuners.values()),
        log=context.log,
    )
