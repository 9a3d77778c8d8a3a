"""Options, terminal output and error handling that the subcommands share."""

import timeit
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from tvmconv.terminal import escape_control_characters
lazy from tvmconv.compiler.kernel import apply_history_best

LayersFile = Annotated[
    Path,
    typer.Argument(metavar="LAYERS", help="A TOML file of layers, or an .onnx or .tflite model.", show_default=False),
]
Batch = Annotated[int | None, typer.Option(help="The size of a model's symbolic batch, or of a TOML file's batches.")]
LogFile = Annotated[Path | None, typer.Option("--log", help="A tuning log, which takes precedence over all others.")]
TargetName = Annotated[str, typer.Option(help="A CPU or board, such as x86-64-v3, cortex-a72 or raspberry-pi-5.")]

ROUND_COUNT = 5
ROUND_SECONDS = 0.02


def create_console(stderr: bool = False) -> Console:
    """Return a console that does not interpret markup or emoji codes in user-supplied text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_line(text: str) -> None:
    """Print `text`, which may contain user-supplied names or paths, as one line."""
    typer.echo(escape_control_characters(text))


def print_tuned_count(tuned_stage_count: int, stage_count: int) -> None:
    print_line(f"{tuned_stage_count} of {stage_count} stages used a tuning record.")


def _print_diagnostic(severity: str, message: str) -> None:
    """Print to standard error. Continuation lines are indented, so that none can pass for another diagnostic."""
    typer.echo(f"{severity}: " + "\n  ".join(map(escape_control_characters, message.split("\n"))), err=True)


def print_error(message: str) -> None:
    _print_diagnostic("error", message)


def measure_seconds(call: Callable[[], Any]) -> float:
    """Return the mean time of a call in the fastest round. Calibrating the call count serves as the warm-up."""
    timer = timeit.Timer(call)
    call_count, _ = timer.autorange(target_time=ROUND_SECONDS)
    return min(timer.repeat(ROUND_COUNT, call_count)) / call_count


def apply_optional_log(log: Path | None) -> AbstractContextManager[None]:
    return nullcontext() if log is None else apply_history_best(log)


@contextmanager
def simplify_warnings() -> Iterator[None]:
    """Print each warning as a diagnostic, without the source code that raised it."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _print_diagnostic("warning", str(message))
        yield


@contextmanager
def user_errors(prefix: str = "") -> Iterator[None]:
    """Convert an error caused by the user's input into a diagnostic and exit status 2."""
    try:
        yield
    except (ValueError, TypeError, OSError, MemoryError, ModuleNotFoundError) as error:
        print_error(prefix + (str(error) or type(error).__name__))
        raise typer.Exit(2) from None
