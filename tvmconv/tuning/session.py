"""The functions that run in a worker process to measure on a board. The worker's session serves many trials."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tvm import rpc

from tvmconv.tuning.measurement import Benchmark, Candidate, Measurement, Subject
from tvmconv.tuning.tracker import Reservation
from tvmconv.tuning.trial import create_benchmark

# In seconds. The board ends a session that receives no trial for this long, as its client may be gone.
IDLE_TIMEOUT = 120
# In seconds. An older session is closed before the next trial, so that other clients of the tracker get the board.
MAX_SESSION_AGE = 300


class CpuModel(NamedTuple):
    """A CPU as LLVM identifies it."""

    triple: str
    name: str


class _Session:
    def __init__(self, reservation: Reservation) -> None:
        self.remote = rpc.connect(*reservation)
        self.start_time = time.monotonic()
        self.runtime: Any = None
        self.benchmarks: list[Benchmark] = []
        self._library_ids = itertools.count()

    def load_library(self, library: bytes) -> Any:
        # The dynamic loader would return an earlier library of the same name.
        name = f"library{next(self._library_ids)}.so"
        self.remote.upload(bytearray(library), name)
        return self.remote.load_module(name)

    def set_watchdog(self, timeout: float) -> None:
        # A board's time_t may have 32 bits.
        self.runtime["set_watchdog"](math.ceil(min(timeout, 2**31 - 1) * 1e6))

    @contextmanager
    def enforce_timeout(self, timeout: float) -> Iterator[None]:
        """After `timeout` seconds in the block, the board ends the session and this raises `TimeoutError`."""
        deadline = time.monotonic() + timeout
        try:
            self.set_watchdog(timeout)
            yield
            self.set_watchdog(IDLE_TIMEOUT)
        except RuntimeError:
            if time.monotonic() >= deadline:
                raise TimeoutError from None
            raise


# The worker's open session, if any.
_sessions: list[_Session] = []


def open_session(reservation: Reservation) -> CpuModel | None:
    """Return the board's CPU, or None if its TVM was built without LLVM."""
    _sessions[:] = [session := _Session(reservation)]
    try:
        functions = [session.remote.get_function(f"target.llvm_get_system_{name}") for name in ("triple", "cpu")]
    except AttributeError:
        return None
    return CpuModel(*(str(function()) for function in functions))


def load_runtime(library: bytes) -> int:
    """Load the thread pool and the watchdog, and return the board's CPU count."""
    [session] = _sessions
    session.runtime = session.load_library(library)
    session.set_watchdog(IDLE_TIMEOUT)
    return session.runtime["cpus"]()


def renew_session() -> bool:
    """Return whether the worker has a session that can serve another trial, and close one that cannot."""
    if _sessions and time.monotonic() - _sessions[0].start_time < MAX_SESSION_AGE:
        try:
            _sessions[0].set_watchdog(IDLE_TIMEOUT)
        except RuntimeError:  # The board disconnected, or its watchdog expired.
            pass
        else:
            return True
    close_session()
    return False


def close_session() -> None:
    _sessions.clear()


def load_candidates(op: Subject, candidates: Sequence[Candidate], threads: int, timeout: float) -> None:
    [session] = _sessions
    with session.enforce_timeout(timeout):
        session.runtime["start"](threads)
        modules = [session.load_library(*candidate.files) for candidate in candidates]
        for module in modules:
            module["bind_runtime"](*(session.runtime[name]() for name in ("launch", "alloc", "free")))
        session.benchmarks[:] = [create_benchmark(op, candidates, modules, session.remote.cpu())]


def measure_candidates(repeat_count: int, timeout: float) -> list[Measurement]:
    [session] = _sessions
    with session.enforce_timeout(timeout):
        return session.benchmarks.pop().run(repeat_count)
