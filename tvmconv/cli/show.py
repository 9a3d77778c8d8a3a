"""`tvmconv show`: each layer's shapes, config and generated code."""

from enum import StrEnum
from typing import Annotated

import typer

from tvmconv.cli.common import Batch, LayersFile, LogFile, TargetName, apply_optional_log, print_line, user_errors
lazy from tvmconv.compiler.kernel import build
lazy from tvmconv.exporting.sizes import check_layer_size
lazy from tvmconv.layers import read_layers
lazy from tvmconv.toolchain.targets import resolve_target
lazy from tvmconv.workloads import Operand


class SourceKind(StrEnum):
    TIR = "tir"
    LL = "ll"
    ASM = "asm"


def show(
    layers: LayersFile,
    target: TargetName = "host",
    log: LogFile = None,
    batch: Batch = None,
    source: Annotated[
        SourceKind | None, typer.Option(case_sensitive=False, help="Also print scheduled TIR, LLVM IR or assembly.")
    ] = None,
) -> None:
    """Print each layer's shapes and config, and optionally its generated code."""
    with user_errors(), apply_optional_log(log):
        ops, resolved_target = read_layers(layers, batch), resolve_target(target)
        for name, op in ops.items():
            check_layer_size(name, op, resolved_target)
        kernels = [build(op, target=resolved_target) for op in ops.values()]
    for (name, op), kernel in zip(ops.items(), kernels, strict=True):
        print_line(f"[{name}] {op.task} for {resolved_target.attrs['mcpu']}")
        print_line(f"  inputs:  {_format_operands(op.inputs)}")
        print_line(f"  outputs: {_format_operands(op.outputs)}")
        for index, config in enumerate(kernel.configs):
            label = "config: " if len(kernel.configs) == 1 else f"stage {index}: {config.template}:"
            knobs = ", ".join(f"{knob}={value}" for knob, value in config.items())
            print_line(f"  {label} {knobs or 'no knobs'} ({config.origin})")
        typer.echo()
        if source:
            typer.echo(kernel.source(source.value))


def _format_operands(operands: tuple[Operand, ...]) -> str:
    return ", ".join(f"{operand.name} {operand.dtype}{list(operand.shape)}" for operand in operands)
