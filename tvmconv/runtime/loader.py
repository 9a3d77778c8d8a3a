"""Loads a kernel as a callable function, from the disk cache or from object code."""

import functools
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi

from tvmconv.runtime import cache, launcher, objects
from tvmconv.runtime.lock import LOCK


def load_kernel(
    key: str, compile: Callable[[], tvm.runtime.Module], threads: launcher.Threads = "shared"
) -> tvm_ffi.Function:
    """Returns the module's "main", from the disk cache or compiled now. The function keeps its code alive.

    `key` must cover everything that determines the code, `get_source_digest()` included.
    `threads` selects where parallel loops run:

    - "shared": `get_num_threads()` threads: PyTorch's if it has started them for the calling thread, else our pool's.
    - "torch": PyTorch's threads, as many as `torch.get_num_threads()` at each call.
    """
    with LOCK:
        launcher.get_backend_addresses(threads)  # Rejects an invalid `threads` or thread count before compiling.
        return link_kernel(cache.get_or_create(key, lambda: objects.get_object_code(compile())), threads)["main"]


def link_kernel(object_code: bytes | Sequence[bytes], threads: launcher.Threads = "shared") -> tvm_ffi.Module:
    """Links a kernel's `object_code` into this process, and binds it to the launcher and the scratch allocator."""
    with LOCK:
        module = objects.link_objects(
            _compile_bindings(), *([object_code] if isinstance(object_code, bytes) else object_code)
        )
        module["bind_runtime"](*launcher.get_backend_addresses(threads))
        return module


@functools.cache
def _compile_bindings() -> bytes:
    return objects.compile_host_object("bindings.ll")
