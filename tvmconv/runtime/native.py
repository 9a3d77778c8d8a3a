"""Loads the native part of the runtime, once for the process."""

import ctypes
import functools
import os
from typing import NamedTuple

from tvmconv.runtime import affinity, objects


class Exports(NamedTuple):
    """The addresses in openmp.ll's table of functions and variables."""

    launch_shared: int
    launch_torch: int
    alloc_workspace: int
    free_workspace: int
    set_num_threads: int
    after_fork: int
    count_cpus: int
    read_cpu_quota: int
    set_worker_affinity: int
    is_count_explicit: int
    GOMP_parallel: int
    omp_get_thread_num: int
    omp_get_num_threads: int
    omp_get_max_threads: int
    omp_in_parallel: int
    torch_get_num_threads: int
    team_key: int
    team_word: int


@functools.cache
def load_exports() -> Exports:
    """The first caller holds LOCK."""
    module = objects.link_objects(objects.compile_host_object(*objects.CORE, "openmp.ll"))
    # Workers run this code until the process exits, so it must outlive the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
    table = Exports(*(ctypes.c_size_t * len(Exports._fields)).from_address(module["exports"]()))
    if cpus := affinity.find_worker_cpus():
        mask = sum(1 << cpu for cpu in cpus if cpu < affinity.MAX_CPUS).to_bytes(affinity.MAX_CPUS // 8, "little")
        ctypes.CFUNCTYPE(None, ctypes.c_char_p)(table.set_worker_affinity)(mask)
    os.register_at_fork(after_in_child=lambda: _reset_after_fork(table))
    return table


def _reset_after_fork(table: Exports) -> None:
    # The inherited OpenMP runtime would wait for ever for threads that the child does not have.
    ctypes.c_void_p.from_address(table.GOMP_parallel).value = None
    ctypes.CFUNCTYPE(None)(table.after_fork)()
