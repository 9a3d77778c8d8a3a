"""Arrays adjacent to a guard page, so that an out-of-bounds access causes a segmentation fault."""

import ctypes
import mmap

import numpy as np

EDGES = ("start", "end")
PROT_NONE = 0

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def create_guarded_array(array, edge="end"):
    """A C-contiguous copy whose first ("start") or last ("end") byte is adjacent to a guard page."""
    page = mmap.PAGESIZE
    mapped_bytes = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, mapped_bytes + 2 * page), np.uint8)
    for offset in (0, page + mapped_bytes):
        assert _mprotect(memory.ctypes.data + offset, page, PROT_NONE) == 0
    start = {"start": page, "end": page + mapped_bytes - array.nbytes}[edge]
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
