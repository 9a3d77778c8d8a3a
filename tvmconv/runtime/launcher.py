"""The thread count, and the choice of threads for a kernel's parallel loops."""

import ctypes
import numbers
import os
import sys
from typing import Literal, get_args

from tvmconv.runtime import native, openmp
from tvmconv.runtime.lock import LOCK

Threads = Literal["shared", "torch"]

MAX_THREADS = 1024  # The size of pool.ll's table of workers.

_thread_count: int | None = None


def set_num_threads(n: int) -> None:
    """Sets how many threads a kernel may use, the caller included, for the whole process."""
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise TypeError(f"the number of threads must be an integer from 1 to {MAX_THREADS}, not {n!r}")
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    _store_thread_count(int(n), is_explicit=True)


def get_num_threads() -> int:
    """Returns what `set_num_threads` set, else TVMCONV_NUM_THREADS, else the CPUs that the process may use."""
    return _thread_count or _read_environment_count() or _count_cpus()


def get_backend_addresses(threads: Threads) -> tuple[int, int, int]:
    """Returns the addresses of a kernel's parallel launch, allocate and free functions. The caller holds LOCK."""
    if threads not in get_args(Threads):
        raise ValueError(f"threads must be one of {get_args(Threads)}, not {threads!r}")
    if _thread_count is None:
        _store_thread_count(get_num_threads(), is_explicit=_read_environment_count() is not None)
    # Importing TVM imports PyTorch wherever it is installed, so a later `import torch` changes nothing.
    if threads == "torch" or sys.modules.get("torch"):
        openmp.attach_runtime()
    exports = native.load_exports()
    return getattr(exports, f"launch_{threads}"), exports.alloc_workspace, exports.free_workspace


def _store_thread_count(count: int, is_explicit: bool) -> None:
    global _thread_count
    with LOCK:
        exports = native.load_exports()
        ctypes.CFUNCTYPE(None, ctypes.c_int)(exports.set_num_threads)(count)
        ctypes.c_int.from_address(exports.is_count_explicit).value = is_explicit
        _thread_count = count


def _count_cpus() -> int:
    with LOCK:
        return ctypes.CFUNCTYPE(ctypes.c_int)(native.load_exports().count_cpus)()


def _read_environment_count() -> int | None:
    text = os.environ.get("TVMCONV_NUM_THREADS", "").strip()
    if not text:
        return None
    if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"TVMCONV_NUM_THREADS must be an integer from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)
