"""`tvmconv bench`: checks layers against the reference, and times them."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Column, Table

from tvmconv.cli.common import (
    Batch,
    LogFile,
    apply_optional_log,
    create_console,
    measure_seconds,
    print_error,
    user_errors,
)
from tvmconv.terminal import escape_control_characters, track_progress
lazy from tvmconv.compiler.kernel import Kernel, build
lazy from tvmconv.exporting.sizes import check_reference_memory
lazy from tvmconv.layers import read_layers
lazy from tvmconv.runtime import get_num_threads
lazy from tvmconv.verification.checking import (
    WrongResultError,
    check_results,
    compute_expected_outputs,
    create_sample_inputs,
)
lazy from tvmconv.workloads import Workload

BUILT_IN_LAYERS = Path(__file__).with_name("layers.toml")


def bench(
    layers: Annotated[
        Path,
        typer.Argument(
            metavar="[LAYERS]", help="A TOML file or a model; else a few built-in layers.", show_default=False
        ),
    ] = BUILT_IN_LAYERS,
    log: LogFile = None,
    batch: Batch = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only a JSON list.")] = False,
) -> None:
    """Check layers against a NumPy reference, and time them."""
    records = []
    with user_errors(), apply_optional_log(log):
        ops, threads = read_layers(layers, batch), get_num_threads()
        for name, op in ops.items():
            check_reference_memory(name, op)
        for name, op in track_progress(ops.items(), "Measuring"):
            kernel = build(op)
            # An allocation can still fail, if other processes hold the memory.
            with user_errors(f"{layers}: layer [{name}]: "):
                records.append(_benchmark_layer(name, op, kernel))
    if as_json:
        typer.echo(json.dumps(records, indent=2))
    else:
        create_console().print(_create_table(records, threads))
    failures = [record for record in records if not record["correct"]]
    for record in failures:
        print_error(f"layer [{record['name']}]: {record['error']}")
    if failures:
        raise typer.Exit(1)


def _benchmark_layer(name: str, op: Workload, kernel: Kernel) -> dict[str, Any]:
    inputs = create_sample_inputs(op)
    error = None
    try:
        check_results(kernel(*inputs), compute_expected_outputs(op, inputs))
    except WrongResultError as mismatch:
        error = str(mismatch)
    seconds = measure_seconds(lambda: kernel(*inputs))
    return {
        "name": name,
        "op": op.task,
        "microseconds": seconds * 1e6,
        "gflops": op.flops / seconds / 1e9,
        "gbytes_per_second": op.bytes / seconds / 1e9,
        "tuned": any(config.tuned for config in kernel.configs),
        "origin": kernel.config.origin,
        "config": dict(kernel.config),
        "stages": [
            {"template": config.template, "tuned": config.tuned, "origin": config.origin, "config": dict(config)}
            for config in kernel.configs
        ],
        "correct": error is None,
        "error": error,
    }


def _create_table(records: list[dict[str, Any]], threads: int) -> Table:
    numeric_columns = [Column(header, justify="right", no_wrap=True) for header in ("time (us)", "GFLOP/s", "GB/s")]
    caption = f"Threads: {threads}. Times include allocating the result."
    table = Table(
        Column("layer", overflow="fold"), *numeric_columns, "tuned", "check", box=box.SIMPLE_HEAD, caption=caption
    )
    for record in records:
        table.add_row(
            escape_control_characters(record["name"]),
            *(f"{record[key]:.1f}" for key in ("microseconds", "gflops", "gbytes_per_second")),
            "yes" if record["tuned"] else "no",
            "ok" if record["correct"] else "WRONG",
        )
    return table
