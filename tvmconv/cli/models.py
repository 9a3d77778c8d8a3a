"""The arguments of the subcommands that take a whole model."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

lazy from tvmconv.arguments import Shape
lazy from tvmconv.compiler.models import Model
lazy from tvmconv.compiler.network import Network
lazy from tvmconv.toolchain.targets import resolve_target

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or .tflite file.", show_default=False)]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="[NAME=]1x3x48x192", help="The shape of an input. Repeat it for several inputs."),
]
OutputNames = Annotated[
    list[str] | None,
    typer.Option("--output", metavar="NAME", help="Compute this tensor, not the model's outputs. It can be repeated."),
]


def open_network(path: Path, shapes: list[str] | None, outputs: list[str] | None, target: str = "host") -> Network:
    """Return the network of `MODEL`, `--shape` and `--output`. It is compiled on first use, not here."""
    resolved_target, model = resolve_target(target), Model.read(path, outputs or None)
    texts = assign_to_inputs("--shape", shapes or [], [info.name for info in model.signature.inputs])
    inputs = model.resolve_inputs({name: _parse_shape(text) for name, text in texts.items()})
    return Network(model, inputs, resolved_target)


def assign_to_inputs(option: str, texts: Sequence[str], input_names: Sequence[str]) -> dict[str, str]:
    """Parse `[NAME=]VALUE` arguments. Those without a name apply, in order, to the inputs that no argument names."""
    values: dict[str, str] = {}
    unnamed_values = []
    for text in texts:
        # Both a tensor's name and a path may contain "=".
        name = max((name for name in input_names if text.startswith(f"{name}=")), key=len, default=None)
        if name in values:
            raise ValueError(f"{option} is given twice for the input {name!r}")
        if name is not None:
            values[name] = text.removeprefix(f"{name}=")
        elif "=" in text and not Path(text).expanduser().exists():
            name = text.partition("=")[0]
            raise ValueError(f"{option} {text!r}: the model has no input {name!r}; its inputs are {list(input_names)}")
        else:
            unnamed_values.append(text)
    if len(texts) > len(input_names):
        raise ValueError(f"{option} is given {len(texts)} times, but the model's inputs are {list(input_names)}")
    return values | dict(zip([name for name in input_names if name not in values], unnamed_values, strict=False))


def _parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[0-9]+([x,][0-9]+)*", text):
        raise ValueError(f"--shape must be sizes joined by x, such as 1x3x48x192, not {text!r}")
    return tuple(map(int, re.split("[x,]", text)))
