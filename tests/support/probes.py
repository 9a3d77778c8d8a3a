"""Small kernels that expose the behaviour of the runtime, and functions that run a scenario in a subprocess."""

import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import numpy as np
import tvm
from tvm import s_tir, te, tirx

from tvmconv import runtime
from tvmconv.runtime import native
from tvmconv.runtime.lock import LOCK

TIMEOUT = 120  # Only a hang takes this long.


def build_rows(x, y, staged=None):
    """Builds y with its rows in parallel, and a row of `staged` in each thread's scratch memory."""
    schedule = s_tir.Schedule(te.create_prim_func([x, y]))
    row = schedule.get_loops(schedule.get_sblock(y.op.name))[0]
    if staged is not None:
        schedule.compute_at(schedule.get_sblock(staged.op.name), row)
    schedule.parallel(row)
    return tirx.build(schedule.mod, {"kind": "llvm"})


def build_mirror_module():
    """Doubles and reverses rows of any size, through scratch memory."""
    rows, width = tirx.Var("rows", "int64"), tirx.Var("width", "int64")
    x = te.placeholder((rows, width), "int32", name="x")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="doubled")
    return build_rows(x, te.compute(x.shape, lambda i, j: doubled[i, width - 1 - j], name="y"), doubled)


def load_mirror(threads="shared"):
    return runtime.load_kernel(f"mirror {runtime.get_source_digest()}", build_mirror_module, threads)


def call_kernel(function, x, dtype=None):
    y = tvm.runtime.empty(x.shape, dtype or x.dtype.name)
    function(tvm.runtime.tensor(x), y)
    return y.numpy()


def check_mirror(function, rows=37, width=500, seed=0):
    x = np.random.default_rng(seed).integers(-1000, 1000, (rows, width), dtype="int32")
    np.testing.assert_array_equal(call_kernel(function, x), 2 * x[:, ::-1])


def load_query_kernel(c_function, threads="shared"):
    """A kernel whose row i sleeps x[i] microseconds, then stores what `c_function()` returns on its thread."""

    def build_module():
        x = te.placeholder((tirx.Var("rows", "int64"),), "int32", name="x")

        def query(i):
            return tirx.call_extern("int32", "usleep", x[i]) + tirx.call_extern("int32", c_function)

        return build_rows(x, te.compute(x.shape, query, name="y"))

    return runtime.load_kernel(f"query {c_function} {runtime.get_source_digest()}", build_module, threads)


def query_threads(c_function, threads="shared"):
    """The distinct results of `c_function()` on the threads that run one call."""
    return set(call_kernel(load_query_kernel(c_function, threads), np.full(12, 2000, "int32")).tolist())


def collect_thread_ids(expected, threads="shared"):
    """The ids of the threads that run one call. Retries, since the caller steals the tasks of late workers."""
    for _ in range(100):
        ids = query_threads("gettid", threads)
        if len(ids) >= expected:
            break
    return ids


def list_thread_ids():
    return {int(name) for name in os.listdir("/proc/self/task")}


def run_in_child(action):
    """Runs `action` in a forked child and returns its exit code."""
    child = os.fork()
    if child == 0:
        signal.alarm(TIMEOUT)
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def start_script(script, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=inherited | {name: str(value) for name, value in environment.items()},
        cwd=Path(__file__).parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_exit(process, expected_code=0):
    try:
        output = process.communicate(timeout=TIMEOUT)[0]
    finally:
        process.kill()
    assert process.returncode == expected_code, output


def run_script(script, **environment):
    wait_for_exit(start_script(script, **environment))


def read_cpu_quota(root=""):
    """The runtime's cgroup quota in CPUs, with /proc and /sys under `root`."""
    with LOCK:
        address = native.load_exports().read_cpu_quota
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(address)(os.fsencode(root))
