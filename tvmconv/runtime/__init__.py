"""Runs compiled kernels: threads, scratch memory, loading object code and the disk cache."""

from tvmconv.runtime.cache import get_source_digest
from tvmconv.runtime.launcher import Threads, get_num_threads, set_num_threads
from tvmconv.runtime.loader import link_kernel, load_kernel

__all__ = ["Threads", "get_num_threads", "get_source_digest", "link_kernel", "load_kernel", "set_num_threads"]
