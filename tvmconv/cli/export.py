"""`tvmconv compile` and `tvmconv export`: from a model, or from layers, to a C library that needs no TVM."""

from pathlib import Path
from typing import Annotated

import typer

from tvmconv.cli.common import (
    Batch,
    LayersFile,
    LogFile,
    TargetName,
    apply_optional_log,
    print_line,
    print_tuned_count,
    user_errors,
)
from tvmconv.cli.models import ModelFile, OutputNames, Shapes, open_network
lazy from tvmconv import exporting
lazy from tvmconv.compiler.models import format_tensor
lazy from tvmconv.importers.formats import MODEL_SUFFIXES
lazy from tvmconv.layers import read_layers

OutputDirectory = Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")]
Compiler = Annotated[str | None, typer.Option(metavar="COMPILER", help="A C compiler for the target.")]


def compile_model(
    model: ModelFile,
    target: TargetName,
    out: OutputDirectory,
    shapes: Shapes = None,
    outputs: OutputNames = None,
    name: Annotated[str, typer.Option(help="Base name of the files, and prefix of the functions.")] = "model",
    log: LogFile = None,
    cc: Compiler = None,
) -> None:
    """Compile a whole model, with its weights, into one function of a C library."""
    with user_errors(), apply_optional_log(log):
        network = open_network(model, shapes, outputs, target)
        result = exporting.export(network, out=out, name=name, cc=cc)
    for info, shape in zip(network.inputs, network.get_fixed_shapes(), strict=True):
        print_line(f"input {format_tensor(info._replace(shape=shape))}")
    for export_name, function in result.items():
        print_line(f"{function}() is declared in {export_name}.h")
    _print_summary(result, out)


def export(
    layers: LayersFile,
    target: TargetName,
    out: OutputDirectory,
    name: Annotated[
        str, typer.Option(help="Base name of the files. A non-default name also prefixes the functions.")
    ] = "kernels",
    log: LogFile = None,
    batch: Batch = None,
    cc: Compiler = None,
    tvm_module: Annotated[bool, typer.Option("--tvm-module", help="Also write a module for TVM's runtime.")] = False,
) -> None:
    """Write separate layers, without weights, as a C library. For a whole model, use compile."""
    with user_errors(), apply_optional_log(log):
        ops = read_layers(layers, batch)
        result = exporting.export(ops, target=target, out=out, name=name, cc=cc, tvm_module=tvm_module)
    for layer, function in result.items():
        print_line(f"[{layer}] {function}()")
    _print_summary(result, out)
    if layers.suffix.lower() in MODEL_SUFFIXES:
        print_line("These are separate layers without weights. For the whole model, use tvmconv compile.")


def _print_summary(result: exporting.ExportResult, out: Path) -> None:
    print_tuned_count(result.tuned_stage_count, result.stage_count)
    print_line(f"Wrote {out}. Run selftest there, on the target.")
