"""The share of many threads' time that the default tasks would fill at batch 1. Nothing is timed.

A forward layer counts only if it gives each thread over MIN_THREAD_CYCLES. A network's share covers all its
convolutions and pools, weighted by their estimated cycles.
"""

import argparse
import itertools
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.layers import HEADLINE_FAMILIES, read_csv
from benchmarks.workloads import create_workload
from tvmconv.compiler.models import Model
from tvmconv.compiler.network_plan import NetworkPlan
from tvmconv.schedules import Machine
from tvmconv.schedules.ir.builder import PARALLEL_CYCLES
from tvmconv.schedules.microkernels.tasks import estimate_image_cycles
from tvmconv.schedules.templates.window import WindowPlan
from tvmconv.toolchain.targets import resolve_target

THREAD_COUNTS = (4, 16, 64)
# About the cost of starting and joining a thread's work.
MIN_THREAD_CYCLES = 3000


def estimate_load_balance(plan: WindowPlan, thread_count: int) -> float:
    """Return the mean of the threads' outputs over the maximum, for one image."""
    grid = plan.grid
    bands, strips = ([part.size] * (part.count - 1) + [part.min_size] for part in (grid.rows, grid.columns))
    chunk_count = grid.channels.chunk_count
    inner_count = plan.tasks_per_band // len(strips)
    sizes = [band * strip for band, strip, _ in itertools.product(bands, strips, range(inner_count))]
    sizes *= chunk_count // inner_count
    row_count = grid.region_count // grid.rows.count * grid.rows.axis.outputs
    step = -(-row_count // thread_count)
    bounds = [
        grid.rows.find_nearest_task(min(thread * step, row_count), plan.tasks_per_band)
        for thread in range(thread_count + 1)
    ]
    return sum(sizes) / thread_count / max(sum(sizes[first:stop]) for first, stop in itertools.pairwise(bounds))


def estimate_network_balances(path: Path, machine: Machine) -> list[float]:
    model = Model.read(path)
    network = NetworkPlan.create(model.import_graph([info.shape for info in model.resolve_inputs(None)]))
    programs = (network.get_workload(stage).create_program(machine) for stage in network.stages)
    plans = [plan for p in programs if isinstance(plan := p.primary_scheduler.create_plan({}), WindowPlan)]
    cycles = [estimate_image_cycles(plan.stage.geometry, machine) for plan in plans]

    def estimate_duration(plan: WindowPlan, work: int, thread_count: int) -> float:
        return work / (thread_count * estimate_load_balance(plan, thread_count) if work > PARALLEL_CYCLES else 1)

    return [
        sum(cycles) / count / sum(map(estimate_duration, plans, cycles, itertools.repeat(count)))
        for count in THREAD_COUNTS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load_balance", description=__doc__)
    parser.add_argument("layers", nargs="?", type=Path, default=Path(__file__).with_name("networks.csv"))
    parser.add_argument("--models", nargs="+", type=Path, default=[], help="networks with fixed shapes")
    parser.add_argument("--target", default="host")
    parser.add_argument("--verbose", action="store_true", help="print each layer")
    options = parser.parse_args()
    machine, shares = Machine.from_target(resolve_target(options.target)), defaultdict(list)
    for path in options.models:
        balances = zip(THREAD_COUNTS, estimate_network_balances(path, machine), strict=True)
        print(path.name, *(f"{count} threads: {balance:.0%}" for count, balance in balances), sep=", ")
    layers = [layer for layer in read_csv(options.layers) if layer.family in HEADLINE_FAMILIES]
    for layout, layer in itertools.product(["NHWC", "NCHW"], layers):
        scheduler = create_workload(Case(layer, "forward", layout, 1)).create_program(machine).primary_scheduler
        if not isinstance(plan := scheduler.create_plan({}), WindowPlan):
            continue
        cycles = estimate_image_cycles(plan.stage.geometry, machine)
        balances = {n: estimate_load_balance(plan, n) for n in THREAD_COUNTS if cycles > n * MIN_THREAD_CYCLES}
        for thread_count, balance in balances.items():
            shares[layout, thread_count].append(balance)
        if options.verbose:
            print(layout, layer, *(f"{balance:.0%}" for balance in balances.values()), *vars(plan.knobs).values())
    for (layout, thread_count), values in sorted(shares.items()):
        mean, worst = statistics.mean(values), min(values)
        print(f"{layout}, {thread_count} threads: mean {mean:.0%}, worst {worst:.0%}, over {len(values)} layers")


if __name__ == "__main__":
    main()
