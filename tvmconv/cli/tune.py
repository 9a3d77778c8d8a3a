"""`tvmconv tune` and `tvmconv best`: writing tuning logs, and reducing them to their best records."""

from pathlib import Path
from typing import Annotated

import typer

from tvmconv.cli.common import Batch, TargetName, create_console, print_error, print_line, user_errors
from tvmconv.cli.models import OutputNames, Shapes, open_network
lazy from tvmconv.arguments import parse_count
lazy from tvmconv.compiler.network import Network
lazy from tvmconv.importers.formats import MODEL_SUFFIXES
lazy from tvmconv.layers import read_layers
lazy from tvmconv.records import logs
lazy from tvmconv.tuning import report, run
lazy from tvmconv.tuning.options import NetworkResult

BOARDS_PANEL = "Boards"


def tune(
    file: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="An .onnx or .tflite file, or a TOML file of layers.", show_default=False),
    ],
    shapes: Shapes = None,
    outputs: OutputNames = None,
    layers: Annotated[
        bool, typer.Option("--layers", help="Tune a model's layers as separate kernels, not its compiled network.")
    ] = False,
    log: Annotated[Path | None, typer.Option(help="Append here, not to the per-user log.")] = None,
    trials: Annotated[
        int | None, typer.Option(help="Configs per stage or layer, including those in the log; default: 64.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="A time budget for each layer, or for a model (300 without --trials).")
    ] = None,
    early_stopping: Annotated[
        int | None, typer.Option(help="End a stage after this many trials without improvement.")
    ] = None,
    search: Annotated[str, typer.Option(help="xgboost, random or grid.")] = "xgboost",
    batch: Batch = None,
    threads: Annotated[
        int | None, typer.Option(help="The thread count to measure with; default: that of kernels.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which a measurement is aborted.")] = 30,
    seed: Annotated[int, typer.Option(help="The search's random seed.")] = 0,
    plot: Annotated[Path | None, typer.Option(help="Draw the best time against trials: .png, .svg or .pdf.")] = None,
    target: TargetName = "host",
    tracker: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="TVM's RPC tracker.", rich_help_panel=BOARDS_PANEL)
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="The boards' key at the tracker.", rich_help_panel=BOARDS_PANEL)
    ] = None,
    cc: Annotated[str | None, typer.Option(help="A C compiler for the boards.", rich_help_panel=BOARDS_PANEL)] = None,
) -> None:
    """Search for the fastest config of each stage of a model, or of each layer, and record it for later calls."""
    try:
        with user_errors():
            is_network = file.suffix.lower() in MODEL_SUFFIXES and not layers
            if not is_network and (shapes or outputs):
                raise ValueError("--shape and --output apply to a whole model, not to --layers or a TOML file")
            result = run.tune(
                _open_fixed_network(file, shapes, outputs, target, batch) if is_network else read_layers(file, batch),
                log,
                trials,
                seconds=seconds,
                early_stopping=early_stopping,
                search=search,
                target=target,
                tracker=tracker,
                key=key,
                cc=cc,
                threads=threads,
                timeout=timeout,
                seed=seed,
                plot=plot,
            )
    except KeyboardInterrupt:
        typer.echo("Interrupted. Finished trials are in the log, and the same command resumes.", err=True)
        raise typer.Exit(130) from None
    if isinstance(result, NetworkResult):
        create_console().print(report.create_network_table(result))
        _print_log_path(result.log, log is None)
        print_line(report.format_network_summary(result))
        searches = [stage.search for stage in result.stages]
    else:
        create_console().print(report.create_table(searches := result))
        _print_log_path(result[0].log, log is None)
    failed_searches = [search_result for search_result in searches if search_result.config is None]
    for failed in failed_searches:
        reason = failed.failures[0].error if failed.failures else "the final measurement failed"
        print_error(f"{'stage' if is_network else 'layer'} [{failed.name}]: no config worked: {reason}")
    if failed_searches:
        raise typer.Exit(1)


def _open_fixed_network(
    path: Path, shapes: list[str] | None, outputs: list[str] | None, target: str, batch: int | None
) -> Network:
    """`batch` is the size of each input's first axis, where that is symbolic."""
    network = open_network(path, shapes, outputs, target)
    if batch is None:
        return network
    sizes = [info.shape[0] for info in network.inputs if info.shape]
    if all(isinstance(size, int) for size in sizes) and sizes[:1] != [batch]:
        raise ValueError(f"--batch is {batch}, but the model's batch is fixed at {next(iter(sizes), 1)}")
    batch = parse_count("batch", batch)
    inputs = tuple(
        info._replace(shape=(batch, *info.shape[1:])) if info.shape and not isinstance(info.shape[0], int) else info
        for info in network.inputs
    )
    return Network(network.model, inputs, network.target)


def _print_log_path(path: Path, is_user_log: bool) -> None:
    usage_hint = "Later calls use them automatically." if is_user_log else "Use them with --log or TVMCONV_TUNING_LOG."
    print_line(f"The records are in {path}. {usage_hint}")


def best(
    files: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Tuning logs.", show_default=False)],
    out: Annotated[Path, typer.Option(help="The log to write, which may be one of them.", show_default=False)],
    prune: Annotated[bool, typer.Option("--prune", help="Also remove the records that no longer apply.")] = False,
) -> None:
    """Keep only the best record for each CPU, layer, batch size and stage."""
    with user_errors():
        record_count = logs.write_best_records([file.expanduser() for file in files], out.expanduser(), prune)
    print_line(f"Records kept in {out}: {record_count}")
