"""Log files: their default paths, and reading and writing them concurrently with other processes."""

import fcntl
import functools
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from tvmconv.records.encoding import decode_record, encode_record, is_record_line
from tvmconv.records.keys import hash_template
from tvmconv.records.record import (
    TEMPLATE_CHANGED,
    InapplicableRecordError,
    Record,
    get_vector_unit,
    select_best_records,
)
from tvmconv.terminal import escape_control_characters
lazy from tvmconv.schedules import SCHEDULER_TYPES

PathLike = str | os.PathLike[str]

SHIPPED_DIRECTORY = Path(__file__).parent.parent / "tuning_logs"

_FORMAT_HINT = "a tuning log is UTF-8 text with one JSON record per line"
# `_is_log` reads this many characters of a line at most, since the file may be a large binary.
_MAX_LINE_LENGTH = 1 << 20


class TuningWarning(UserWarning):
    """Records did not apply, or a board disconnected."""


def emit_warning(message: str) -> None:
    warnings.warn(escape_control_characters(message), TuningWarning, stacklevel=2)


def get_file_name(cpu: str) -> str:
    """Return the name of the log for the CPU key `cpu`, such as x86_64-znver5-512.log."""
    return "-".join(re.findall(r"=([\w.-]+)", cpu)) + ".log"


def get_user_log_path(cpu: str) -> Path:
    """The log is in the data directory, so that clearing the kernel cache keeps it."""
    return platformdirs.user_data_path("tvmconv") / get_file_name(cpu)


def list_cpu_logs(directory: Path, cpu: str) -> list[Path]:
    """Return the logs in `directory` for CPUs with the vector unit of `cpu`, its own first."""
    architecture, *_, suffix = (name := get_file_name(cpu)).split("-")
    paths = filter(os.path.isfile, directory.glob(f"{architecture}-*-{suffix}"))
    return sorted(paths, key=lambda path: (path.name != name, path))


def _read_lines(path: Path, max_length: int = -1) -> Iterator[str]:
    """Yield the non-blank lines. Concatenating files can leave a byte-order mark on any of them."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for raw_line in iter(functools.partial(file.readline, max_length), ""):
            if line := raw_line.removeprefix("\ufeff").strip():
                yield line


def _is_comment(line: str) -> bool:
    return line.startswith("#")


def _is_log(path: Path) -> bool:
    """Return whether `path` is a regular file that is blank, or whose first line after any comments is a record."""
    if not path.is_file():
        return False
    has_comments = False
    for line in _read_lines(path, _MAX_LINE_LENGTH):
        if not _is_comment(line):
            return is_record_line(line)
        has_comments = True
    return not has_comments


def check_log_path(path: Path) -> None:
    """Raise `ValueError` if `path` exists and is not a tuning log."""
    if path.exists() and not _is_log(path):
        raise ValueError(f"{path} exists and is not a tuning log, so it was left unchanged; {_FORMAT_HINT}")


def _decode_log(path: Path, cpu: str | None) -> tuple[list[Record], list[Record], list[str]]:
    """Return the applicable records, the records of changed templates, and the comments and undecodable lines.

    One warning counts the records that do not apply, by reason.
    """
    records, stale_records, other_lines, reasons = [], [], [], Counter[str]()
    for line in _read_lines(path):
        if _is_comment(line):
            other_lines.append(line)
            continue
        try:
            record = decode_record(line)
        except InapplicableRecordError as reason:
            reasons[str(reason)] += 1
            other_lines.append(line)
            continue
        if record.template_hash not in _get_template_hashes():
            reasons[TEMPLATE_CHANGED] += 1
            stale_records.append(record)
        elif cpu is None or get_vector_unit(cpu) == get_vector_unit(record.cpu):
            records.append(record)
        else:
            reasons[f"for another CPU ({record.cpu!r}, not {cpu!r})"] += 1
    if skipped_count := reasons.total():
        counts = "; ".join(f"{count} {reason}" for reason, count in reasons.items())
        hint = "" if _is_log(path) else f"; {_FORMAT_HINT}"
        total_count = skipped_count + len(records)
        emit_warning(f"{path}: skipped {skipped_count} of {total_count} records, which do not apply: {counts}{hint}")
    return records, stale_records, other_lines


def read_records(path: Path, cpu: str | None = None) -> list[Record]:
    """Return the records of current templates, for the vector unit of `cpu` if given. One warning counts the others."""
    return _decode_log(path, cpu)[0]


@contextmanager
def _lock_log(path: Path) -> Iterator[None]:
    """Lock the parent directory, since `write_best_records` replaces the file."""
    descriptor = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def create_log(path: Path) -> None:
    """Create `path` if it is missing. Raise an error unless it is a writable tuning log."""
    check_log_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("ab").close()


def _join_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")


def append_record(path: Path, record: Record) -> None:
    with _lock_log(path), path.open("a+b") as file:
        # A killed process may have left a truncated line, which must not corrupt this record.
        is_truncated = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(b"\n" * is_truncated + _join_lines([encode_record(record)]))


def write_best_records(input_paths: Sequence[Path], output_path: Path, prune: bool = False) -> int:
    """Replace `output_path` with the best records of `input_paths` and of itself. Return their count.

    Unless `prune` is set, this keeps the best records of changed templates, and the lines of `output_path` that
    tvmconv cannot decode, such as AutoTVM's records.
    """
    check_log_path(output_path)
    output_path = output_path.resolve()
    paths = [path.resolve(strict=True) for path in input_paths]
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with _lock_log(output_path):
        records, retained_lines = [], []
        for path in dict.fromkeys(paths + [output_path] * output_path.exists()):
            current_records, stale_records, other_lines = _decode_log(path, None)
            records += current_records if prune else current_records + stale_records
            if path == output_path:
                retained_lines = [line for line in other_lines if _is_comment(line) or not prune]
        if not (best_records := select_best_records(records)):
            raise ValueError(f"there is no usable record in {', '.join(map(str, input_paths))}")
        create_log(output_path)
        temporary_path = output_path.with_name(f"{output_path.name}.{os.getpid()}.tmp")
        try:
            # The records come first, because the first line identifies the file as a log.
            temporary_path.write_bytes(_join_lines([*map(encode_record, best_records), *retained_lines]))
            temporary_path.chmod(output_path.stat().st_mode)
            temporary_path.replace(output_path)
        finally:
            temporary_path.unlink(missing_ok=True)
    return len(best_records)


@functools.cache
def _get_template_hashes() -> frozenset[str]:
    """It is no constant, because loading cached code must not import the templates."""
    return frozenset(map(hash_template, SCHEDULER_TYPES))
