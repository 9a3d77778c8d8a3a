"""Counts the instructions that one call of a network executes under emulation, ours and XNNPACK's, on one thread.

It needs the tools of `benchmarks.neon`. No figure is a time.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import tvmconv
from benchmarks import neon
from benchmarks.arm import profiles
from benchmarks.networks import add_model_arguments, create_case, create_model_twin
from tvmconv.compiler.models import Model


def count_instructions(path: Path, plugin: Path, options: argparse.Namespace) -> tuple[int, int]:
    """Return tvmconv's count and XNNPACK's."""
    model = Model.read(path)
    case = create_case(path, model, options)
    network = tvmconv.compile(path, case.shapes, target=options.cpu)
    with tempfile.TemporaryDirectory() as directory:
        tvmconv.export(network, out=directory, name="kernels", cc=neon.COMPILER)
        operands = [*network.inputs, *network.outputs]
        ours = neon.profile_library(Path(directory), "kernels_run", operands, plugin, options)
    data: dict[str, Any] = {"inputs": [np.zeros(operand.shape, operand.dtype) for operand in network.inputs]}
    if not case.is_tflite:
        data["twin"] = create_model_twin(model, case)
    [xnnpack] = neon.profile_xnnpack_jobs([(case, data)], plugin, options)
    return profiles.count_executed(ours), profiles.count_executed(xnnpack)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neon_networks", description=__doc__)
    parser.add_argument("xnnpack", type=Path, metavar="ROOT", help="a directory from benchmarks/arm/make_root.sh")
    add_model_arguments(parser)
    parser.add_argument("--cpu", choices=neon.CPUS, default=neon.CPUS[0])
    parser.add_argument("--llvm", default="-19", metavar="SUFFIX", help="what follows llvm-mc")
    options = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as directory:
        plugin = profiles.build_plugin(Path(directory))
        for path in options.models:
            ours, xnnpack = count_instructions(path, plugin, options)
            ratios.append(xnnpack / ours)
            print(f"{path.name}: {ours / 1e6:.2f} M, XNNPACK {xnnpack / 1e6:.2f} M, {ratios[-1]:.2f}x", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}x fewer instructions than XNNPACK")


if __name__ == "__main__":
    main()
