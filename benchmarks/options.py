"""What a dtype, a bias or an activation adds to the time of a forward float32 layer at batch 1."""

import argparse
import itertools
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tvmconv
from benchmarks.cases import Case
from benchmarks.layers import HEADLINE_FAMILIES, read_csv
from benchmarks.worker import time_alternately
from benchmarks.workloads import create_workload
from tvmconv.verification.checking import create_sample_inputs

DTYPES = {dtype: {"dtype": dtype} for dtype in ("float16", "bfloat16", "float64")}
EPILOGUES = {f"bias, {name}": {"bias": True, "activation": name} for name in ("relu", "hardswish", "silu")}


def measure_slowdowns(op: Any, changes: Sequence[dict[str, Any]]) -> list[float]:
    ops = [op, *(replace(op, **change) for change in changes)]
    rounds = time_alternately([partial(tvmconv.build(variant), *create_sample_inputs(variant)) for variant in ops])
    baseline_seconds, *variant_seconds = map(min, zip(*rounds, strict=True))
    return [seconds / baseline_seconds for seconds in variant_seconds]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.options", description=__doc__)
    parser.add_argument("layers", nargs="?", type=Path, default=Path(__file__).with_name("networks.csv"))
    parser.add_argument("--every", type=int, default=3, metavar="N", help="only every Nth layer")
    options = parser.parse_args()
    os.environ["TVMCONV_TUNING_LOG"] = "none"
    layers = [layer for layer in read_csv(options.layers) if layer.family in HEADLINE_FAMILIES][:: options.every]
    ratios = defaultdict(list)
    for layer, layout in itertools.product(layers, ["NHWC", "NCHW"]):
        changes = DTYPES if layer.is_pool else DTYPES | EPILOGUES
        measured = measure_slowdowns(create_workload(Case(layer, "forward", layout, 1)), list(changes.values()))
        for name, ratio in zip(changes, measured, strict=True):
            ratios[layer.family, name].append(ratio)
    for (family, name), values in ratios.items():
        print(f"{family:10}{name:16} geometric mean {statistics.geometric_mean(values):.2f}, worst {max(values):.2f}")


if __name__ == "__main__":
    main()
