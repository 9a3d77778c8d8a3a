"""Evaluates the NEON code by instructions counted under emulation, and by llvm-mca's estimate. No figure is a time.

    python -m benchmarks.neon LAYERS.csv [--match TEXT] [--every N] [--layout NHWC] [--asm]
    benchmarks/arm/make_root.sh build/arm64 && python -m benchmarks.neon LAYERS.csv --xnnpack build/arm64

Needs Debian's qemu-user, gcc, gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and llvm-19. Kernels are float32, at batch 1
on one thread. XNNPACK is LiteRT's, with a bias; its counts include some thousands of instructions of Python.

The whole call:
    /fma    executed instructions for each executed vector multiply-add
    /need   the same for each four multiply-adds off the padding, so that idle lanes and repeated work cost
    scalar  scalar multiply-adds
Its hottest loop:
    share   its part of the executed instructions
    /fma    as above
    spills  loads and stores through sp in one iteration: of vector registers + of integer ones
    A53, A72  llvm-mca's cycles for each vector multiply-add
"""

import argparse
import math
import pickle
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.arm import profiles
from benchmarks.arm.profiles import Profile, count_executed, count_vector_multiply_adds
from benchmarks.cases import Case
from benchmarks.layers import read_csv
from benchmarks.workloads import create_workload
from tvmconv.exporting.artifacts import ArtifactBuilder
from tvmconv.exporting.sources import Layer
from tvmconv.toolchain.c_compiler import Toolchain
from tvmconv.toolchain.targets import resolve_target
from tvmconv.workloads import Operand

COMPILER = "aarch64-linux-gnu-gcc"
CPUS = ("cortex-a72", "cortex-a53", "cortex-a76")
HEADING = f"{'/fma':>6} {'/need':>6} {'scalar':>7} | {'share':>5} {'/fma':>5} {'spills':>7} {'A53':>5} {'A72':>5}"


def profile_library(
    directory: Path, function: str, operands: Sequence[Operand], plugin: Path, options: argparse.Namespace
) -> Profile:
    """Profile one call of `function` in the libkernels.a of `directory`."""
    caller, program = Path(__file__).absolute().parent / "arm/call_layer.c", directory / "call_layer"
    library = directory / "libkernels.a"
    profiles.run_command(COMPILER, f"-DFUNCTION={function}", caller, library, "-static", "-lm", "-o", program)
    sizes = [str(np.dtype(operand.dtype).itemsize * math.prod(operand.shape)) for operand in operands]
    return profiles.collect_profiles(["qemu-aarch64", program, *sizes], plugin, options.cpu, options.llvm)[0]


def profile_tvmconv(case: Case, plugin: Path, options: argparse.Namespace) -> Profile:
    op, target = create_workload(case), resolve_target(options.cpu)
    with tempfile.TemporaryDirectory() as directory:
        toolchain = Toolchain.find(target, COMPILER, Path(directory))
        parameters = tuple(operand.name for operand in op.inputs + op.outputs)
        ArtifactBuilder("kernels", target, toolchain).write_layers([Layer("layer", "layer", parameters, op)])
        return profile_library(Path(directory), "layer", op.inputs + op.outputs, plugin, options)


def profile_xnnpack(cases: list[Case], plugin: Path, options: argparse.Namespace) -> dict[Case, Profile]:
    jobs = []
    for case in cases:
        layer = case.layer
        shapes = {"x": (1, layer.cin, layer.h, layer.w), "w": (layer.cout, layer.cin // layer.groups, *layer.window)}
        jobs.append((case, {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}))
    return dict(zip(cases, profile_xnnpack_jobs(jobs, plugin, options), strict=True))


def profile_xnnpack_jobs(jobs: Sequence[tuple[Any, Any]], plugin: Path, options: argparse.Namespace) -> list[Profile]:
    """Profile each (case, data) in one process, because the emulated Python is slow to start."""
    path = plugin.with_name("jobs.pickle")
    path.write_bytes(pickle.dumps(jobs))
    command = [options.xnnpack / "python-litert", "-m", "benchmarks.arm.call_xnnpack", path]
    return profiles.collect_profiles(command, plugin, options.cpu, options.llvm)


def print_profile(label: str, case: Case, profile: Profile, options: argparse.Namespace) -> None:
    loop = profiles.find_hottest_loop(profile)
    executed_count = count_executed(profile)
    loop_multiply_adds = sum(instruction.is_vector_multiply_add for instruction in loop) or math.nan
    vector_spill_count = sum(instruction.is_vector_spill for instruction in loop)
    spills = f"{vector_spill_count}+{sum(instruction.is_integer_spill for instruction in loop)}"
    cycles = (
        profiles.estimate_cycles(loop, cpu, options.llvm) / loop_multiply_adds for cpu in ("cortex-a53", "cortex-a72")
    )
    print(
        f"{label:<56}{executed_count / (count_vector_multiply_adds(profile) or math.nan):6.2f}",
        f"{executed_count / (case.flops / 8):6.2f}",
        f"{count_executed(profile, lambda instruction: instruction.is_scalar_multiply_add):7} |",
        f"{count_executed(loop) / executed_count:5.0%} {len(loop) / loop_multiply_adds:5.2f} {spills:>7}",
        *(f"{estimate:5.2f}" for estimate in cycles),
        flush=True,
    )
    if options.asm:
        by_mnemonic = Counter()
        for instruction in profile:
            by_mnemonic[instruction.text.split()[0]] += instruction.execution_count
        print(
            "    whole call:",
            ", ".join(f"{name} {count / executed_count:.0%}" for name, count in by_mnemonic.most_common(10)),
        )
        print(*(f"{instruction.execution_count:12}  {instruction.text}" for instruction in loop), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers", type=Path, nargs="?", default=Path(__file__).with_name("networks.csv"))
    parser.add_argument("--match", nargs="+", default=[], help="words that 'model family shape' must all contain")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth matching layer")
    parser.add_argument("--layout", nargs="+", type=str.upper, choices=("NHWC", "NCHW"), default=["NHWC", "NCHW"])
    parser.add_argument("--direction", choices=("forward", "input", "filter"), default="forward")
    parser.add_argument("--bias-relu", action="store_true")
    parser.add_argument("--cpu", choices=CPUS, default=CPUS[0])
    parser.add_argument("--asm", action="store_true", help="also print the instruction mix and the hottest loop")
    parser.add_argument("--xnnpack", type=Path, metavar="ROOT", help="a directory from benchmarks/arm/make_root.sh")
    parser.add_argument("--llvm", default="-19", metavar="SUFFIX", help="what follows llvm-mc and llvm-mca")
    options = parser.parse_args()

    layers = [
        layer
        for layer in read_csv(options.layers)
        if not layer.is_pool and all(word in f"{layer.model} {layer.family} {layer}" for word in options.match)
    ][:: options.every]
    cases = [
        Case(layer, options.direction, layout, 1, bias_relu=options.bias_relu)
        for layer in layers
        for layout in options.layout
    ]
    with tempfile.TemporaryDirectory() as directory:
        plugin = profiles.build_plugin(Path(directory))
        xnnpack_cases = [case for case in cases if (case.layout, case.direction) == ("NHWC", "forward")]
        xnnpack_profiles = profile_xnnpack(xnnpack_cases, plugin, options) if options.xnnpack else {}
        print(f"{f'Counts under emulation, and estimates, for {options.cpu}':<56}{HEADING}")
        for case in cases:
            label = f"{case.layout} {case.layer.family} {case.layer}"
            print_profile(label, case, profile_tvmconv(case, plugin, options), options)
            if case in xnnpack_profiles:
                print_profile("     XNNPACK", case, xnnpack_profiles[case], options)


if __name__ == "__main__":
    main()
