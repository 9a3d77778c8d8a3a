"""Transfer from other layers and CPUs: the configs to measure first, and training data for the ranking model."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

from tvmconv.records.history import adapt_record
from tvmconv.records.keys import Layer, get_family
from tvmconv.records.record import InapplicableRecordError, Knob, Record
from tvmconv.schedules import Machine, Program
from tvmconv.tuning.features import extract_features
from tvmconv.tuning.search import TrainingGroup

MAX_GROUP_COUNT, MAX_GROUP_SIZE = 8, 64
MAX_SEED_COUNT = 4


def collect_seed_configs(
    records: Sequence[Record], layer: Layer, cpu: str, program: Program, stage_index: int
) -> list[dict[str, Knob]]:
    """Return the valid configs that `records` selected for layers with the core of `layer`, the most similar first."""
    family = get_family(layer)
    related = [
        record for record in reversed(records) if record.is_selected and get_family(record.layer).core == family.core
    ]
    related.sort(key=lambda record: (record.cpu != cpu, get_family(record.layer) != family, record.layer != layer))
    configs: list[dict[str, Knob]] = []
    for record in filter(None, (adapt_record(record, layer) for record in related)):
        with contextlib.suppress(InapplicableRecordError):
            index, config = record.resolve_config(program)
            if index == stage_index and config not in configs:
                configs.append(config)
    return configs[:MAX_SEED_COUNT]


def collect_transfer_groups(trials: Sequence[Record], task: str, machine: Machine) -> list[TrainingGroup]:
    """Group `trials` by what they measured. Prefer the groups of `task`, and then the latest."""
    trials_by_key = defaultdict(list)
    for record in reversed(trials):
        trials_by_key[record.layer, record.stage, record.partition_hash, record.batch, record.threads].append(record)
    rankable_groups = [group[-MAX_GROUP_SIZE:] for group in trials_by_key.values() if len(group) > 1]
    training_groups = []
    for group in sorted(rankable_groups, key=lambda group: group[0].layer.task != task)[:MAX_GROUP_COUNT]:
        # Skip operators that this process does not define, and records that no longer apply.
        with contextlib.suppress(ValueError, TypeError, LookupError, RuntimeError):
            op = group[0].layer.create_workload(group[0].batch)
            program = op.create_program(machine)
            stage_indices, configs = zip(*(record.resolve_config(program) for record in group), strict=True)
            features = extract_features(op, machine, program, stage_indices[0], configs)
            training_groups.append(TrainingGroup(features, [record.seconds for record in group]))
    return training_groups
