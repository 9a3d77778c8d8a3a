"""Refit the cost coefficients that choose the default window and filter gradient tiles, for this CPU.

Times the best-ranked tiles of sample layers, and fits the coefficients so that each layer's fastest tile ranks first.
Regret is the time of the first-ranked tile over that of the fastest, minus 1. It needs an otherwise idle machine.
"""

import argparse
import itertools
import json
import random
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm
from rich.progress import track
from tvm.target import Target

import tvmconv
from benchmarks.cases import Case
from benchmarks.layers import read_csv
from benchmarks.worker import time_alternately
from benchmarks.workloads import create_workload
from tvmconv.calling.results import allocate_aligned
from tvmconv.runtime import loader, objects
from tvmconv.schedules import Machine, Program
from tvmconv.schedules.code_generation import build_module
from tvmconv.schedules.heuristics.cost import COEFFICIENTS_PATH, get_coefficient_column, get_coefficients
from tvmconv.schedules.heuristics.tiled import TiledScheduler
from tvmconv.schedules.ir.integers import ceil_div
from tvmconv.toolchain.targets import resolve_target
from tvmconv.verification.checking import create_sample_inputs

# Tiles whose estimates differ by this fraction are nearly tied in the smoothed regret.
TEMPERATURE = 0.03
# The loss of changing one coefficient by a factor of e. It keeps the coefficients of rare events where they are.
REGULARIZATION = 0.001
# Added to a coefficient before it is scaled, so that one of 0 can change.
OFFSET = 0.02
# Tiles that rank lower are not timed.
MAX_RANK = 200

type Config = dict[str, Any]


class Sample(NamedTuple):
    """The timed tiles of one case: their event counts (tiles x events), and their times."""

    counts: np.ndarray
    seconds: np.ndarray


def select_configs(scheduler: TiledScheduler, tile_count: int) -> list[Config]:
    """Each algorithm gets its share: its best-ranked tiles, and some later ones, which the model may underrate."""
    by_algorithm = defaultdict(list)
    for config in scheduler.list_tile_configs(MAX_RANK):
        by_algorithm[tuple(map(config.get, scheduler.optional_knobs))].append(config)
    count = ceil_div(tile_count, len(by_algorithm))
    top_count = ceil_div(count, 2)
    selections = ([*ranked[:top_count], *ranked[top_count + 1 :: 5]][:count] for ranked in by_algorithm.values())
    return list(itertools.chain.from_iterable(selections))


def measure_configs(op: tvmconv.Workload, program: Program, target: Target, configs: Sequence[Config]) -> list[float]:
    def compile_module(module: tvm.IRModule) -> bytes:
        return objects.get_object_code(build_module(module, target))

    with ThreadPoolExecutor(tvmconv.get_num_threads()) as executor:
        codes = list(executor.map(compile_module, (program.lower({program.primary_index: c}) for c in configs)))
    # One image is repeated, since creating a max-pool's indices is slow.
    pairs = zip(create_sample_inputs(op.with_batch(1)), op.inputs, strict=True)
    inputs = [np.broadcast_to(array, operand.shape).copy() for array, operand in pairs]
    outputs = [allocate_aligned(output.shape, output.dtype) for output in op.outputs]
    calls = [partial(loader.link_kernel(code)["main"], *inputs, *outputs) for code in codes]
    return np.min(time_alternately(calls, rounds=5, seconds=0.002), axis=0).tolist()


def get_sample(case: Case, target: Target, tile_count: int, measurements: dict[str, Any]) -> Sample | None:
    """Measure `case` unless `measurements` has it. Return None if its template has no cost model."""
    op, machine = create_workload(case), Machine.from_target(target)
    program = op.create_program(machine)
    if not isinstance(scheduler := program.primary_scheduler, TiledScheduler):
        return None
    if (key := str(case)) not in measurements:
        configs = select_configs(scheduler, tile_count)
        measurements[key] = configs, measure_configs(op, program, target, configs)
    configs, seconds = measurements[key]
    events = map(scheduler.count_ranked_events, configs)
    counts = [[tile.get(event, 0) for event in get_coefficients(machine)] for tile in events]
    return Sample(np.array(counts), np.array(seconds))


def compute_regrets(samples: Sequence[Sample], coefficients: np.ndarray) -> np.ndarray:
    return np.array([seconds[np.argmin(counts @ coefficients)] / seconds.min() - 1 for counts, seconds in samples])


def compute_smoothed_regret(samples: Sequence[Sample], coefficients: np.ndarray) -> float:
    """Return the mean log slowdown when a tile is chosen by a softmin of the log estimates."""
    losses = []
    for counts, seconds in samples:
        estimates = counts @ coefficients
        weights = (estimates.min() / estimates) ** (1 / TEMPERATURE)
        losses.append(np.average(np.log(seconds / seconds.min()), weights=weights))
    return float(np.mean(losses))


def fit_coefficients(samples: Sequence[Sample], initial: np.ndarray) -> np.ndarray:
    """Coordinate descent on the logarithms. The first coefficient is the unit, and stays fixed."""

    def scale_coefficients(logarithms: np.ndarray) -> np.ndarray:
        return np.maximum(initial + (initial + OFFSET) * np.expm1(logarithms), 0)

    def compute_loss(logarithms: np.ndarray) -> float:
        return (
            compute_smoothed_regret(samples, scale_coefficients(logarithms)) + REGULARIZATION * logarithms @ logarithms
        )

    best, directions = np.zeros(len(initial)), np.eye(len(initial))[1:]
    for step, _, direction in itertools.product((1, 0.5, 0.2, 0.1), range(4), directions):
        best = min((best, best + step * direction, best - step * direction), key=compute_loss)
    return scale_coefficients(best)


def replace_column(text: str, column: int, coefficients: dict[str, float]) -> str:
    """Return the TOML `text` with one column of its coefficients replaced, and its comments kept."""

    def replace_line(match: re.Match[str]) -> str:
        values = match[2].split(", ")
        values[column] = f"{coefficients[match[1]]:.3g}"
        return f"{match[1]} = [{', '.join(values)}]"

    return re.sub(r"^(\w+) = \[(.+)\]$", replace_line, text, flags=re.MULTILINE)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_cost_model", description=__doc__)
    parser.add_argument("layers", nargs="?", type=Path, default=Path(__file__).with_name("networks.csv"))
    parser.add_argument("--target", default="host", help="a target that this CPU can run, such as x86-64-v3")
    parser.add_argument("--tiles", type=int, default=12, metavar="N", help="tiles to time for each case")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth case")
    parser.add_argument("--measurements", type=Path, metavar="FILE", help="a JSON file that keeps the times for reuse")
    parser.add_argument("--seed", type=int, default=0, help="selects the quarter of the layers that is held out")
    parser.add_argument("--write", action="store_true", help=f"store the result in {COEFFICIENTS_PATH.name}")
    options = parser.parse_args()
    layers = read_csv(options.layers)
    if len(layers) < 2 or options.tiles < 2:
        parser.error("fitting needs at least 2 layers and 2 tiles")
    random.Random(options.seed).shuffle(layers)
    target, path = resolve_target(options.target), options.measurements
    machine, measurements = Machine.from_target(target), json.loads(path.read_text()) if path and path.exists() else {}
    cases = [
        ("training" if index % 4 else "held-out", Case(layer, direction, layout, batch))
        for index, layer in enumerate(layers)
        for direction, batch in [
            ("forward", 1 if index % 3 else 8),
            ("input", 8),
            *[("filter", 8)] * (not layer.is_pool),
        ]
        for layout in ("NHWC", "NCHW")
    ]
    random.Random(options.seed).shuffle(cases)
    samples: dict[str, list[Sample]] = {"training": [], "held-out": []}
    for subset_name, case in track(cases[:: options.every], "Timing layers", auto_refresh=False):
        if sample := get_sample(case, target, options.tiles, measurements):
            samples[subset_name].append(sample)
        if path:
            path.write_text(json.dumps(measurements))

    current = get_coefficients(machine)
    before = np.array(list(current.values()), float)
    after = fit_coefficients(samples["training"], before)
    for event, old, new in zip(current, before, after, strict=True):
        print(f"{event:24}{old:8.3g} ->{new:8.3g}")
    for name, subset in samples.items():
        old, new = compute_regrets(subset, before), compute_regrets(subset, after)
        means, maxima = f"{old.mean():.1%} -> {new.mean():.1%}", f"{old.max():.1%} -> {new.max():.1%}"
        print(f"{name} regret of {len(subset)} cases: mean {means}, max {maxima}")
    if options.write:
        text, fitted = COEFFICIENTS_PATH.read_text(encoding="utf-8"), dict(zip(current, after, strict=True))
        COEFFICIENTS_PATH.write_text(replace_column(text, get_coefficient_column(machine), fitted), encoding="utf-8")
        print(f"Wrote {COEFFICIENTS_PATH}")


if __name__ == "__main__":
    main()
