"""Compiles lowered TIR with LLVM."""

from typing import Any

import tvm
from tvm import tirx


def build_module(module: tvm.IRModule, target: tvm.target.Target, is_packed: bool = True) -> tvm.runtime.Module:
    """`is_packed` gives the entry function TVM's calling convention. Otherwise it keeps C's."""
    return tirx.build(module, target, pipeline="tvmconv_packed" if is_packed else "tvmconv_c")


def _create_pipeline(*passes: Any) -> tuple[Any, Any, Any]:
    """Templates emit flat, vectorised TIR, so only the calling convention and the intrinsics remain to be lowered."""
    return tvm.transform.Sequential(list(passes)), tirx.transform.LowerIntrin, tirx.transform.LowerIntrin


tirx.register_tir_pipeline("tvmconv_c", _create_pipeline)
tirx.register_tir_pipeline(
    "tvmconv_packed", lambda: _create_pipeline(tirx.transform.AnnotateEntryFunc(), tirx.transform.MakePackedAPI())
)
