"""Times variants of a whole network, and each stage inside it, on this machine or on a board."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm

from tvmconv.tuning.measurement import Candidate, Measurement, NetworkInterface, create_timer, interleave_items
from tvmconv.tuning.sample_data import create_array


class NetworkBenchmark:
    def __init__(
        self, network: NetworkInterface, candidates: Sequence[Candidate], modules: Sequence[Any], device: Any
    ) -> None:
        self._time_dtype, rng = network.time_dtype, np.random.default_rng(0)
        self._timestamps = tvm.runtime.tensor(np.zeros((network.stage_count + 1, 2), "int64"), device)
        arrays = [np.zeros(network.arena_bytes, "uint8")]
        arrays += [create_array(operand, rng) for operand in network.inputs + network.outputs]
        shared_arguments = [tvm.runtime.tensor(array, device) for array in arrays]
        constants = [
            tvm.runtime.tensor(np.frombuffer(candidate.constants, "uint8"), device) for candidate in candidates
        ]
        self._timers = [
            create_timer(module, device, [self._timestamps, tensor, *shared_arguments])
            for module, tensor in zip(modules, constants, strict=True)
        ]

    def run(self, repeat_count: int) -> list[Measurement]:
        """The stages' times are those of the last call in each repeat."""
        costs: list[list[float]] = [[] for _ in self._timers]
        stage_costs: list[list[list[float]]] = [[] for _ in self._timers]
        for index in interleave_items(range(len(self._timers)), repeat_count):
            costs[index].append(self._timers[index]())
            timespecs = self._timestamps.numpy().view(self._time_dtype)[:, :2]
            # A coarse clock may not advance during a short stage, but a cost must be positive.
            stage_costs[index].append((np.diff(timespecs @ [10**9, 1]).clip(1) / 1e9).tolist())
        return [Measurement(total, stage_costs=stages) for total, stages in zip(costs, stage_costs, strict=True)]
