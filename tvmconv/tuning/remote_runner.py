"""Measures on the boards that are registered with TVM's RPC tracker. They need TVM, but no compiler."""

import contextlib
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tvm.support.popen_pool import PopenWorker
from tvm.target import Target

from tvmconv.records import logs
from tvmconv.records.record import Status
from tvmconv.runtime import objects
from tvmconv.toolchain.c_compiler import Toolchain
from tvmconv.tuning import session
from tvmconv.tuning.board_cpu import BoardCpuChecker
from tvmconv.tuning.measurement import Candidate, Measurement, Subject
from tvmconv.tuning.runner import Runner
from tvmconv.tuning.tracker import RESPONSE_TIMEOUT, Reservation, TrackerClient
from tvmconv.tuning.workers import call_in_worker, summarize_error

# In seconds: for a board that another client is using, and for a board to start a session, which imports TVM.
QUEUE_TIMEOUT, SESSION_START_TIMEOUT = 600, 300
# A crash or a timeout may be the board's fault, not the candidate's.
MEASURE_ATTEMPT_COUNT = 2
CONNECT_ATTEMPT_COUNT = 3

_WATCHDOG_SOURCE = Path(__file__).with_name("watchdog.c")


class RemoteRunner(Runner):
    """Each measuring worker keeps a session on one board. Boards may join or disconnect during a run."""

    def __init__(
        self, target: Target, threads: int | None, timeout: float, tracker: str, key: str, cc: str | None
    ) -> None:
        super().__init__(target, threads or 0, timeout)
        self._tracker, self._key, self._cc = TrackerClient(tracker), key, cc
        self._cpu_checker = BoardCpuChecker(target)
        self._board_count = 0
        board_count = self.count_devices()
        self._bindings = objects.compile_ir(["bindings.ll"], target)
        self._runtime = self._link_library([objects.compile_ir([*objects.CORE, "board.ll"], target)], _WATCHDOG_SOURCE)
        # Connect to every board at once, so that a wrong CPU is reported before any trial.
        cpu_counts: dict[int, int] = {}
        try:
            self._measure_pool.run_jobs(
                lambda worker, _: self._open_session(worker), range(board_count), cpu_counts.__setitem__, board_count
            )
        except BaseException:
            self.close()
            raise
        self.threads = threads or min(cpu_counts.values())

    def count_devices(self) -> int:
        previous_count, self._board_count = self._board_count, self._count_registered_boards()
        if self._board_count < previous_count:
            logs.emit_warning(f"a board disconnected; continuing with {self._board_count} of {previous_count}")
        return self._board_count

    def _count_registered_boards(self) -> int:
        if self._key not in (keys := self._tracker.list_keys()):
            other_keys = ", ".join(map(repr, sorted(set(keys)))) or "none"
            hint = "; the same command resumes the run" if self._board_count else ""
            raise ConnectionError(
                f"the tracker at {self._tracker.address} has no board with the key {self._key!r} "
                f"(it has {other_keys}){hint}"
            )
        return keys.count(self._key)

    def _link_library(self, object_codes: Sequence[bytes], *c_sources: Path) -> bytes:
        with tempfile.TemporaryDirectory(prefix="tvmconv-") as directory:
            toolchain = Toolchain.find(self.target, self._cc, Path(directory))
            files = [toolchain.write(f"{index}.o", code) for index, code in enumerate(object_codes)]
            toolchain.link("library.so", [*files, *map(str, c_sources)], "-shared", "-fPIC")
            return Path(directory, "library.so").read_bytes()

    def _reserve_board(self) -> Reservation:
        deadline = time.monotonic() + QUEUE_TIMEOUT

        def on_wait() -> None:
            self._count_registered_boards()
            if self._measure_pool.cancelled.is_set() or time.monotonic() > deadline:
                raise ConnectionError(
                    f"no board with the key {self._key!r} at {self._tracker.address} was free within {QUEUE_TIMEOUT} s"
                )
            self._close_idle_sessions()

        return self._tracker.reserve_board(self._key, on_wait)

    def _close_idle_sessions(self) -> None:
        """The only remaining board may be held by a worker that has no job."""
        with self._measure_pool.borrow_idle_workers() as workers:
            for worker in filter(PopenWorker.is_alive, workers):
                with contextlib.suppress(OSError):
                    call_in_worker(worker, session.close_session, timeout=RESPONSE_TIMEOUT)

    def _open_session(self, worker: PopenWorker) -> int:
        """Connect `worker` to a board with the target's CPU, and return the board's CPU count."""
        for _ in range(CONNECT_ATTEMPT_COUNT):
            # This also starts the worker, which must come first: a reservation expires within seconds.
            call_in_worker(worker, session.close_session)
            reservation = self._reserve_board()
            board_name = f"the board at {reservation.host!r}, port {reservation.port!r}, with the key {self._key!r}"
            try:
                cpu = call_in_worker(worker, session.open_session, reservation, timeout=SESSION_START_TIMEOUT)
                self._cpu_checker.check_cpu(cpu, board_name)
                return call_in_worker(worker, session.load_runtime, self._runtime, timeout=self._setup_timeout)
            except (OSError, RuntimeError) as error:
                reason = summarize_error(error)
                if self._measure_pool.cancelled.is_set():
                    break
        raise ConnectionError(f"cannot run code for {self.target.attrs['mcpu']} on {board_name}: {reason}")

    def _acquire_device(self, worker: PopenWorker) -> None:
        try:
            if call_in_worker(worker, session.renew_session, timeout=RESPONSE_TIMEOUT):
                return
        except TimeoutError:  # The board lost power or its network. The timeout has ended the worker.
            pass
        self._open_session(worker)

    def link_candidate(self, candidate: Candidate) -> Candidate:
        return candidate._replace(files=(self._link_library([self._bindings, *candidate.files]),))

    def _measure_binaries(
        self, worker: PopenWorker, op: Subject, binaries: Sequence[Candidate], repeat_count: int
    ) -> list[Measurement]:
        for _ in range(MEASURE_ATTEMPT_COUNT):
            measurements = super()._measure_binaries(worker, op, binaries, repeat_count)
            if measurements[0].status not in (Status.CRASH, Status.TIMEOUT) or self._measure_pool.cancelled.is_set():
                break
        return measurements

    def _load_and_measure(
        self, worker: PopenWorker, op: Subject, binaries: Sequence[Candidate], repeat_count: int, timeout: float
    ) -> list[Measurement]:
        # The board's watchdog enforces the timeouts. The worker's longer ones detect a board that stops responding.
        load_arguments = op, binaries, self.threads, self._setup_timeout
        call_in_worker(worker, session.load_candidates, *load_arguments, timeout=self._setup_timeout + RESPONSE_TIMEOUT)
        return call_in_worker(
            worker, session.measure_candidates, repeat_count, timeout, timeout=timeout + RESPONSE_TIMEOUT
        )
