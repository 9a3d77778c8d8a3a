"""Measures the tuner. Run it on an idle machine, with the `tune` extra:

    python -m benchmarks.tuning [speed] [search] [gain] [metaschedule]

speed         The wall time of `tvmconv tune` for 64 trials of one layer, start-up included.
search        The model against random search, replayed with several seeds on layers whose whole space was measured.
              The measurements are kept in --spaces, and taken again only when a layer's space changes.
gain          Tuned against default kernels, measured again afterwards.
metaschedule  tvmconv against stock MetaSchedule on TOPI's definitions: the kernel's time, and the tuner's.
"""

import argparse
import functools
import hashlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import te, topi
from tvm.support.popen_pool import PopenWorker

import tvmconv
from tvmconv import Conv2d, MaxPool2d, Workload
from tvmconv.records.keys import hash_template
from tvmconv.records.record import Status, get_cpu_key
from tvmconv.schedules import Machine, Program
from tvmconv.toolchain.targets import resolve_target
from tvmconv.tuning import trial
from tvmconv.tuning.features import extract_features
from tvmconv.tuning.runner import Runner
from tvmconv.tuning.search import ROUND_SIZE, Search
from tvmconv.tuning.stage_tuner import FINAL_CANDIDATE_COUNT, FINAL_REPEAT_COUNT
from tvmconv.tuning.workers import call_in_worker

TRIAL_COUNT = 64
NEAR_BEST, LARGE_GAIN = 1.03, 1.15
# The minimum of hundreds of short timings is biased by noise, so this many of the best are measured again.
REMEASURED_COUNT = 24

FORWARD_LAYERS = {
    "depthwise 56x56x144": Conv2d((1, 56, 56, 144), (3, 3, 1, 144), padding=1),
    "32 groups 56x56x128": Conv2d((1, 56, 56, 128), (3, 3, 4, 128), padding=1),
    "depthwise 28x28x192 s2 NCHW": Conv2d((1, 192, 28, 28), (192, 1, 3, 3), stride=2, padding=1, layout="NCHW"),
    "32 groups 14x14x512 NCHW": Conv2d((1, 512, 14, 14), (512, 16, 3, 3), padding=1, layout="NCHW"),
}
EXHAUSTIVE_LAYERS = {
    "32 groups 56x56x128": FORWARD_LAYERS["32 groups 56x56x128"],
    "depthwise 28x28x192 s2 NCHW": FORWARD_LAYERS["depthwise 28x28x192 s2 NCHW"],
    "depthwise 14x14x384": Conv2d((1, 14, 14, 384), (3, 3, 1, 384), padding=1),
    "max-pool 56x56x64 k2": MaxPool2d((1, 56, 56, 64), 2),
    "depthwise 28x28x192 dw": Conv2d((4, 28, 28, 192), (3, 3, 1, 192), padding=1).grad_filter(),
    "32 groups 28x28x256 dw": Conv2d((1, 28, 28, 256), (3, 3, 8, 256), padding=1).grad_filter(),
}


def print_table(
    headers: Sequence[str], compute_row: Callable[[Any], list[Any]], layers: dict[str, Workload], name_filter: str
) -> None:
    """Print a Markdown table, row by row."""
    print("\n| " + " | ".join(["layer", *headers]) + " |\n|" + "---|" * (len(headers) + 1))
    for name, op in layers.items():
        if name_filter in name:
            cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in compute_row(op))
            print("| " + " | ".join([name, *cells]) + " |", flush=True)


@functools.cache
def run_tune_command(op: Conv2d, trials: int) -> tuple[float, dict[str, Any]]:
    """Return the command's wall time from an empty log, and the config that it selects."""
    task, keywords = op.describe()
    values = {"op": task, "input": op.input_shape, "filter": op.filter_shape}
    values |= {key: keywords[key] for key in ("stride", "padding", "layout")}
    with tempfile.TemporaryDirectory() as directory:
        layers, log = Path(directory, "layers.toml"), Path(directory, "tuning.log")
        layers.write_text("[layer]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
        start = time.perf_counter()
        command = [sys.executable, "-m", "tvmconv", "tune", layers, "--log", log, "--trials", str(trials)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        with tvmconv.apply_history_best(log):
            return seconds, dict(tvmconv.build(op).config)


def open_runner() -> closing[Runner]:
    return closing(Runner(resolve_target("host"), tvmconv.get_num_threads(), timeout=30))


def create_program(op: Workload) -> Program:
    return Program(*op.tensors(), Machine.from_target(resolve_target("host")))


def compile_configs(runner: Runner, op: Workload, configs: Sequence[dict[str, Any]]) -> dict[int, Any]:
    """Compile each of `configs` as the primary stage's."""
    stage_index = create_program(op).primary_index
    return runner.compile_candidates(op, {index: {stage_index: config} for index, config in enumerate(configs)})


def measure_microseconds(op: Workload, configs: Sequence[dict[str, Any]]) -> list[float]:
    with open_runner() as runner:
        binaries = compile_configs(runner, op, configs)
        measurements = runner.measure_interleaved(op, [binaries[i] for i in range(len(configs))], FINAL_REPEAT_COUNT)
    return [get_seconds(measurement) * 1e6 for measurement in measurements]


def get_seconds(measurement: trial.Measurement) -> float:
    return statistics.median(measurement.costs) if measurement.status == Status.OK else math.inf


def measure_gain(op: Conv2d, trials: int) -> list[Any]:
    config, default = run_tune_command(op, trials)[1], op.space()[0]
    before, after = measure_microseconds(op, [default, config])
    changed = ", ".join(f"{knob}={value}" for knob, value in config.items() if value != default[knob])
    note = "; improve the heuristic" if before / after > LARGE_GAIN else ""
    return [before, after, before / after, (changed or "none") + note]


def measure_space(op: Workload, cache_directory: Path) -> tuple[list[float], list[float]]:
    """Return every config's time in one trial, and the same list with the best configs measured more precisely."""
    scheduler = create_program(op).primary_scheduler
    space, cpu = scheduler.get_search_space(), get_cpu_key(resolve_target("host"))
    identity = [repr(op), cpu, tvmconv.get_num_threads(), hash_template(scheduler), space]
    path = cache_directory / f"{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        trials: dict[int, trial.Measurement] = {}
        with open_runner() as runner:
            binaries = compile_configs(runner, op, space)
            runner.run_trials(op, binaries, trials.__setitem__)
            trial_times = [get_seconds(trials[index]) for index in range(len(space))]
            best_indices = sorted({0, *np.argsort(trial_times)[:REMEASURED_COUNT].tolist()})
            measurements = runner.measure_interleaved(op, [binaries[i] for i in best_indices], FINAL_REPEAT_COUNT)
        best_times = dict(zip(best_indices, map(get_seconds, measurements), strict=True))
        # The machine's speed may have changed between the two passes.
        drift = statistics.median(best_times[index] / trial_times[index] for index in best_indices)
        precise_times = [best_times.get(index, seconds * drift) for index, seconds in enumerate(trial_times)]
        cache_directory.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([trial_times, precise_times]))
    return json.loads(path.read_text())


def replay_search(
    search: Search, trial_times: Sequence[float], precise_times: Sequence[float], trial_count: int
) -> tuple[float, int]:
    """Return the selected time over the best after `trial_count` trials, and the trials to a near-best config."""
    measured: dict[int, float] = {}
    near_best = {index for index, seconds in enumerate(precise_times) if seconds <= NEAR_BEST * min(precise_times)}
    while len(measured) < min(trial_count, len(trial_times)) or not near_best & measured.keys():
        measured |= {index: trial_times[index] for index in search.propose_indices(measured, ROUND_SIZE)}
    candidates = [0, *sorted(list(measured)[:trial_count], key=measured.__getitem__)[:FINAL_CANDIDATE_COUNT]]
    required_count = next(count for count, index in enumerate(measured, 1) if index in near_best)
    return min(precise_times[index] for index in candidates) / min(precise_times), required_count


def compare_searches(op: Workload, options: argparse.Namespace) -> list[Any]:
    machine, program = Machine.from_target(resolve_target("host")), create_program(op)
    trial_times, precise_times = measure_space(op, options.spaces)
    space = program.primary_scheduler.get_search_space()
    features = extract_features(op, machine, program, program.primary_index, space)
    model, random = (
        np.array(
            [
                replay_search(Search(method, features, seed), trial_times, precise_times, options.trials)
                for seed in range(options.seeds)
            ]
        )
        for method in ("xgboost", "random")
    )
    ratios = [precise_times[0] / min(precise_times), model[:, 0].mean(), model[:, 0].max(), random[:, 0].mean()]
    return [len(space), *(f"{ratio:.3f}" for ratio in ratios), model[:, 1].mean(), random[:, 1].mean()]


def run_metaschedule(op: Conv2d, trials: int, threads: int) -> tuple[float, float]:
    """Return the tuning time and the kernel's time. Call it in a worker, as TVM's thread pool pins threads."""
    from tvm.s_tir import meta_schedule

    x, w = (te.placeholder(operand.shape, operand.dtype, operand.name) for operand in op.inputs)
    (top, bottom), (left, right) = op.padding
    geometry = op.stride, (top, left, bottom, right), op.dilation
    if op.groups < op.input_channels:
        y = getattr(topi.nn, f"group_conv2d_{op.layout.lower()}")(x, w, *geometry, op.groups)
    elif op.layout == "NCHW":
        y = topi.nn.depthwise_conv2d_nchw(x, w, *geometry)
    else:
        y = topi.nn.depthwise_conv2d_nhwc(x, w, *geometry, kernel_layout="HWIO")
    function = te.create_prim_func([x, w, y])
    target = tvm.target.Target({**resolve_target("host").export(), "num-cores": threads})
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        # Its builders take so long to start that the stock limit of 30 s could fail their first candidates.
        builder = meta_schedule.builder.LocalBuilder(max_workers=threads, timeout_sec=120)
        database = meta_schedule.tune_tir(
            function, target, directory, trials, builder=builder, num_tuning_cores=threads, seed=1
        )
        seconds = time.perf_counter() - start
        schedule = meta_schedule.tir_integration.compile_tir(database, function, target)
    [measurement] = trial.Benchmark(op, [tvm.tirx.build(schedule.mod, target)], tvm.cpu()).run(FINAL_REPEAT_COUNT)
    return seconds, get_seconds(measurement)


def compare_with_metaschedule(op: Conv2d, options: argparse.Namespace) -> list[Any]:
    threads = tvmconv.get_num_threads()
    os.environ["TVM_NUM_THREADS"] = str(threads)  # TVM would take half the cores.
    worker = PopenWorker(stdout=subprocess.DEVNULL)
    try:
        tuning_seconds, kernel_seconds = call_in_worker(
            worker, run_metaschedule, op, options.metaschedule_trials, threads
        )
    finally:
        worker.kill()
    seconds, config = run_tune_command(op, options.trials)
    return [kernel_seconds * 1e6, *measure_microseconds(op, [config]), tuning_seconds, seconds]


def main() -> None:
    parts = ["speed", "search", "gain", "metaschedule"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all four by default")
    parser.add_argument("--only", default="", help="the layers whose name contains this text")
    parser.add_argument("--trials", type=int, default=TRIAL_COUNT, help="tvmconv's trials per layer")
    parser.add_argument("--metaschedule-trials", type=int, default=32, help="MetaSchedule's trials per layer")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--spaces", type=Path, default=Path("build/spaces"), help="the cache of measured spaces")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(parts)}")
    os.environ["TVMCONV_TUNING_LOG"] = "none"
    ratios = [f"{name} / best" for name in ("default", "model, mean", "model, worst", "random, mean")]
    tables = {
        "speed": (
            [f"seconds for {options.trials} trials"],
            lambda op: [run_tune_command(op, options.trials)[0]],
            FORWARD_LAYERS,
        ),
        "search": (
            ["configs", *ratios, "model: trials to 3%", "random: trials to 3%"],
            lambda op: compare_searches(op, options),
            EXHAUSTIVE_LAYERS,
        ),
        "gain": (
            ["default (us)", "tuned (us)", "gain", "knobs changed"],
            lambda op: measure_gain(op, options.trials),
            FORWARD_LAYERS,
        ),
        "metaschedule": (
            [
                "MetaSchedule (us)",
                "tvmconv (us)",
                f"its {options.metaschedule_trials} trials (s)",
                "tvmconv's trials (s)",
            ],
            lambda op: compare_with_metaschedule(op, options),
            FORWARD_LAYERS,
        ),
    }
    for part in options.parts or parts:
        print_table(*tables[part], options.only)


if __name__ == "__main__":
    main()
