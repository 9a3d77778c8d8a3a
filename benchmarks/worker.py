"""A library's process: `python -m benchmarks.worker NAME FILE_DESCRIPTOR` serves the scoreboard's requests."""

import gc
import importlib
import statistics
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any

from benchmarks.cases import Arrays, Case


def sample_call_times(run: Callable[[], Any], seconds: float) -> list[float]:
    """Return the duration of each call made within `seconds`. There is always at least one."""
    times: list[float] = []
    now = start = perf_counter()
    while not times or now - start < seconds:
        before = now
        run()
        now = perf_counter()
        times.append(now - before)
    return times


def time_alternately(calls: Sequence[Callable[[], Any]], rounds: int = 7, seconds: float = 0.005) -> list[list[float]]:
    """Return, for each round, the median time of each call."""
    return [[statistics.median(sample_call_times(call, seconds)) for call in calls] for _ in range(rounds)]


class Worker:
    def __init__(self, name: str) -> None:
        self.name = name

    def start(self, threads: int, checkout: str | None) -> str:
        if checkout:
            sys.path.insert(0, checkout)
        self.threads = threads
        self.module = importlib.import_module(f"benchmarks.libraries.{self.name}")
        version = str(
            self.module.initialize_library(threads)
        )  # PyTorch's is a subclass that the parent cannot unpickle.
        gc.freeze()
        return version

    def prepare_call(self, case: Case, data: Arrays) -> None:
        expected = data.pop("expected")
        self.call = self.module.prepare_call(case, data, self.threads)
        if not case.matches_expected(self.call.read(self.call.run()), expected):
            raise ArithmeticError("wrong result")

    def measure_seconds(self, seconds: float) -> float:
        """Return the median time of a call, after a warm-up that wakes the threads and refills the caches."""
        warm_up = sample_call_times(self.call.run, seconds / 4)
        return (
            warm_up[0]
            if warm_up[0] > 10 * seconds
            else statistics.median(sample_call_times(self.call.run, seconds * 3 / 4))
        )


def serve_requests(worker: Worker, connection: Connection) -> None:
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(worker, method)(*arguments), None))
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))


if __name__ == "__main__":
    serve_requests(Worker(sys.argv[1]), Connection(int(sys.argv[2])))
