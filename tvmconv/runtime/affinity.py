"""Recovers the process's CPUs under OpenMP thread binding: loading libgomp binds the loading thread to one place."""

import ctypes
import os
import re
from pathlib import Path

MAX_CPUS = 1024  # CPU_SETSIZE

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"


def find_worker_cpus() -> set[int] | None:
    """Returns the CPUs for the pool's workers, or None if they can inherit the mask of the thread that starts them."""
    if not any(map(os.environ.get, _BINDING_VARIABLES)):
        return None
    # If libgomp is loaded later, this is still the process's mask.
    caller_cpus = os.sched_getaffinity(0)
    # Wheels bundle their own copies of libgomp, and only the first to be loaded saw the process's mask.
    paths = set(re.findall(rb"/.*/libgomp[^/\s]*$", Path("/proc/self/maps").read_bytes(), re.MULTILINE))
    libraries = (ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD) for path in paths)
    return caller_cpus.union(*(_find_initial_cpus(library, caller_cpus) for library in libraries))


def _find_initial_cpus(libgomp: ctypes.CDLL, caller_cpus: set[int]) -> set[int]:
    """Returns the mask from before `libgomp` bound the caller, or no CPUs if `caller_cpus` is not one of its places."""
    places = [_get_place_cpus(libgomp, index) for index in range(libgomp.omp_get_num_places())]
    if caller_cpus not in places:
        return set()
    # An explicit list of places may omit CPUs, and libgomp reports only the size of the initial mask.
    cpuset = _read_cpuset()
    return cpuset if len(cpuset) == libgomp.omp_get_num_procs() else set().union(*places)


def _get_place_cpus(libgomp: ctypes.CDLL, index: int) -> set[int]:
    cpus = (ctypes.c_int * libgomp.omp_get_place_num_procs(index))()
    libgomp.omp_get_place_proc_ids(index, cpus)
    return set(cpus)


def _read_cpuset() -> set[int]:
    """Returns the online CPUs of the process's cpuset, with which Linux intersects any requested mask."""
    original_cpus = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, range(MAX_CPUS))
        return os.sched_getaffinity(0)
    finally:
        os.sched_setaffinity(0, original_cpus)
