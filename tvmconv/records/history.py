"""Finds a workload's records in the active logs."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tvm.target import Target

from tvmconv.records import logs
from tvmconv.records.keys import Family, Layer, get_family
from tvmconv.records.record import Record, get_cpu_key, select_best_records
from tvmconv.runtime.lock import LOCK
from tvmconv.workloads import Workload

LOG_VARIABLE = "TVMCONV_TUNING_LOG"

# The logs of the open `apply_history_best` blocks, the innermost first.
applied_logs: list[Path] = []


class Match(NamedTuple):
    """A borrowed record was measured with another epilogue or on another CPU, so its knobs may be invalid here."""

    origin: str
    record: Record
    is_borrowed: bool = False


@contextmanager
def prepend_logs(paths: Sequence[Path]) -> Iterator[None]:
    """Give `paths` precedence in the block. It holds the compiler's lock, so no other thread's lookup sees them."""
    with LOCK:
        previous_logs = applied_logs.copy()
        applied_logs[:0] = filter(os.path.isfile, paths)
        try:
            yield
        finally:
            applied_logs[:] = previous_logs


def is_lookup_disabled() -> bool:
    return os.environ.get(LOG_VARIABLE, "").strip().lower() == "none"


def list_active_logs(cpu: str) -> list[tuple[str, Path]]:
    """Return the kind and the path of each active log, in order of precedence."""
    named_logs = [("log", path) for path in applied_logs]
    if is_lookup_disabled():
        return named_logs
    if name := os.environ.get(LOG_VARIABLE, "").strip():
        path = Path(os.path.abspath(os.path.expanduser(name)))
        if not path.is_file():
            raise ValueError(f"{LOG_VARIABLE} must be a tuning log's path or 'none', but there is no file {name!r}")
        named_logs.append(("log", path))
    user_logs = [("per-user log", path) for path in logs.list_cpu_logs(logs.get_user_log_path(cpu).parent, cpu)]
    # Another CPU's shipped log is not used, since its configs were not measured on any of the user's machines.
    shipped_path = logs.SHIPPED_DIRECTORY / logs.get_file_name(cpu)
    return named_logs + user_logs + [("shipped log", shipped_path)] * os.path.isfile(shipped_path)


def find_matches(op: Workload, target: Target) -> tuple[Match, ...]:
    """Return the best records of all stages of `op`: exact ones, then of other epilogues, then of other CPUs.

    Each kind is ordered by log, and then by distance from `op.batch`.
    """
    cpu, layer, log_batch = get_cpu_key(target), Layer.from_workload(op), math.log(max(op.batch, 1))
    matches: list[Match] = []
    for kind, path in list_active_logs(cpu):
        status = path.stat()
        records = _index_log(path, cpu, (status.st_mtime_ns, status.st_size)).get(get_family(layer), [])
        records = sorted(records, key=lambda record: (abs(math.log(record.batch) - log_batch), record.rank))
        matches += filter(None, (_create_match(f"{kind} {path}", record, layer, cpu) for record in records))
    return tuple(sorted(matches, key=lambda match: (match.record.cpu != cpu, match.record.layer != layer)))


def adapt_record(record: Record, layer: Layer) -> Record | None:
    """Return `record` as it applies to `layer`, which has the same core, or None if it is of a secondary stage."""
    if record.layer == layer:
        return record
    # An epilogue may add stages, but the core is always the primary one.
    return replace(record, partition_hash=None) if record.stage is None else None


def _create_match(log_name: str, record: Record, layer: Layer, cpu: str) -> Match | None:
    if (record.layer, record.cpu) == (layer, cpu):
        return Match(log_name, record)
    if not record.is_selected or (adapted_record := adapt_record(record, layer)) is None:
        return None
    sources = ["another epilogue"] * (record.layer != layer) + ["another CPU"] * (record.cpu != cpu)
    return Match(f"{log_name} (borrowed from {' on '.join(sources)})", adapted_record, is_borrowed=True)


@functools.lru_cache(16)
def _index_log(path: Path, cpu: str, file_version: tuple[int, int]) -> dict[Family, list[Record]]:
    """Return the best records by family. `file_version` only invalidates the cache."""
    records_by_family = defaultdict(list)
    for record in select_best_records(logs.read_records(path, cpu)):
        records_by_family[get_family(record.layer)].append(record)
    return records_by_family
