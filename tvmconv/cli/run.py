"""`tvmconv run`: runs a whole model here, and reports its outputs and its time."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import numpy as np

from tvmconv.cli.common import LogFile, apply_optional_log, measure_seconds, print_line, print_tuned_count, user_errors
from tvmconv.cli.models import ModelFile, OutputNames, Shapes, assign_to_inputs, open_network
lazy from tvmconv.cli import array_files
lazy from tvmconv.compiler.models import check_arrays, format_tensor
lazy from tvmconv.compiler.network import Network
lazy from tvmconv.importers.source import TensorInfo
lazy from tvmconv.runtime import get_num_threads


def run(
    model: ModelFile,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="[NAME=]FILE.npy", help="An input's values; by default they are seeded."),
    ] = None,
    shapes: Shapes = None,
    outputs: OutputNames = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the outputs here, as .npy files.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Also report the time of each stage.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only a JSON object.")] = False,
    log: LogFile = None,
) -> None:
    """Compile an ONNX or TFLite model, run it, and print its outputs and its time."""
    with user_errors(), apply_optional_log(log):
        network = open_network(model, shapes, outputs)
        texts = assign_to_inputs("--input", inputs or [], [info.name for info in network.inputs])
        input_paths = {name: Path(text) for name, text in texts.items()}
        loaded_arrays = {name: array_files.load_array(path) for name, path in input_paths.items()}
        network = _fix_input_shapes(network, loaded_arrays)
        output_names = list(dict.fromkeys(info.name for info in network.model.signature.outputs))
        out = out and out.expanduser()
        output_paths = array_files.assign_output_paths(output_names, out, input_paths.values()) if out else {}
        stages = network.stages  # A model that exceeds the memory is rejected here, before its inputs are allocated.
        arrays = [
            loaded_arrays[info.name] if info.name in loaded_arrays else _create_seeded_input(info, seed)
            for seed, info in enumerate(network.inputs)
        ]
        values = network(*arrays)
        results = dict(zip(output_names, values if isinstance(values, tuple) else [values], strict=True))
        if out:
            array_files.save_arrays({path.name: results[name] for name, path in output_paths.items()}, out)
        report = {
            "model": str(model),
            "inputs": [info._asdict() | {"file": input_paths.get(info.name)} for info in network.inputs],
            "outputs": [
                info._asdict() | _summarize_array(results[info.name]) | {"file": output_paths.get(info.name)}
                for info in network.outputs
            ],
            "microseconds": measure_seconds(lambda: network(*arrays)) * 1e6,
            "threads": get_num_threads(),
            "stage_count": len(stages),
            "tuned_stage_count": sum(stage.tuned for stage in stages),
        }
        stage_profile = network.profile(*arrays) if profile else None
    if as_json:
        typer.echo(json.dumps(report | {"profile": stage_profile and asdict(stage_profile)}, indent=2, default=str))
        return
    if stage_profile:
        typer.echo(f"{stage_profile}\n")
    _print_report(network, report)


def _fix_input_shapes(network: Network, arrays: dict[str, np.ndarray]) -> Network:
    """Check `arrays` against the inputs that they name, and return the network with every input's shape fixed."""
    named_inputs = [info for info in network.inputs if info.name in arrays]
    check_arrays(named_inputs, [arrays[info.name] for info in named_inputs])
    inputs = (
        info._replace(shape=arrays[info.name].shape if info.name in arrays else network.model.get_fixed_shape(info))
        for info in network.inputs
    )
    return Network(network.model, tuple(inputs), network.target)


def _create_seeded_input(info: TensorInfo, seed: int) -> np.ndarray:
    rng, shape = np.random.default_rng(seed), tuple(map(int, info.shape))  # type: ignore[arg-type]
    # 0 and 1 are valid as flags, as data and as indices.
    values = 2 * rng.random(shape, "float32") - 1 if "float" in info.dtype else rng.integers(0, 2, shape, "uint8")
    return np.asarray(values, info.dtype)


def _summarize_array(array: np.ndarray) -> dict[str, Any]:
    """Return statistics of the finite elements, or None for each if there is none. JSON has no NaN or infinity."""
    indices = np.flatnonzero(np.isfinite(array))
    summary = dict.fromkeys(["min", "max", "mean", "argmax"]) | {"non_finite_count": array.size - indices.size}
    if indices.size:
        values = array.ravel()[indices]
        # Dividing first keeps the sum of float64 values finite.
        mean = float(np.divide(values, values.size, dtype="float64").sum())
        summary |= {"min": values.min().item(), "max": values.max().item(), "argmax": int(indices[values.argmax()])}
        summary["mean"] = mean if math.isfinite(mean) else None
    return summary


def _print_report(network: Network, report: dict[str, Any]) -> None:
    for info, record in zip(network.inputs, report["inputs"], strict=True):
        print_line(f"input  {format_tensor(info)}, {f'from {record["file"]}' if record['file'] else 'seeded'}")
    for info, record in zip(network.outputs, report["outputs"], strict=True):
        print_line(f"output {format_tensor(info)}{f', saved as {record["file"]}' if record['file'] else ''}")
        figures = [f"{key} {record[key]:.6g}" for key in ("min", "max", "mean") if record[key] is not None]
        figures += [f"argmax {record['argmax']}"] * (record["argmax"] is not None)
        figures += [f"{record['non_finite_count']} NaN or infinite"] * bool(record["non_finite_count"])
        print_line(f"       {', '.join(figures) or 'no elements'}")
    print_line(f"time   {report['microseconds'] / 1e3:.3f} ms per call; threads: {report['threads']}")
    print_tuned_count(report["tuned_stage_count"], report["stage_count"])
