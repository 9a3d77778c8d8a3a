"""The output of a tuning run: a progress bar, the summary table and the plot."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text
lazy from matplotlib.figure import Figure

from tvmconv.terminal import escape_control_characters
from tvmconv.tuning.options import NetworkResult, Result

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
PLOT_COLUMN_COUNT = 3


def _format_microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}" if seconds < math.inf else "failed"


class ProgressBar:
    """Drawn on a terminal's standard error. It has no refresh thread, which would disturb timings."""

    def __init__(self, layer_count: int) -> None:
        console = Console(stderr=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        self._progress = Progress(
            *columns,
            TextColumn("{task.fields[best]}"),
            TimeElapsedColumn(),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._progress.add_task("", total=None, best="")
        self._started_count, self._layer_count = 0, layer_count

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def start_layer(self, name: str) -> None:
        self._started_count += 1
        description = f"{escape_control_characters(name)} ({self._started_count} of {self._layer_count})"
        self._progress.reset(self._task, description=description, best="")

    def update(self, finished_count: int, planned_count: int, best_seconds: float) -> None:
        text = f"best {_format_microseconds(best_seconds)} us" if best_seconds < math.inf else ""
        self._progress.update(self._task, completed=finished_count, total=planned_count, best=text, refresh=True)


def create_table(results: Sequence[Result]) -> Table:
    rows = [(result, result.default_seconds, result.seconds, True) for result in results]
    return _create_table(("layer", "default (us)", "tuned (us)"), rows)


def create_network_table(result: NetworkResult) -> Table:
    rows = [(stage.search, stage.seconds_before, stage.seconds, stage.is_changed) for stage in result.stages]
    return _create_table(("stage", "before (us)", "after (us)"), rows)


def format_network_summary(result: NetworkResult) -> str:
    changed_count = sum(stage.is_changed for stage in result.stages)
    return (
        f"Tuned {len(result.stages)} of {result.stage_count} distinct stages, and changed {changed_count}. "
        f"Whole model: {result.seconds_before * 1e3:.3f} ms before, {result.seconds * 1e3:.3f} ms after "
        f"({result.seconds_before / result.seconds:.2f}x)."
    )


def _create_table(headers: Sequence[str], rows: Sequence[tuple[Result, float, float, bool]]) -> Table:
    """Each row is a search, the times before and after it, and whether their ratio is shown."""
    number_headers = *headers[1:], "speed-up", "trials", "resumed", "failed"
    columns = [Column(header, justify="right", no_wrap=True) for header in number_headers]
    table = Table(Column(headers[0], overflow="fold"), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for result, seconds_before, seconds, has_speedup in rows:
        table.add_row(
            Text(escape_control_characters(result.name)),
            _format_microseconds(seconds_before),
            _format_microseconds(seconds),
            f"{seconds_before / seconds:.2f}x" if has_speedup and max(seconds_before, seconds) < math.inf else "-",
            *map(str, (len(result.trials), result.resumed, len(result.failures))),
        )
    return table


def check_plot_path(path: Path, log_path: Path) -> None:
    """Raise `ValueError` unless `path` is a new file or an earlier plot, in a supported format."""
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"plot must be a file name that ends in {', '.join(PLOT_SUFFIXES)}, not {str(path)!r}")
    if path.resolve() == log_path.resolve():
        raise ValueError(f"plot and log must be different files, but both are {str(path)!r}")
    # Matplotlib writes its name into the metadata of all three formats.
    if path.exists() and not (path.is_file() and (b"Matplotlib" in path.read_bytes() or not path.stat().st_size)):
        raise ValueError(f"{path} exists and is not a plot, so it was left unchanged")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_plot(results: Sequence[Result], path: Path) -> None:
    """Plot the best time against the trial count, with one panel per layer."""
    column_count = max(min(len(results), PLOT_COLUMN_COUNT), 1)
    row_count = max(math.ceil(len(results) / PLOT_COLUMN_COUNT), 1)
    figure = Figure((4.5 * column_count, 3 * row_count), layout="constrained")
    for index, result in enumerate(results, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        best_times = np.minimum.accumulate([record.seconds for record in result.trials]) * 1e6
        axes.step(range(1, len(best_times) + 1), best_times, where="post", marker=".", label="best so far")
        if result.default_seconds < math.inf:
            axes.axhline(result.default_seconds * 1e6, color="grey", linestyle="--", label="default")
        axes.set_title(escape_control_characters(result.name), parse_math=False)
        axes.set(xlabel="trials", ylabel="microseconds")
        axes.legend()
    figure.savefig(path)
