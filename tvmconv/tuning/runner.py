"""Compiles candidates in parallel, and measures them on this machine."""

from collections.abc import Callable, Mapping, Sequence

from tvm.support.popen_pool import PopenWorker
from tvm.target import Target

from tvmconv.records.record import Record, Status
from tvmconv.tuning import trial
from tvmconv.tuning.measurement import Candidate, Measurement, StageConfigs, Subject
from tvmconv.tuning.workers import WorkerPool, call_in_worker, summarize_error
from tvmconv.workloads import Workload

TRIAL_REPEAT_COUNT = 3
# In seconds, for compiling a candidate and for loading it with its inputs. A longer `timeout` raises it.
MIN_SETUP_TIMEOUT = 60
# Each process loads TVM, and more would only lengthen the rounds between fits of the model.
MAX_COMPILER_COUNT = 8


class Runner:
    """Compilation and measurement alternate, so that no compiler disturbs a timing."""

    def __init__(self, target: Target, threads: int, timeout: float) -> None:
        self.target, self.threads, self._timeout = target, threads, timeout
        self._setup_timeout = max(timeout, MIN_SETUP_TIMEOUT)
        self._compile_pool, self._measure_pool = WorkerPool(), WorkerPool()

    def count_devices(self) -> int:
        return 1

    def close(self) -> None:
        self._compile_pool.close()
        self._measure_pool.close()

    def should_retry(self, record: Record) -> bool:
        """Return whether the trial of `record` exceeded a shorter timeout than this runner's."""
        timeouts: dict[int, float] = {Status.TIMEOUT: self._timeout, Status.COMPILE_TIMEOUT: self._setup_timeout}
        return record.status in timeouts and record.timeout < timeouts[record.status]

    def link_candidate(self, candidate: Candidate) -> Candidate:
        """Convert the object files of `candidate` to what the device loads. This machine links them in memory."""
        return candidate

    def compile_candidates(
        self, op: Workload, candidates: Mapping[int, StageConfigs]
    ) -> dict[int, Candidate | Measurement]:
        """Return each candidate's binary, or its failure."""

        def compile_or_fail(worker: PopenWorker, index: int) -> Candidate | Measurement:
            try:
                return self._compile_candidate(worker, op, candidates[index])
            except TimeoutError:
                return _describe_timeout(Status.COMPILE_TIMEOUT, "compilation", self._setup_timeout)
            except Exception as error:
                return Measurement(status=Status.COMPILE_ERROR, error=summarize_error(error))

        binaries: dict[int, Candidate | Measurement] = {}
        worker_count = min(len(self._compile_pool.cpus), MAX_COMPILER_COUNT)
        self._compile_pool.run_jobs(compile_or_fail, list(candidates), binaries.__setitem__, worker_count)
        return binaries

    def run_trials(
        self,
        op: Workload,
        binaries: Mapping[int, Candidate | Measurement],
        on_result: Callable[[int, Measurement], None],
    ) -> None:
        """Measure each candidate separately, and call `on_result` as it finishes."""

        def run_trial(worker: PopenWorker, index: int) -> Measurement:
            if isinstance(binary := binaries[index], Measurement):
                return binary
            return self._measure_binaries(worker, op, [binary], TRIAL_REPEAT_COUNT)[0]

        self._measure_pool.run_jobs(run_trial, list(binaries), on_result, self.count_devices())

    def measure_interleaved(self, op: Subject, binaries: Sequence[Candidate], repeat_count: int) -> list[Measurement]:
        """Time the candidates interleaved on one device. If one crashes or hangs, they all fail."""
        return self._measure_pool.run_job(lambda worker: self._measure_binaries(worker, op, binaries, repeat_count))

    def _compile_candidate(self, worker: PopenWorker, op: Workload, configs: StageConfigs) -> Candidate:
        arguments = op, str(self.target), configs
        return self.link_candidate(
            call_in_worker(worker, trial.compile_candidate, *arguments, timeout=self._setup_timeout)
        )

    def _measure_binaries(
        self, worker: PopenWorker, op: Subject, binaries: Sequence[Candidate], repeat_count: int
    ) -> list[Measurement]:
        call_in_worker(worker, trial.prepare_reference, op)
        self._acquire_device(worker)
        timeout = self._timeout * (len(binaries) * repeat_count / TRIAL_REPEAT_COUNT)
        try:
            measurements = self._load_and_measure(worker, op, binaries, repeat_count, timeout)
        except TimeoutError:
            measurements = [_describe_timeout(Status.TIMEOUT, "the measurement", timeout)] * len(binaries)
        except Exception as error:
            measurements = [Measurement(status=Status.CRASH, error=summarize_error(error))] * len(binaries)
        if any(measurement.status != Status.OK for measurement in measurements):
            worker.kill()  # A faulty kernel may have corrupted the process that ran it.
        return measurements

    def _acquire_device(self, worker: PopenWorker) -> None:
        """Give `worker` a device to measure on. This machine is always available."""

    def _load_and_measure(
        self, worker: PopenWorker, op: Subject, binaries: Sequence[Candidate], repeat_count: int, timeout: float
    ) -> list[Measurement]:
        call_in_worker(worker, trial.load_candidates, op, binaries, self.threads, timeout=self._setup_timeout)
        return call_in_worker(worker, trial.measure_candidates, repeat_count, timeout=timeout)


def _describe_timeout(status: Status, activity: str, timeout: float) -> Measurement:
    return Measurement(status=status, error=f"{activity} exceeded the timeout of {timeout:g} s", timeout=timeout)
