"""One measurement of one stage's config, and the selection of the best records."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from tvm.target import Target

from tvmconv.records.keys import Layer, hash_partition, hash_template
from tvmconv.schedules import Machine, Program
from tvmconv.toolchain.targets import get_architecture

Knob = int | str | bool

# AutoTVM's cost of a failed trial.
FAILED_COST = 1e9
TEMPLATE_CHANGED = "for a template that has changed since (tune again; `tvmconv best --prune` removes them)"


class Status(IntEnum):
    """AutoTVM's error numbers."""

    OK = 0
    COMPILE_ERROR = 2
    CRASH = 4
    WRONG_RESULT = 5
    COMPILE_TIMEOUT = 6
    TIMEOUT = 7


class InapplicableRecordError(ValueError):
    """The message is the reason, phrased to follow "3 records"."""


@dataclass(frozen=True)
class Record:
    cpu: str
    layer: Layer
    batch: int
    threads: int
    template_hash: str
    # The config's index in the search space.
    index: int
    knobs: tuple[tuple[str, Knob], ...]
    costs: tuple[float, ...]
    status: int
    elapsed: float
    timestamp: float
    error: str = ""
    # The limit that a trial exceeded, if `status` is a timeout.
    timeout: float = 0
    # Whether the final measurement selected this config. The default config then took `default_cost`.
    is_selected: bool = False
    default_cost: float | None = None
    # None stands for the primary stage.
    stage: int | None = None
    # Release 0.1.0 wrote none: its records apply to the primary stage of any partition.
    partition_hash: str | None = None
    # Whether `costs` are a stage's times inside its whole network. No other record of a network's stage applies.
    is_confirmed: bool = False

    @property
    def seconds(self) -> float:
        return statistics.median(self.costs) if self.status == Status.OK else math.inf

    @property
    def rank(self) -> tuple[int, float]:
        """A sort key: selected configs from the latest, then trials from the fastest."""
        return (0, -self.timestamp) if self.is_selected else (1, self.seconds)

    def resolve_config(self, program: Program) -> tuple[int, dict[str, Knob]]:
        """Return the index of the record's stage in `program` and its knobs, or raise `InapplicableRecordError`."""
        stage_index = program.primary_index if self.stage is None else self.stage
        if self.partition_hash not in (None, hash_partition(program)) or stage_index >= len(program.stages):
            raise InapplicableRecordError("for a partition into stages that has changed since (tune again)")
        scheduler, knobs = program.schedulers[stage_index], dict(self.knobs)
        if self.template_hash != hash_template(scheduler):
            raise InapplicableRecordError("for a stage whose template has changed since (tune again)")
        try:
            resolved_knobs = scheduler.resolve_config(knobs)
        except ValueError as error:
            raise InapplicableRecordError(f"with knobs outside the template's space ({error})") from None
        if resolved_knobs.keys() - knobs.keys():
            raise InapplicableRecordError("with knobs missing")
        return stage_index, knobs


def get_cpu_key(target: Target) -> str:
    """Return the CPU field of a record, which is the same for every name of one CPU."""
    bits = Machine.from_target(target).vector_bytes * 8
    return f"llvm -mtriple={get_architecture(target)} -mcpu={target.attrs['mcpu']} -vector-width={bits}"


def get_vector_unit(cpu: str) -> str:
    """Return a CPU key without its model. The architecture and the vector width determine the register count."""
    return re.sub(r" -mcpu=\S+", "", cpu)


def select_best_records(records: Iterable[Record]) -> list[Record]:
    """Return the record of lowest `rank` for each CPU, layer, batch size and stage.

    Records of different templates or partitions do not compete, so a stale record never hides an applicable one.
    For a network's stage, only confirmed records compete.
    """
    groups = defaultdict(list)
    for record in records:
        groups[record.cpu, record.layer, record.batch, record.stage, record.template_hash].append(record)
    best_records = []
    for group in groups.values():
        partition_hashes = [record.partition_hash for record in group if record.partition_hash] or [""]
        for partition_hash in dict.fromkeys(partition_hashes):
            members = [record for record in group if record.partition_hash in (None, partition_hash)]
            wrong_knobs = {record.knobs for record in members if record.status == Status.WRONG_RESULT}
            candidates = [
                record
                for record in members
                if record.status == Status.OK and record.knobs not in wrong_knobs
                if record.is_confirmed or not record.layer.is_network_stage
            ]
            best_records += sorted(candidates, key=lambda record: record.rank)[:1]
    return list(dict.fromkeys(best_records))
