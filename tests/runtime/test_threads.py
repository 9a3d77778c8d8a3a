import ctypes
import importlib.util
import itertools
import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import probes
import pytest
import tvm

import tvmconv
from tvmconv import reference, runtime
from tvmconv.runtime import launcher, objects

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


@pytest.fixture(autouse=True)
def use_three_threads():
    before = runtime.get_num_threads()
    runtime.set_num_threads(3)
    yield
    runtime.set_num_threads(before)


def run_on_new_thread(action):
    """A new thread has no OpenMP team, so it uses our pool whatever other tests have done with PyTorch."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(action).result()


def read_thread_status(thread, field):
    lines = Path(f"/proc/self/task/{thread}/status").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


def get_worker_ids(count=3):
    return run_on_new_thread(lambda: probes.collect_thread_ids(count) - {threading.get_native_id()})


def test_the_pool_grows_and_shrinks():
    mirror = probes.load_mirror()
    for count in (1, 4, 2, 6, 1, 3):
        runtime.set_num_threads(np.int64(count))
        assert runtime.get_num_threads() == count
        assert len(probes.collect_thread_ids(count)) == count
        for rows in (0, 1, count, 37):
            probes.check_mirror(mirror, rows)


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (-1, ValueError), (1025, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_an_invalid_count_is_rejected(count, error):
    with pytest.raises(error, match=f"from 1 to 1024, not {count}"):
        runtime.set_num_threads(count)
    assert runtime.get_num_threads() == 3


def test_all_callers_share_one_pool():
    first = get_worker_ids()
    assert len(first) == 2
    assert get_worker_ids() == first


@pytest.mark.parametrize("count", [3, 9])
def test_idle_workers_sleep_and_wake_again(count):
    runtime.set_num_threads(count)
    pool = get_worker_ids(count)
    deadline = time.monotonic() + probes.TIMEOUT
    while any(read_thread_status(worker, "State") != "S" for worker in pool):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert get_worker_ids(count) == pool


def test_workers_use_little_cpu_time_between_infrequent_calls():
    mirror, pool = probes.load_mirror(), get_worker_ids()

    def get_cpu_seconds():
        return sum(int(Path(f"/proc/self/task/{worker}/schedstat").read_text().split()[0]) for worker in pool) / 1e9

    def call_infrequently(call_count):
        for _ in range(call_count):
            probes.check_mirror(mirror, width=8)
            time.sleep(0.01)

    run_on_new_thread(lambda: call_infrequently(10))
    before = get_cpu_seconds()
    run_on_new_thread(lambda: call_infrequently(20))
    assert (get_cpu_seconds() - before) / len(pool) < 0.05 * 20 * 0.01


def test_workers_block_signals():
    for worker in get_worker_ids():
        assert int(read_thread_status(worker, "SigBlk"), 16) >> (signal.SIGINT - 1) & 1
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_six_threads_call_at_once_while_the_count_changes():
    barrier = threading.Barrier(6)

    def call_repeatedly(seed):
        barrier.wait()
        mirror = probes.load_mirror()
        for step in range(150):
            probes.check_mirror(mirror, width=300 + step, seed=seed)
            if seed == 0:
                runtime.set_num_threads(1 + step % 4)

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(call_repeatedly, range(6)))


def test_a_failure_in_any_task_fails_the_launch():
    task_type = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    launch = ctypes.CFUNCTYPE(ctypes.c_int, task_type, ctypes.c_void_p, ctypes.c_int)(
        launcher.get_backend_addresses("shared")[0]
    )
    statuses = [
        launch(task_type(lambda task, *_, failing_task=failing_task: -(task == failing_task)), None, 0)
        for failing_task in range(4)
    ]
    assert statuses == [-1, -1, -1, 0]


def test_scratch_memory_is_aligned_and_null_if_allocation_fails():
    _, allocate_address, free_address = launcher.get_backend_addresses("shared")
    integer = ctypes.c_int
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, integer, integer, ctypes.c_uint64, integer, integer)(allocate_address)
    free = ctypes.CFUNCTYPE(integer, integer, integer, ctypes.c_void_p)(free_address)
    blocks = sorted((allocate(1, 0, size, 2, 32), size) for size in (0, 1, 1000, 5_000_000, 100_000_000))
    assert all(address % 64 == 0 for address, _ in blocks)
    assert all(address + size < following for (address, size), (following, _) in itertools.pairwise(blocks))
    assert [free(1, 0, address) for address, _ in blocks] == [0] * 5
    assert allocate(1, 0, 2**60, 2, 32) is None
    assert allocate(1, 0, 2**64 - 1, 2, 32) is None


def test_a_forked_child_gets_a_new_pool():
    mirror = probes.load_mirror()
    pool = get_worker_ids()

    def check_in_child():
        probes.check_mirror(mirror)
        assert len(probes.collect_thread_ids(3)) == 3
        assert probes.run_in_child(lambda: probes.check_mirror(mirror)) == 0

    assert probes.run_in_child(check_in_child) == 0
    assert get_worker_ids() == pool


def test_fork_while_other_threads_call_and_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMCONV_CACHE_DIR", str(tmp_path))
    sleeping_kernel = probes.load_query_kernel("gettid")
    compiling, stop = threading.Event(), threading.Event()

    def call_until_stopped():
        while not stop.is_set():
            probes.call_kernel(sleeping_kernel, np.full(3, 20_000, "int32"))

    def signal_and_compile():
        compiling.set()
        return probes.build_mirror_module()

    def check_in_child():
        probes.check_mirror(runtime.load_kernel("child", probes.build_mirror_module))
        assert len(probes.collect_thread_ids(3)) == 3

    with ThreadPoolExecutor(2) as executor:
        busy = executor.submit(call_until_stopped)
        loaded = executor.submit(runtime.load_kernel, "parent", signal_and_compile)
        compiling.wait(probes.TIMEOUT)
        code = probes.run_in_child(check_in_child)
        stop.set()
    busy.result()
    assert code == 0
    probes.check_mirror(loaded.result())


def test_a_tiny_layer_starts_no_thread():
    script = """
import os, numpy as np, tvmconv
tvmconv.set_num_threads(16)
for size, started in (6, 0), (112, 15):
    x, w = np.ones((1, size, size, 32), "float32"), np.ones((3, 3, 32, 1), "float32")
    tvmconv.build(tvmconv.Conv2d(x.shape, w.shape, depthwise=True))
    before = len(os.listdir("/proc/self/task"))
    tvmconv.depthwise_conv2d(x, w)
    assert len(os.listdir("/proc/self/task")) - before == started
"""
    probes.run_script(script)


def test_a_convolution_has_the_same_bits_at_any_count_from_six_threads_and_in_a_child():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 28, 28, 64), dtype="float32"), rng.standard_normal((3, 3, 4, 64), dtype="float32")
    tvmconv.set_num_threads(1)
    expected = tvmconv.conv2d(x, w, padding="SAME")
    np.testing.assert_allclose(expected, reference.conv2d(x, w, padding="SAME"), atol=1e-4)

    def check_results():
        for _ in range(10):
            np.testing.assert_array_equal(tvmconv.conv2d(x, w, padding="SAME"), expected)

    def check_in_child():
        check_results()
        assert len(probes.list_thread_ids()) > 1  # The layer is large enough to start workers.

    for count in (2, 5, 3):
        tvmconv.set_num_threads(count)
        check_results()
    with ThreadPoolExecutor(6) as executor:
        for future in [executor.submit(check_results) for _ in range(6)]:
            future.result()
    assert probes.run_in_child(check_in_child) == 0


class MallocInfo(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("hblkhd", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("uordblks", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def get_allocated_megabytes():
    """Not the resident size: that includes the free memory at the top of each malloc arena, even after malloc_trim."""
    info = ctypes.CFUNCTYPE(MallocInfo)(("mallinfo2", ctypes.CDLL(None)))()
    return (info.uordblks + info.hblkhd) / 2**20


def test_repeated_calls_reuse_their_scratch_memory():
    runtime.set_num_threads(1)
    mirror = probes.load_mirror()
    # 40 MB is past the size that malloc itself would keep.
    x, y = (tvm.runtime.tensor(np.ones((1, 10_000_000), "int32")) for _ in range(2))
    mirror(x, y)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(10):
        mirror(x, y)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 100


def test_scratch_memory_grows_neither_with_sizes_nor_with_ended_threads():
    runtime.set_num_threads(1)
    mirror = probes.load_mirror()
    x = np.ones((1, 600_000), "int32")
    before = get_allocated_megabytes()
    for width in range(400_000, 600_000, 2000):  # 2 MB each, 100 times.
        probes.call_kernel(mirror, x[:, :width])
        run_on_new_thread(lambda: probes.call_kernel(mirror, x))
    assert get_allocated_megabytes() - before < 10


def test_the_count_comes_from_the_environment_then_the_affinity():
    probes.run_script("""
        import os, probes, pytest
        from tvmconv import runtime

        for text in ("0", "-2", "two", "1.5", "5000"):
            os.environ["TVMCONV_NUM_THREADS"] = text
            with pytest.raises(ValueError, match=f"TVMCONV_NUM_THREADS must be an integer from 1 to 1024.*{text}"):
                runtime.load_kernel("never compiled", pytest.fail)
        os.environ["TVMCONV_NUM_THREADS"] = ""
        assert runtime.get_num_threads() == min(len(os.sched_getaffinity(0)), probes.read_cpu_quota())
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        assert runtime.get_num_threads() == 1
        os.environ["TVMCONV_NUM_THREADS"] = " 3 "
        ids = probes.collect_thread_ids(3)
        assert len(ids) == runtime.get_num_threads() == 3
        assert all(os.sched_getaffinity(thread) == os.sched_getaffinity(0) for thread in ids)
    """)


def test_the_process_state_is_unchanged_and_it_exits_cleanly():
    probes.run_script("""
        import os
        environment, cpus = dict(os.environ), os.sched_getaffinity(0)
        import probes
        from tvmconv import runtime

        runtime.set_num_threads(4)
        assert len(probes.collect_thread_ids(4)) == 4
        assert dict(os.environ) == environment
        assert all(os.sched_getaffinity(thread) == cpus for thread in probes.list_thread_ids())
        probes.check_mirror(probes.load_mirror())  # The workers are still spinning at exit.
    """)


@pytest.mark.parametrize(
    ("target", "elf_machine"),
    [
        ({"mtriple": "x86_64-linux-gnu"}, 62),
        ({"mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a53"}, 183),
        ({"mtriple": "armv7l-linux-gnueabihf", "mcpu": "cortex-a7", "mfloat-abi": "hard"}, 40),
    ],
)
def test_the_core_compiles_for_other_targets_under_another_prefix(target, elf_machine):
    code = objects.compile_ir(objects.CORE, tvm.target.Target({"kind": "llvm", **target}), "board_")
    assert int.from_bytes(code[18:20], "little") == elf_machine
    assert b"board_launch\0" in code
    assert b"tvmconv_" not in code


@needs_torch
def test_pytorch_threads_are_shared_once_it_has_started_them():
    probes.run_script("""
        import ctypes, probes
        from concurrent.futures import ThreadPoolExecutor
        from tvmconv import runtime

        runtime.set_num_threads(2)
        mirror = probes.load_mirror()
        assert probes.query_threads("omp_in_parallel") == {0}

        import torch
        torch.set_num_threads(3)
        before = probes.list_thread_ids()
        torch.ones(1_000_000).sum()
        team = probes.list_thread_ids() - before
        assert probes.query_threads("omp_in_parallel") == {1}
        assert len(probes.query_threads("gettid")) == 2
        assert team and team <= probes.list_thread_ids()
        runtime.set_num_threads(4)
        assert len(probes.query_threads("gettid")) == 4
        assert torch.get_num_threads() == 3
        probes.check_mirror(mirror)

        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(probes.query_threads, "omp_in_parallel").result() == {0}
        for count in (1, 3):
            torch.set_num_threads(count)
            assert len(probes.query_threads("gettid", "torch")) == count
            with ThreadPoolExecutor(1) as executor:
                assert len(executor.submit(probes.query_threads, "gettid", "torch").result()) == count

        nested = []
        @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        def run_region(_):
            probes.check_mirror(mirror)
            nested.append(len(probes.query_threads("gettid")))
        ctypes.CDLL(torch._C.__file__).GOMP_parallel(run_region, None, 3, 0)
        assert nested == [1, 1, 1]

        def check_in_child():
            probes.check_mirror(mirror)
            assert probes.query_threads("omp_in_parallel") == {0}
            assert len(probes.collect_thread_ids(3, "torch")) == 3
        assert probes.run_in_child(check_in_child) == 0
    """)


@needs_torch
def test_pytorch_first_and_a_fork_before_our_import():
    probes.run_script("""
        import os, signal, torch
        torch.set_num_threads(2)
        torch.ones(1_000_000).sum()
        child = os.fork()
        signal.alarm(100)

        import probes
        from tvmconv import runtime

        runtime.set_num_threads(2)
        probes.check_mirror(probes.load_mirror())
        assert probes.query_threads("omp_in_parallel") == {1 if child else 0}
        assert not child or os.waitpid(child, 0)[1] == 0
    """)


def test_workers_round_as_the_caller_does():
    rng = np.random.default_rng(0)
    x, w = rng.random((8, 40, 40, 32), "float32"), rng.random((3, 3, 32, 1), "float32")
    upwards = 0x800 if os.uname().machine == "x86_64" else 0x400000

    def convolve_rounding_up(threads):
        runtime.set_num_threads(threads)
        ctypes.CDLL("libm.so.6").fesetround(upwards)
        return [tvmconv.depthwise_conv2d(x, w) for _ in range(20)]

    nearest = run_on_new_thread(lambda: tvmconv.depthwise_conv2d(x, w))
    serial, parallel = (run_on_new_thread(lambda threads=threads: convolve_rounding_up(threads)) for threads in (1, 3))
    assert (serial[0] != nearest).any()
    np.testing.assert_array_equal(parallel, serial)
