"""The values that pass between the tuner and its workers, and the timer that every benchmark uses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import tvm

from tvmconv.records.record import FAILED_COST, Knob, Status
from tvmconv.workloads import Operand, Workload

# The knobs of some of a program's stages, by index. The other stages use their defaults.
type StageConfigs = Mapping[int, Mapping[str, Knob]]

# Each repeat calls a function for at least this long.
MIN_REPEAT_MILLISECONDS = 5


class NetworkInterface(NamedTuple):
    """What a network's driver takes, whatever its configs. `time_dtype` is that of the device's `timespec` fields."""

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    arena_bytes: int
    stage_count: int
    time_dtype: str


type Subject = Workload | NetworkInterface


class Candidate(NamedTuple):
    """`files` are object files, or one shared library for a board."""

    files: tuple[bytes, ...]
    # A kernel's target and configs, which determine the layout of its constants.
    target_json: str = ""
    configs: StageConfigs = frozendict()
    # A network's constants.
    constants: bytes = b""


class Measurement(NamedTuple):
    """One candidate's seconds per call in each repeat, or the reason for its failure."""

    costs: Sequence[float] = (FAILED_COST,)
    status: Status = Status.OK
    error: str = ""
    # The limit that was exceeded, if `status` is a timeout.
    timeout: float = 0
    # A network's seconds by repeat and stage.
    stage_costs: Sequence[Sequence[float]] = ()


class Benchmark(Protocol):
    """Loaded candidates, with their arguments on a device."""

    def run(self, repeat_count: int) -> list[Measurement]: ...


def create_timer(module: Any, device: Any, arguments: Sequence[Any]) -> Callable[[], float]:
    """Return a function that measures the seconds per call of the module's "main" on `device`."""
    # A module linked in memory is not a tvm.runtime.Module, but has all that the evaluator needs.
    evaluator = tvm.runtime.Module.time_evaluator(module, "main", device, 1, min_repeat_ms=MIN_REPEAT_MILLISECONDS)
    return lambda: evaluator(*arguments).mean


def interleave_items[Item](items: Sequence[Item], repeat_count: int) -> Iterator[Item]:
    """Yield `items` forward and backward in turn, so that background load affects their timings equally."""
    for repeat in range(repeat_count):
        yield from reversed(items) if repeat % 2 else items
