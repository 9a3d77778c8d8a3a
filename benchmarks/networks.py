"""Benchmarks `tvmconv.compile` on whole models, against ONNX Runtime, OpenVINO and XNNPACK."""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.comparison import EXPORTED, OURS, LibraryError, LibraryProcess, is_peer, time_libraries
from benchmarks.network_case import NetworkCase, TfliteModel
from benchmarks.scoreboard import ENGINES, PEERS_PYTHON, create_roofline
from benchmarks.tflite_twin import create_twin
from tvmconv.compiler.models import Model
from tvmconv.graph.passes import CANONICAL_PASSES, optimize_graph

type Result = dict[str, Any]


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    stem, sizes = text.rsplit("=", 1)
    return stem, tuple(map(int, sizes.split("x")))


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL", help="ONNX or TFLite files")
    add("--shape", type=parse_shape, action="append", default=[], metavar="STEM=1x3x48x192", help="once for each input")
    add("--tolerance", type=float, default=1e-4, help="largest relative L2 error; a float16 file needs 1e-2")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks", description=__doc__)
    add = parser.add_argument
    add_model_arguments(parser)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--peers", nargs="*", choices=ENGINES, default=ENGINES)
    add("--peers-python", type=Path, default=PEERS_PYTHON, help="the peers' interpreter; default: from `make peers`")
    add("--export", action="store_true", help="also time the exported C library")
    add("--seconds", type=float, default=8, help="timing budget per model, shared by all libraries")
    add("--rounds", type=int, default=8)
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    add("--verbose", action="store_true", help="show the libraries' standard error")
    options = parser.parse_args()
    if not options.peers_python.exists():
        parser.error(f"{options.peers_python} does not exist; run `make peers`, or give --peers-python")
    return options


def list_libraries(options: argparse.Namespace) -> list[str]:
    return [OURS, *[EXPORTED] * options.export, *options.peers]


def get_python(name: str, options: argparse.Namespace) -> str:
    return os.path.abspath(options.peers_python) if is_peer(name) else sys.executable


def start_library(name: str, options: argparse.Namespace) -> closing[LibraryProcess]:
    library = LibraryProcess(f"networks.{name}", get_python(name, options), options.threads, options.verbose)
    library.name = name  # `time_libraries` tells tvmconv from the peers by name.
    return closing(library)


def call_in_new_process(name: str, options: argparse.Namespace, function: str, *arguments: Any) -> Any:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps((name, options.threads, function, arguments)))
        command = [get_python(name, options), "-m", "benchmarks.libraries.networks", file.name]
        process = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=False)
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise LibraryError(f"{function} of {name} exited with status {process.returncode}: {last_line}")
        return pickle.load(file)


def create_case(path: Path, model: Model, options: argparse.Namespace) -> NetworkCase:
    shapes: list[Any] = [shape for stem, shape in options.shape if stem == path.stem] or [
        tuple(1 if axis == 0 and not isinstance(size, int) else size for axis, size in enumerate(info.shape))
        for info in model.signature.inputs
    ]
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        raise ValueError(f"the input shapes {shapes} have symbolic sizes; give --shape {path.stem}=SIZES")
    return NetworkCase(path.absolute(), shapes, options.tolerance)


def create_model_twin(model: Model, case: NetworkCase) -> TfliteModel:
    return create_twin(optimize_graph(model.import_graph(case.shapes), CANONICAL_PASSES))


def measure_model(path: Path, options: argparse.Namespace, peak_flops: float) -> Result:
    model, rng = Model.read(path), np.random.default_rng(0)
    case = create_case(path, model, options)
    pairs = zip(case.shapes, model.signature.inputs, strict=True)
    data: dict[str, Any] = {"inputs": [rng.standard_normal(shape).astype(info.dtype) for shape, info in pairs]}
    runtime = "xnnpack" if case.is_tflite else "onnxruntime"
    data["expected"] = call_in_new_process(runtime, options, "compute_reference", case, data["inputs"])
    names, failures = [name for name in list_libraries(options) if name != "onnxruntime" or not case.is_tflite], {}
    if "xnnpack" in names and not case.is_tflite:
        try:
            data["twin"] = create_model_twin(model, case)
        except NotImplementedError as error:
            failures["xnnpack"] = str(error)
    with ExitStack() as stack:
        cache_directory = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, TVMCONV_CACHE_DIR=cache_directory))
        cold, cached = (call_in_new_process(OURS, options, "measure_compilation", case) for _ in range(2))
        libraries = [stack.enter_context(start_library(name, options)) for name in names if name not in failures]
        times, errors = time_libraries(libraries, case, data, options.seconds, options.rounds)
        versions = {library.name: library.version for library in libraries}
    if OURS in errors:
        raise LibraryError(errors[OURS])
    fastest_peer = min(filter(is_peer, times), key=times.__getitem__, default=None)
    return {
        "model": str(path),
        "shapes": case.shapes,
        "libraries": versions,
        "seconds": times,
        "failures": failures | errors,
        "fastest_peer": fastest_peer,
        "speedup": fastest_peer and times[fastest_peer] / times[OURS],
        "peak_shares": {name: cold["flops"] / seconds / peak_flops for name, seconds in times.items()},
        "compile_seconds": cold.pop("seconds"),
        "load_seconds": cached["seconds"],
        **cold,
    }


def create_table(results: Sequence[Result], names: Sequence[str]) -> Table:
    table = Table("model", box=None)
    for title in *(f"{name}, ms" for name in names), "speedup", "of peak", "compile, s", "load, s", "arena / live":
        table.add_column(title, justify="right")
    for result in results:
        table.add_row(
            Text(Path(result["model"]).name),
            *(f"{1e3 * result['seconds'][name]:.3f}" if name in result["seconds"] else "-" for name in names),
            f"{result['speedup']:.2f}x" if result["speedup"] else "-",
            f"{result['peak_shares'][OURS]:.0%}",
            f"{result['compile_seconds']:.1f}",
            f"{result['load_seconds']:.2f}",
            f"{result['arena_bytes'] / result['peak_live_bytes']:.2f}" if result["peak_live_bytes"] else "-",
        )
    return table


def main() -> int:
    options = parse_arguments()
    peak_flops = create_roofline(options.threads).peak_flops
    print(f"{options.threads} threads, float32, peak {peak_flops / 1e9:.0f} GFLOP/s")
    results, failures = [], {}
    for path in options.models:
        try:
            results.append(result := measure_model(path, options, peak_flops))
        except (LibraryError, ValueError, OSError) as error:
            failures[str(path)] = str(error)
            print(f"{path}: failed: {error}", flush=True)
        else:
            times = [f"{name} {1e3 * seconds:.3f} ms" for name, seconds in result["seconds"].items()]
            errors = [f"{name} omitted: {error}" for name, error in result["failures"].items()]
            print(f"{path}: {'; '.join(times + errors)}", flush=True)
    Console(width=200).print(create_table(results, list_libraries(options)))
    speedups = [result["speedup"] for result in results if result["speedup"]]
    mean = statistics.geometric_mean(speedups) if speedups else None
    if speedups:
        print(f"Against the fastest peer: geometric mean {mean:.2f}x, minimum {min(speedups):.2f}x")
    if options.json:
        document = {"threads": options.threads, "peak_gflops": peak_flops / 1e9, "geometric_mean": mean}
        options.json.write_text(json.dumps(document | {"models": results, "failures": failures}, indent=1))
    if failures:
        print(f"{len(failures)} of {len(options.models)} models failed, which the table omits.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
