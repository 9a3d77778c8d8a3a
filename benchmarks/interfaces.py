"""The time of a forward NHWC layer through each of tvmconv's interfaces, over that of the NumPy function.

python -m benchmarks.interfaces [LAYERS.csv] [--every N]

It needs the `torch` and `jax` extras, and a C compiler or the `arm` extra. A dash marks a layer that the interface
does not run on tvmconv's kernels, and which its mean leaves out.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.comparison import OURS, LibraryError, LibraryProcess
from benchmarks.data import create_data
from benchmarks.layers import HEADLINE_FAMILIES, read_csv

HEADINGS = {
    "ours_kernel": "build()",
    "ours_bound": "bind()",
    "ours_torch": "PyTorch",
    "ours_jax": "JAX",
    "ours_export": "export",
}
BATCHES = 1, 8
ROUND_COUNT = 5


def time_interfaces(libraries: Sequence[LibraryProcess], case: Case, seconds: float) -> dict[str, float]:
    """Return each interface's seconds per call in its fastest round. No interface is excluded for being slow."""
    data, prepared = create_data(case.layer, case.direction, case.bias_relu), []
    for library in libraries:
        try:
            library.call("prepare_call", case, data)
            prepared.append(library)
        except LibraryError as error:
            if not str(error).startswith(NotImplementedError.__name__):
                sys.exit(f"{library.name} failed on {case.layer}: {error}")
    rounds = [
        {library.name: library.call("measure_seconds", seconds / ROUND_COUNT) for library in prepared}
        for _ in range(ROUND_COUNT)
    ]
    return {library.name: min(times[library.name] for times in rounds) for library in prepared}


def print_row(title: str, batch: object, time: str, cells: Sequence[str]) -> None:
    print(f"{title:44}{batch:>6}{time:>11}", *(f"{cell:>8}" for cell in cells), flush=True)


def format_mean_ratios(results: Sequence[dict[str, float]]) -> list[str]:
    ratios = [[times[name] / times[OURS] for times in results if name in times] for name in HEADINGS]
    return [f"{statistics.geometric_mean(column):.2f}" if column else "-" for column in ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers", nargs="?", type=Path, default=Path(__file__).with_name("networks.csv"))
    parser.add_argument("--every", type=int, default=6, metavar="N", help="only every Nth layer")
    parser.add_argument("--seconds", type=float, default=0.2, help="timing budget per case and interface")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    layers = [layer for layer in read_csv(options.layers) if layer.family in HEADLINE_FAMILIES][:: options.every]
    results: dict[int, list[dict[str, float]]] = {batch: [] for batch in BATCHES}
    with ExitStack() as stack:
        libraries = [
            stack.enter_context(closing(LibraryProcess(name, sys.executable, options.threads, verbose=False)))
            for name in (OURS, *HEADINGS)
        ]
        print_row("Layer", "Batch", "NumPy, us", list(HEADINGS.values()))
        for layer in layers:
            for batch in BATCHES:
                times = time_interfaces(libraries, Case(layer, "forward", "NHWC", batch), options.seconds)
                results[batch].append(times)
                print_row(f"{layer.family} {layer}", batch, f"{times[OURS] * 1e6:.1f}", format_mean_ratios([times]))
    for batch in BATCHES:
        print_row("Geometric mean", batch, "", format_mean_ratios(results[batch]))


if __name__ == "__main__":
    main()
