"""`tvmconv.compile`, untuned, on ordinary arrays. Every call allocates its results."""

from functools import partial
from time import perf_counter
from typing import Any

import tvmconv
from benchmarks.libraries import PreparedCall
from benchmarks.libraries.ours import initialize_library as initialize_library
from benchmarks.network_case import NetworkCase
from tvmconv.compiler.profile import count_required_flops


def measure_compilation(case: NetworkCase) -> dict[str, float]:
    start = perf_counter()
    network = tvmconv.compile(case.path, case.shapes)
    seconds = perf_counter() - start
    return {
        "seconds": seconds,
        "flops": sum(count_required_flops(stage.workload) for stage in network.stages),
        **{name: getattr(network, name) for name in ("arena_bytes", "peak_live_bytes")},
    }


def prepare_call(case: NetworkCase, data: dict[str, Any], threads: int) -> PreparedCall:
    network = tvmconv.compile(case.path, case.shapes)
    return PreparedCall(partial(network, *data["inputs"]), lambda y: y if isinstance(y, tuple) else [y])
