import gc
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import probes
import pytest
from tvm import te

from tvmconv import runtime
from tvmconv.runtime import cache


@pytest.fixture
def directory(tmp_path, monkeypatch):
    probes.load_mirror()  # The runtime's own code is now loaded, and stays out of the new directory.
    monkeypatch.setenv("TVMCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_cache_miss(key="mirror"):
    """Loads and checks a kernel, and returns whether it was compiled."""
    calls = []
    probes.check_mirror(runtime.load_kernel(key, lambda: calls.append(key) or probes.build_mirror_module()))
    return bool(calls)


def test_each_key_compiles_once(directory):
    assert [is_cache_miss(key) for key in ("a", "../b/\0", "a", "../b/\0")] == [True, True, False, False]
    assert len(list(directory.iterdir())) == 2


def test_threads_that_request_one_key_compile_it_once(directory):
    with ThreadPoolExecutor(6) as executor:
        assert sum(executor.map(is_cache_miss, ["same"] * 6)) == 1


def test_a_failed_compile_is_raised_and_stores_nothing(directory):
    with pytest.raises(ZeroDivisionError):
        runtime.load_kernel("mirror", lambda: 1 / 0)
    assert is_cache_miss()


@pytest.mark.parametrize(
    "corrupt",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:200] + bytes([b[200] ^ 1]) + b[201:]],
    ids=["empty", "truncated", "one bit"],
)
def test_a_corrupt_entry_is_recompiled_once(directory, corrupt):
    is_cache_miss()
    (entry,) = directory.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [is_cache_miss(), is_cache_miss()] == [True, False]


def test_an_unusable_directory_is_a_cache_miss(directory):
    directory.write_text("a file, which stops even root from writing below it")
    assert [is_cache_miss(), is_cache_miss()] == [True, True]


def test_entries_are_private_and_others_are_not_trusted(directory):
    is_cache_miss()
    (entry,) = directory.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert [is_cache_miss(), is_cache_miss()] == [True, False]


def test_the_default_directory_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMCONV_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.get_cache_directory() == tmp_path / "tvmconv"


def test_the_least_recently_used_entry_is_evicted_and_user_files_are_kept(directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    directory.mkdir()
    user_files = [directory / name for name in ("mine.kernel", "notes.tmp", "0" * 64)]
    for path in user_files:
        path.write_bytes(bytes(5000))
        os.utime(path, (0, 0))
    created_keys = []
    for key in "abcadacdb":
        cache.get_or_create(key, lambda key=key: created_keys.append(key) or bytes(1000))
        for entry in directory.iterdir():  # A second passes.
            os.utime(entry, (0, entry.stat().st_mtime - 1))
    assert created_keys == list("abcdb")
    assert all(path.exists() for path in user_files)
    assert len(list(directory.iterdir())) == len(user_files) + 3


def test_a_kill_during_a_write_leaves_no_entry(directory):
    def kill_during_write():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        is_cache_miss()

    assert probes.run_in_child(kill_during_write) == -signal.SIGKILL
    (temporary_file,) = directory.iterdir()
    assert [is_cache_miss(), is_cache_miss()] == [True, False]
    assert temporary_file.exists()  # It could belong to a writer that is still running.
    os.utime(temporary_file, (0, 0))
    is_cache_miss("another")
    assert not temporary_file.exists()


def test_two_processes_with_no_compiler_fill_one_cache(directory, tmp_path):
    script = """
        import sys, numpy, probes, tvmconv
        from tvmconv import runtime

        print(flush=True)
        sys.stdin.read()
        for key in "abcd":
            probes.check_mirror(runtime.load_kernel(key, probes.build_mirror_module))
        y = tvmconv.conv2d(numpy.ones((1, 5, 5, 4), "f"), numpy.ones((3, 3, 2, 4), "f"))
        assert (y == 18).all()
    """
    processes = [probes.start_script(script, PATH=tmp_path, CC="missing", CXX="missing") for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    with ThreadPoolExecutor(2) as executor:  # Closing their input starts both together.
        list(executor.map(probes.wait_for_exit, processes))
    assert not any(is_cache_miss(key) for key in "abcd")
    assert {path.suffix for path in directory.iterdir()} == {".kernel"}


def test_code_is_unmapped_with_its_function(directory):
    def count_executable_bytes():
        gc.collect()
        rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        ranges = [row[0].split("-") for row in rows if "x" in row[1]]
        return sum(int(end, 16) - int(start, 16) for start, end in ranges)

    is_cache_miss()
    before = count_executable_bytes()
    functions = [runtime.load_kernel("mirror", pytest.fail) for _ in range(20)]
    assert count_executable_bytes() > before
    probes.check_mirror(functions[0])
    del functions
    assert count_executable_bytes() == before


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_kernels_find_libm_and_the_half_float_helpers(directory, dtype):
    def build_module():
        x = te.placeholder((8,), "float16", name="x")
        y = te.compute(x.shape, lambda i: te.exp(x[i].astype(dtype)).astype("float16"), name="y")
        return probes.build_rows(x, y)

    x = np.linspace(-2, 2, 8, dtype="float16")
    np.testing.assert_array_equal(
        probes.call_kernel(runtime.load_kernel("exp", build_module), x), np.exp(x.astype(dtype)).astype("float16")
    )


def test_the_source_digest_covers_python_ir_and_linked_directories(tmp_path, monkeypatch):
    package, schedules = tmp_path / "tvmconv", tmp_path / "schedules"
    (package / "runtime").mkdir(parents=True)
    schedules.mkdir()
    (package / "schedules").symlink_to(schedules)
    monkeypatch.setattr(cache, "__file__", str(package / "runtime" / "cache.py"))
    digests = []
    for path in (package / "a.py", package / "runtime" / "b.ll", schedules / "c.py", package / "a.pyc"):
        path.write_text("text")
        digests.append(cache.get_source_digest.__wrapped__())
    assert len(set(digests[:3])) == 3
    assert digests[3] == digests[2]
