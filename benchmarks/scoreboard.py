"""Benchmarks tvmconv's NumPy functions against the fastest peer of each layer."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path

from rich.console import Console

from benchmarks import random_layers, report
from benchmarks.cases import ITEM_SIZES, Case
from benchmarks.comparison import BASELINE, BOUND, OURS, LibraryError, LibraryProcess, is_peer, time_libraries
from benchmarks.data import create_data
from benchmarks.layers import HEADLINE_FAMILIES, read_csv
from tvmconv import set_num_threads
from tvmconv.compiler.roofline import Roofline

FAMILIES = [*HEADLINE_FAMILIES, "avgpool", "dense"]
LAYOUTS = ["NHWC", "NCHW"]
BATCHES = {"forward": [1, 8], "input": [8], "filter": [8]}
ENGINES = ["openvino", "onnxruntime", "xnnpack"]
FRAMEWORKS = ["pytorch", "tensorflow", "tensorflow_graph"]
PEERS_PYTHON = Path(__file__).absolute().parent.parent / ".venv-peers/bin/python"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoreboard", description=__doc__)
    add = parser.add_argument
    add("layers", nargs="?", type=Path, default=Path(__file__).with_name("networks.csv"), help="a CSV file of layers")
    add("--random", type=int, metavar="N", help="use N random layers of unusual shapes instead")
    add("--seed", type=int, default=0, help="seed of the random layers")
    add("--family", nargs="+", type=str.lower, choices=FAMILIES, default=FAMILIES)
    add("--match", default="", metavar="TEXT", help="only layers with this text in their model's name or their shape")
    add("--every", type=int, default=1, metavar="N", help="only every Nth layer of each family")
    add("--layout", nargs="+", type=str.upper, choices=LAYOUTS, default=LAYOUTS)
    add("--pass", nargs="+", type=str.lower, choices=list(BATCHES), default=list(BATCHES), dest="directions")
    add("--batch", nargs="+", type=int, help="default: 1 and 8 forward, 8 for gradients")
    add("--dtype", choices=list(ITEM_SIZES), default="float32", help="the engines run in float32 only")
    add("--bias-relu", action="store_true", help="add a bias and a ReLU to forward convolutions")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--avx2", action="store_true", help="restrict tvmconv to AVX2, and run only the peers that can be restricted")
    add("--peers", nargs="*", choices=ENGINES + FRAMEWORKS, help="default: all, but TensorFlow for gradients only")
    add("--peers-python", type=Path, default=PEERS_PYTHON, help="the peers' interpreter; default: from `make peers`")
    add("--bind", action="store_true", help="also time forward convolutions through `kernel.bind`")
    add("--baseline", type=Path, metavar="DIR", help="also time the tvmconv of this checkout")
    add("--seconds", type=float, default=0.25, help="timing budget per case, shared by all libraries")
    add("--rounds", type=int, default=4)
    add("--worst", type=int, default=10, metavar="N", help="how many of the worst cases to list")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    add("--verbose", action="store_true", help="show the libraries' standard error")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "tvmconv/__init__.py").is_file():
        parser.error(f"--baseline must be a checkout of tvmconv, but {options.baseline} has no tvmconv/__init__.py")
    return options


def select_cases(options: argparse.Namespace) -> Iterator[Case]:
    layers = random_layers.draw_layers(options.random, options.seed) if options.random else read_csv(options.layers)
    for family in options.family:
        selected = [layer for layer in layers if layer.family == family and options.match in f"{layer.model} {layer}"]
        for layer, direction in product(selected[:: options.every], options.directions):
            if not (layer.is_pool and direction == "filter"):
                bias_relu = options.bias_relu and direction == "forward" and not layer.is_pool
                for batch, layout in product(options.batch or BATCHES[direction], options.layout):
                    yield Case(layer, direction, layout, batch, options.dtype, bias_relu)


def select_libraries(case: Case, options: argparse.Namespace) -> list[str]:
    is_forward = case.direction == "forward"
    supported = FRAMEWORKS + ENGINES if is_forward and case.dtype == "float32" else FRAMEWORKS
    peers = options.peers
    if peers is None:
        peers = ["pytorch", *ENGINES] if is_forward else FRAMEWORKS
    is_bound = options.bind and is_forward and not case.layer.is_pool and not case.bias_relu
    return [
        OURS,
        *[BASELINE] * bool(options.baseline),
        *[BOUND] * is_bound,
        *(name for name in peers if name in supported),
    ]


def start_library(name: str, options: argparse.Namespace) -> LibraryProcess:
    python = os.path.abspath(options.peers_python) if is_peer(name) else sys.executable
    checkout = options.baseline.absolute() if name == BASELINE else None
    try:
        return LibraryProcess(name, python, options.threads, options.verbose, checkout)
    except (LibraryError, OSError) as error:
        hint = " Run `make peers`, or select other --peers." if is_peer(name) else ""
        sys.exit(f"Cannot start {name}: {error}.{hint}")


def print_summary(results: list[report.Result], options: argparse.Namespace) -> None:
    scores = {
        "the peers": lambda result: result.get_speedup(result.fastest_peer),
        "the baseline": lambda result: result.get_speedup(BASELINE),
        "the roofline": lambda result: result.get_roofline_share(OURS),
    }
    for title, get_score in scores.items():
        ranking = sorted(filter(get_score, results), key=get_score)
        if len(ranking) > options.worst > 0:
            print(f"\nWorst against {title}", *ranking[: options.worst], sep="\n")
    cells, console = report.summarise_cells(results), Console(width=200)
    print("\nGeometric mean (minimum) against the fastest peer; share of the roofline, ours / the fastest peer's")
    console.print(report.create_table(cells, report.format_peer_cell))
    print(report.format_headline(cells, "geometric_mean"))
    if options.bind:
        print("\nWith bound weights: geometric mean (minimum) against the fastest peer")
        bound_results = [replace(r, times=r.times | {OURS: r.times[BOUND]}) for r in results if BOUND in r.times]
        console.print(report.create_table(report.summarise_cells(bound_results), report.format_peer_cell))
    if options.baseline:
        print("\nGeometric mean (minimum) against the baseline")
        console.print(report.create_table(cells, report.format_baseline_cell))
        print(report.format_headline(cells, "baseline_geometric_mean"))


def create_roofline(threads: int) -> Roofline:
    set_num_threads(threads)
    return Roofline(trial_seconds=0.002)


def main() -> int:
    options = parse_arguments()
    cases = list(select_cases(options))
    if not cases:
        sys.exit("No layer matches these filters.")
    if options.avx2:
        os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", ATEN_CPU_CAPABILITY="avx2")
        options.peers = ["pytorch", "openvino", "tensorflow_graph"]
    roofline = create_roofline(options.threads)
    print(f"{options.threads} threads, {options.dtype}, peak {roofline.peak_flops / 1e9:.0f} GFLOP/s in float32")
    get_data = lru_cache(maxsize=1)(create_data)
    results = []
    with ExitStack() as stack:
        libraries = {}
        for name in dict.fromkeys(name for case in cases for name in select_libraries(case, options)):
            libraries[name] = stack.enter_context(closing(start_library(name, options)))
            print(f"{name}: {libraries[name].version}")
        print("\nSpeedup over the fastest peer, share of the roofline, case, microseconds per call")
        for case in cases:
            selected = [libraries[name] for name in select_libraries(case, options)]
            data = get_data(case.layer, case.direction, case.bias_relu)
            times, failures = time_libraries(selected, case, data, options.seconds, options.rounds)
            compute_seconds = roofline.estimate_compute_seconds(case.flops, case.dtype)
            roofline_seconds = max(compute_seconds, roofline.estimate_transfer_seconds(*case.memory_traffic))
            results.append(report.Result(case, times, failures, roofline_seconds))
            print(results[-1], flush=True)

    if options.json:
        document = {
            "threads": options.threads,
            "peak_gflops": roofline.peak_flops / 1e9,
            "libraries": {name: library.version for name, library in libraries.items()},
            "cells": report.summarise_cells(results),
            "cases": [result.to_json() for result in results],
        }
        options.json.write_text(json.dumps(document, indent=1))
    print_summary(results, options)
    failure_count = sum(OURS in result.failures for result in results)
    if failure_count:
        print(f"tvmconv failed {failure_count} of {len(results)} cases, which the tables omit.")
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main())
