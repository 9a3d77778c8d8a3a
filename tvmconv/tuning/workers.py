"""A pool of TVM's worker processes, in which a candidate may crash or hang without ending the run."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from typing import Any

from tvm.support.popen_pool import PopenWorker

from tvmconv.runtime.affinity import find_worker_cpus
from tvmconv.terminal import escape_control_characters


def call_in_worker[Value](
    worker: PopenWorker, function: Callable[..., Value], *arguments: Any, timeout: float | None = None
) -> Value:
    """`timeout` excludes the start of the process and the import of the modules of `function` and `arguments`.

    After a crash (`ChildProcessError`) or a timeout (`TimeoutError`), the next call starts a new process.
    """
    worker.send(function, arguments, timeout=timeout)
    return worker.recv()


def summarize_error(error: BaseException) -> str:
    """Return the last line of `error`, since a worker's exception contains its whole traceback."""
    return escape_control_characters((str(error).strip() or type(error).__name__).splitlines()[-1])


def _initialize_worker(module_path: list[str], cpus: set[int]) -> None:
    """Let the worker import the module that defines a user's workload, and run on all of `cpus`."""
    sys.path[:] = module_path
    os.sched_setaffinity(0, cpus)


class WorkerPool:
    """Unlike TVM's executor, this gives a job one worker for several calls, each with its own timeout."""

    def __init__(self) -> None:
        self._idle_workers: queue.LifoQueue[PopenWorker] = queue.LifoQueue()
        # Under OMP_PROC_BIND, XGBoost's libgomp binds this thread to one CPU, and a worker would inherit that.
        self.cpus = find_worker_cpus() or os.sched_getaffinity(0)
        # Tells waiting jobs to stop.
        self.cancelled = threading.Event()

    def run_jobs[Item, Value](
        self,
        job: Callable[[PopenWorker, Item], Value],
        items: Sequence[Item],
        on_result: Callable[[Item, Value], None],
        worker_count: int,
    ) -> None:
        """`on_result` runs in the calling thread, so a worker ended by Ctrl-C is never recorded as a failed trial."""
        for _ in range(worker_count - self._idle_workers.qsize()):
            self._idle_workers.put(PopenWorker(_initialize_worker, (sys.path, self.cpus)))
        executor = ThreadPoolExecutor(worker_count)
        try:
            futures = {executor.submit(self._run_with_worker, job, item): item for item in items}
            for future in as_completed(futures):
                on_result(futures[future], future.result())
        except BaseException:
            self.cancelled.set()
            raise
        finally:
            executor.shutdown(cancel_futures=True)

    def run_job[Value](self, job: Callable[[PopenWorker], Value]) -> Value:
        values: list[Value] = []
        self.run_jobs(lambda worker, _: job(worker), [None], lambda _, value: values.append(value), 1)
        return values[0]

    def _run_with_worker[Item, Value](self, job: Callable[[PopenWorker, Item], Value], item: Item) -> Value:
        worker = self._idle_workers.get()
        try:
            return job(worker, item)
        finally:
            self._idle_workers.put(worker)

    @contextmanager
    def borrow_idle_workers(self) -> Iterator[list[PopenWorker]]:
        """Yield the workers that have no job. No job receives them until the block ends."""
        workers = []
        with suppress(queue.Empty):
            while True:
                workers.append(self._idle_workers.get_nowait())
        try:
            yield workers
        finally:
            for worker in reversed(workers):
                self._idle_workers.put(worker)

    def close(self) -> None:
        with self.borrow_idle_workers() as workers:
            for worker in workers:
                worker.kill()
