"""The cache key of tensor expressions.

TVM's own serialisers cannot provide it: with apache-tvm-ffi 0.1.16 `save_json` crashes, and `structural_hash` rejects
tensors.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi


@functools.cache
def _get_field_names(node_type: Any) -> list[str]:
    """Return the reflected fields of `node_type` and its base types, without source locations."""
    names, info = [], node_type.__tvm_ffi_type_info__
    while info is not None:
        names += [field.name for field in info.fields if field.name != "span"]
        info = info.parent_type_info
    return names


def hash_expression(root: Any) -> str:
    """Return a digest of every field of the IR below `root`, in time linear in the number of distinct nodes."""
    digest = hashlib.sha256()
    # Each entry keeps its node alive, so that no address is reused during the traversal.
    visited: dict[int, tuple[int, Any]] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, str):  # It may be a dtype, which is a subclass.
            token = repr(str(value))
        elif isinstance(value, Mapping):
            token = f"map {len(value)}"
            pending += [part for key in sorted(value, key=str) for part in (key, value[key])]
        elif isinstance(value, Sequence):
            token = f"array {len(value)}"
            pending.extend(value)
        elif not isinstance(value, tvm_ffi.Object):
            token = repr(value)
        elif (address := value.__chandle__()) in visited:
            token = f"node {visited[address][0]}"
        else:
            visited[address] = len(visited), value
            node_type: Any = type(value)
            token = node_type.__tvm_ffi_type_info__.type_key
            pending += [getattr(value, name) for name in _get_field_names(node_type)]
        digest.update(f"{token}\n".encode())
    return digest.hexdigest()
