"""Writes this CPU's file in tuning_logs/. Run it on an idle machine, with the `tune` extra:

    python -m benchmarks.shipped_logs [--layers FILE]

Every trial goes to --log, so the same command resumes. The shipped file receives only the best records. It keeps
those of other layers, unless their template has changed.
"""

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

import tvmconv
from benchmarks.cases import Case
from benchmarks.layers import read_csv
from benchmarks.worker import time_alternately
from benchmarks.workloads import create_workload
from tvmconv.records import logs
from tvmconv.records.record import get_cpu_key
from tvmconv.toolchain.targets import resolve_target
from tvmconv.tuning import report
from tvmconv.tuning.options import Result
from tvmconv.tuning.search import DEFAULT_INDEX
from tvmconv.verification.checking import create_sample_inputs
from tvmconv.workloads import from_description

# The speedup over the default that a selected config must reproduce, by batch size.
MIN_SPEEDUPS = {1: 1.02, 8: 0.97}


def list_shipped_layers() -> Iterator[tvmconv.Workload]:
    """Yield the layers of every CPU's file, including those of the stale records that `logs.read_records` skips."""
    for path in sorted(logs.SHIPPED_DIRECTORY.glob("*.log")):
        for line in path.read_text().splitlines():
            _, task, _, keywords = json.loads(line)["input"]
            yield from_description(task, keywords)


def read_file_layers(path: Path) -> Iterator[tvmconv.Workload]:
    if path.suffix != ".csv":
        yield from tvmconv.layers.read_layers(path, batch=1).values()
        return
    for layer, layout in itertools.product(read_csv(path), ["NHWC", "NCHW"]):
        if layer.family != "dense":
            yield create_workload(Case(layer, "forward", layout, 1))


def measure_speedup(op: tvmconv.Workload, configs: Sequence[Mapping[str, Any] | None]) -> float:
    """Return the speedup of `configs` over the default, on arrays that NumPy allocated."""
    inputs = create_sample_inputs(op)
    calls = [partial(tvmconv.build(op, config=config), *inputs) for config in (None, configs)]
    return statistics.median(default / tuned for default, tuned in time_alternately(calls))


def confirm_selection(result: Result) -> None:
    """A shipped record applies to every batch size, so select the defaults again if the tuned kernel may be slower."""
    default_trials = [trial for trial in result.trials if trial.index == DEFAULT_INDEX]
    default_configs = [dict(trial.knobs) for trial in default_trials]
    if all(config is None or config in default_configs for config in result.configs):
        return
    speedups = ((measure_speedup(result.op.with_batch(batch), result.configs), batch) for batch in MIN_SPEEDUPS)
    if any(speedup < MIN_SPEEDUPS[batch] for speedup, batch in speedups):
        for trial in default_trials:
            selection = replace(trial, is_selected=True, default_cost=trial.seconds, timestamp=time.time())
            logs.append_record(result.log, selection)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=Path, help="a layers file, or a CSV file; default: those shipped for any CPU")
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--log", type=Path, default=Path("build/shipped_trials.log"))
    options = parser.parse_args()
    os.environ["TVMCONV_TUNING_LOG"] = "none"
    layers = read_file_layers(options.layers) if options.layers else list_shipped_layers()
    results = tvmconv.tune(list(dict.fromkeys(layers)), options.log, options.trials)
    Console(width=140).print(report.create_table(results))
    for result in results:
        confirm_selection(result)
    output_path = logs.SHIPPED_DIRECTORY / logs.get_file_name(get_cpu_key(resolve_target("host")))
    print(f"{output_path}: {logs.write_best_records([options.log], output_path, prune=True)} records")


if __name__ == "__main__":
    main()
