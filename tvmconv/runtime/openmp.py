"""Binds the launcher to PyTorch's OpenMP runtime. Two pools that spin on the same cores slow each other."""

import contextlib
import ctypes
import functools
import os
import threading
from pathlib import Path

from tvmconv.runtime import native
from tvmconv.runtime.affinity import MAX_CPUS

# GOMP_parallel is last, since running kernels assume that the others are set once it is.
_FUNCTIONS = "omp_get_thread_num", "omp_get_num_threads", "omp_get_max_threads", "omp_in_parallel", "GOMP_parallel"
_PF_FORKNOEXEC = 0x40
_RECORD_WORDS = 16  # libgomp's `struct gomp_thread` has its `thread_pool` within these.


@functools.cache
def attach_runtime() -> None:
    """The first caller holds LOCK."""
    import torch

    exports = native.load_exports()
    library = ctypes.CDLL(torch._C.__file__)  # Also finds the symbols of the libraries that it links.

    def bind_symbol(variable: int, symbol: str) -> None:
        ctypes.c_void_p.from_address(variable).value = ctypes.cast(library[symbol], ctypes.c_void_p).value

    # at::get_num_threads(), unlike OpenMP's own count, is right in a thread that PyTorch has not yet run in.
    bind_symbol(exports.torch_get_num_threads, "_ZN2at15get_num_threadsEv")
    if torch.backends.openmp.is_available() and not _was_forked():
        if marker := _find_team_marker(library):
            key, word = marker
            ctypes.c_int.from_address(exports.team_word).value = word
            ctypes.c_int.from_address(exports.team_key).value = key
        for name in _FUNCTIONS:
            bind_symbol(getattr(exports, name), name)


def _find_team_marker(library: ctypes.CDLL) -> tuple[int, int] | None:
    """Returns the pthread key of libgomp's record of a thread, and the word in it that points to the thread's team.

    Importing TVM imports PyTorch, so only a team shows that PyTorch is in use, and OpenMP has no query for one.
    We start a team in a short-lived thread and compare the record. Unless exactly one pointer is set, every call uses
    OpenMP.
    """
    if hasattr(library, "__kmpc_fork_call"):  # LLVM's or Intel's runtime, whose key holds no pointer.
        return None
    library.pthread_getspecific.restype = ctypes.c_void_p
    markers: list[tuple[int, int]] = []

    def get_used_keys() -> set[int]:
        return {key for key in range(os.sysconf("SC_THREAD_KEYS_MAX")) if library.pthread_getspecific(key)}

    def probe_team() -> None:
        other_keys = get_used_keys()
        library.omp_set_num_threads(2)  # For this thread only. It creates the record, but no team.
        keys = get_used_keys() - other_keys
        if len(keys) == 1:
            key = keys.pop()
            record = (ctypes.c_size_t * _RECORD_WORDS).from_address(library.pthread_getspecific(key))
            null_words = [word for word in range(_RECORD_WORDS) if not record[word]]
            library.GOMP_parallel(library.free, None, 2, 0)  # free(NULL) is a region that does nothing.
            # With thread binding, two 32-bit fields change too. They hold an index or a count of places.
            markers.extend((key, word) for word in null_words if record[word] % 2**32 > MAX_CPUS)

    thread = threading.Thread(target=probe_team)
    with contextlib.suppress(RuntimeError):  # Python starts no thread while it shuts down.
        thread.start()
        thread.join()
    return markers[0] if len(markers) == 1 else None


def _was_forked() -> bool:
    """Whether this process is a fork, even one made before we were imported."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & _PF_FORKNOEXEC)
