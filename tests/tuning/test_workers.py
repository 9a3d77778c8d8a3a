"""The tuner with real worker processes, on layers that compile quickly."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
from typer.testing import CliRunner

from tvmconv import MaxPool2d, build, tune
from tvmconv.cli import app
from tvmconv.records import logs
from tvmconv.records.record import Status
from tvmconv.tuning import trial
from tvmconv.tuning.measurement import Candidate

LAYERS = '[block]\nop = "conv2d_grad_filter"\ninput = [2, 4, 4, 16]\nfilter = [2, 2, 1, 16]\n'
USER_MODULE = """
from dataclasses import dataclass
from tvm import te
import tvmconv

@dataclass(frozen=True)
class RowCentering(tvmconv.Workload):
    input_shape: tuple

    def apply(self, x):
        k = te.reduce_axis((0, x.shape[1]))
        sums = te.compute(x.shape[:1], lambda i: te.sum(x[i, k], axis=k))
        return (te.compute(x.shape, lambda i, j: x[i, j] - sums[i] / self.input_shape[1]),)
"""


def test_an_interrupted_command_resumes_and_its_log_is_used(tmp_path):
    layers, log, plot = tmp_path / "net.toml", tmp_path / "new" / "a.log", tmp_path / "a.png"
    layers.write_text(LAYERS)
    command = ["tune", str(layers), "--log", str(log), "--trials", "4", "--plot", str(plot)]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    with subprocess.Popen(
        [sys.executable, "-m", "tvmconv", *command],
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
    interrupted_text = log.read_text()
    assert process.returncode == 130
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0 and "speed-up" in result.stdout and "block" in result.stdout
    assert log.read_text().startswith(interrupted_text) and plot.read_bytes().startswith(b"\x89PNG")
    *trials, selection = logs.read_records(log)
    assert len({record.index for record in trials}) == len(trials) == 4
    assert trials[0].index == 0 and {record.status for record in trials} == {Status.OK}
    [row] = json.loads(CliRunner().invoke(app, ["bench", str(layers), "--log", str(log), "--json"]).stdout)
    assert row["tuned"] and row["correct"] and row["config"] == dict(selection.knobs)


def test_failed_candidates_are_recorded_and_the_run_continues(tmp_path, monkeypatch):
    pool = MaxPool2d((2, 6, 6, 16), 2)
    space, timeout = pool.space(), 1
    faulty_candidates = {3: Candidate((b"crash",)), 4: Candidate((b"hang",))}

    # These are pickled by value, and in the workers `trial` has the real functions.
    def compile_candidate(op, target, configs):
        index = space.index(configs[0])
        if index == 1:
            raise RuntimeError("no code\x1b[2J")
        if index == 2:  # The same shapes, but different windows.
            op, configs = MaxPool2d(op.input_shape, 1, stride=2), {}
        return faulty_candidates.get(index) or trial.compile_candidate(op, target, configs)

    def load_candidates(op, binaries, threads):
        if not hasattr(trial, "binaries") and binaries[0] not in faulty_candidates.values():
            time.sleep(1.1 * timeout)  # A slow start must not count against the candidate.
        trial.binaries = binaries
        if binaries[0] not in faulty_candidates.values():
            trial.load_candidates(op, binaries, threads)

    def measure_candidates(repeat_count):
        if trial.binaries == [faulty_candidates[3]]:
            os.kill(os.getpid(), signal.SIGKILL)
        if trial.binaries == [faulty_candidates[4]]:
            ctypes.CDLL(None).pause()
        return trial.measure_candidates(repeat_count)

    for function in compile_candidate, load_candidates, measure_candidates:
        monkeypatch.setattr(trial, function.__name__, function)
    [result] = tune([pool], tmp_path / "a.log", trials=5, search="grid", timeout=timeout)
    expected = [Status.OK, Status.COMPILE_ERROR, Status.WRONG_RESULT, Status.CRASH, Status.TIMEOUT]
    assert [record.status for record in result.trials] == expected
    assert result.trials[1].error.isprintable() and result.trials[4].timeout == timeout
    assert result.config == space[0] and result.seconds == result.default_seconds


def test_workers_get_every_cpu_under_openmp_binding():
    script = """if True:
        import os, xgboost
        from tvmconv.tuning.workers import WorkerPool, call_in_worker
        pool = WorkerPool()
        print(len(pool.run_job(lambda worker: call_in_worker(worker, os.sched_getaffinity, 0))))
        pool.close()
    """
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"OMP_PROC_BIND": "true"})
    assert int(output) == len(os.sched_getaffinity(0))


def test_every_stage_of_a_user_defined_workload_is_tuned(tmp_path, monkeypatch):
    (tmp_path / "user_operators.py").write_text(USER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    from user_operators import RowCentering

    op = RowCentering((4, 64))
    [result] = tune(op, trials=4)
    assert len(result.trials) == 4 and not result.failures
    kernel, x = build(op), np.arange(256, dtype="float32").reshape(4, 64)
    assert [(config.template, config.tuned) for config in kernel.configs] == [
        ("reduction", True),
        ("elementwise", True),
    ]
    assert kernel.configs == result.configs
    np.testing.assert_array_equal(kernel(x), x - x.mean(axis=1, keepdims=True))
