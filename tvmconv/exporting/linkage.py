"""Rewrites a kernel's symbols, so that its object shares none with another export or with TVM."""

import re
from collections.abc import Sequence

from tvmconv.runtime.objects import assemble_ir

# The function name that a kernel's module must be built with.
ENTRY = "tvmconv_entry"

_BACKEND_FUNCTIONS = {
    "ParallelLaunch": ("i32", "launch", "ptr, ptr, i32"),
    "AllocWorkspace": ("ptr", "alloc_workspace", "i32, i32, i64, i32, i32"),
    "FreeWorkspace": ("i32", "free_workspace", "i32, i32, ptr"),
}


def create_standalone_object(ir: str, symbol: str, prefix: str) -> bytes:
    """Return an object whose only public symbol is `symbol`, and which calls the runtime functions with `prefix`.

    The entry function of `ir` is either `ENTRY`, with TVM's calling convention, or `symbol`, with C's.
    """
    ir = _internalise_symbols(ir).replace(f"@__tvm_ffi_{ENTRY}(", f"@{symbol}(")
    for pointer, (return_type, function, parameters) in _BACKEND_FUNCTIONS.items():
        definition = (
            f"internal constant ptr @{prefix}{function}\ndeclare {return_type} @{prefix}{function}({parameters})"
        )
        ir = re.sub(rf"^(@__TVMBackend{pointer} = ).*", rf"\g<1>{definition}", ir, flags=re.M)
    # An export reports a failure by its return value only.
    ir = re.sub(r"^declare (void @TVMFFIErrorSet\w+\(.*?\)).*", r"define internal \1 { ret void }", ir, flags=re.M)
    return assemble_ir(ir)


def create_tvm_object(ir: str, functions: Sequence[str]) -> bytes:
    """Return an object for TVM's own runtime, which finds the kernel under each name in `functions`."""
    ir = re.sub(rf"^define (?=.*@__tvm_ffi_{ENTRY}\()", "define internal ", _internalise_symbols(ir), flags=re.M)
    aliases = (f"@__tvm_ffi_{name} = alias i32 (ptr, ptr, i32, ptr), ptr @__tvm_ffi_{ENTRY}" for name in functions)
    return assemble_ir("\n".join([ir, *aliases]))


def _internalise_symbols(ir: str) -> str:
    """Drop debug information, and internalise TVM's weak functions: the default entry and the float16 conversions."""
    ir = ir.replace(" dllexport ", " ").replace("emissionKind: FullDebug", "emissionKind: NoDebug")
    return re.sub(r"^define weak ", "define internal ", ir, flags=re.M)
