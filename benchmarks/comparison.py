"""Times libraries alternately. Idle thread pools spin, so each library's process is stopped while another is timed."""

import os
import signal
import subprocess
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from benchmarks.cases import Arrays, Case

OURS = "ours"
# Another checkout of tvmconv.
BASELINE = "baseline"
# tvmconv with its weights packed ahead of time.
BOUND = "ours_bound"
# A network as an exported C library.
EXPORTED = "ours_export"
# A peer that is this many times slower than the fastest peer is excluded from the remaining rounds.
EXCLUSION_RATIO = 3


class LibraryError(Exception):
    """A library does not support a case, returned a wrong result or crashed."""


def is_peer(name: str) -> bool:
    return name not in (OURS, BASELINE, BOUND, EXPORTED)


class LibraryProcess:
    """A worker process that runs one module of `benchmarks.libraries`, with tvmconv from `checkout` if given."""

    def __init__(self, name: str, python: str, threads: int, verbose: bool, checkout: Path | None = None) -> None:
        self.name, self.python, self.threads, self.verbose, self.checkout = name, python, threads, verbose, checkout
        self._start_process()

    def _start_process(self) -> None:
        self.connection, worker_connection = Pipe()
        module = OURS if self.name == BASELINE else self.name
        with worker_connection:
            self.process = subprocess.Popen(
                [self.python, "-m", "benchmarks.worker", module, str(worker_connection.fileno())],
                cwd=Path(__file__).parent.parent,
                pass_fds=[worker_connection.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=None if self.verbose else subprocess.DEVNULL,
                process_group=0,  # If the parent is killed, the kernel sends SIGHUP to a stopped, orphaned group.
            )
        self.version = self.call("start", self.threads, self.checkout and str(self.checkout))

    def send(self, method: str, *arguments: Any) -> None:
        if self.process.poll() is not None:
            self._start_process()
        self.process.send_signal(signal.SIGCONT)
        self.connection.send((method, arguments))

    def receive(self) -> Any:
        try:
            value, error = self.connection.recv()
        except EOFError:
            raise LibraryError(f"crashed with status {self.process.wait()}") from None
        self.process.send_signal(signal.SIGSTOP)
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if error:
            raise LibraryError(error)
        return value

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def time_libraries(
    libraries: list[LibraryProcess], case: Case, data: Arrays, seconds: float, round_count: int
) -> tuple[dict[str, float], dict[str, str]]:
    """Return each library's seconds per call in its fastest round, and the error of each library that failed."""
    times: dict[str, float] = {}
    failures: dict[str, str] = {}
    for library in libraries:
        library.send("prepare_call", case, data)
    for library in libraries:
        try:
            library.receive()
        except LibraryError as error:
            failures[library.name] = str(error)

    for _ in range(round_count):
        cutoff = EXCLUSION_RATIO * min((time for name, time in times.items() if is_peer(name)), default=float("inf"))
        excluded = failures.keys() | {name for name, time in times.items() if is_peer(name) and time >= cutoff}
        remaining = [library for library in libraries if library.name not in excluded]
        for library in remaining:
            try:
                time = library.call("measure_seconds", seconds / round_count / len(remaining))
                times[library.name] = min(time, times.get(library.name, time))
            except LibraryError as error:
                failures[library.name] = str(error)
    return {name: time for name, time in times.items() if name not in failures}, failures
