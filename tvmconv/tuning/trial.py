"""The functions that run in a worker process: compiling a candidate, and checking and timing it on a device."""

import json
from collections.abc import Sequence
from typing import Any

import tvm
from tvm.target import Target

from tvmconv import runtime
from tvmconv.runtime import objects
from tvmconv.tuning.kernel_benchmark import KernelBenchmark, create_program, create_test_data
from tvmconv.tuning.measurement import Benchmark, Candidate, Measurement, NetworkInterface, StageConfigs, Subject
from tvmconv.tuning.network_benchmark import NetworkBenchmark
from tvmconv.workloads import Workload


def compile_candidate(op: Workload, target_json: str, configs: StageConfigs) -> Candidate:
    module = create_program(op, target_json).build(configs, Target(json.loads(target_json)))
    return Candidate((objects.get_object_code(module),), target_json, configs)


def prepare_reference(op: Subject) -> None:
    """Compute the expected outputs in advance, so that this does not count against a candidate's timeout."""
    if isinstance(op, Workload):
        create_test_data(op)


def create_benchmark(
    op: Subject, candidates: Sequence[Candidate], modules: Sequence[Any], device: Any, is_local: bool = False
) -> Benchmark:
    if isinstance(op, NetworkInterface):
        return NetworkBenchmark(op, candidates, modules, device)
    return KernelBenchmark(op, candidates, modules, device, is_local)


# Passes a benchmark from `load_candidates` to `measure_candidates`, which have separate timeouts.
_loaded_benchmarks: list[Benchmark] = []


def load_candidates(op: Subject, candidates: Sequence[Candidate], threads: int) -> None:
    """Candidates use the same thread pool as a built kernel, but bypass the disk cache."""
    runtime.set_num_threads(threads)
    modules = [runtime.link_kernel(candidate.files) for candidate in candidates]
    _loaded_benchmarks[:] = [create_benchmark(op, candidates, modules, tvm.cpu(), is_local=True)]


def measure_candidates(repeat_count: int) -> list[Measurement]:
    return _loaded_benchmarks.pop().run(repeat_count)
