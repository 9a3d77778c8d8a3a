"""Generates object code and links it into this process, with no C compiler or linker."""

import ctypes
import errno
import os
import resource
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import tvm
import tvm_ffi
import tvm_ffi_orcjit

from tvmconv.runtime import cache

# What an exported library needs beside its kernels.
CORE = ("pool.ll", "scratch.ll", "cpus.ll")

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1


def get_object_code(module: tvm.runtime.Module) -> bytes:
    """Returns an LLVM module as the contents of an object file."""
    _check_file_size_limit(module)
    with _open_memory_file() as file:
        module.write_to_file(_get_path(file), "o")
        return file.read()


def _open_memory_file() -> BinaryIO:
    """TVM's LLVM reads and writes only paths, and aborts the process if a write fails, as on a full file system."""
    # The standalone builds of Python, which uv installs, have no os.memfd_create.
    descriptor = _LIBC.memfd_create(b"tvmconv", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    return open(descriptor, "r+b")


def _get_path(file: BinaryIO) -> str:
    return f"/proc/self/fd/{file.fileno()}"


def _check_file_size_limit(module: tvm.runtime.Module) -> None:
    """RLIMIT_FSIZE applies to files in memory too. The size of the assembly text bounds that of the object."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY and limit < (bound := 2 * len(module.inspect_source("asm")) + 4096):
        raise OSError(errno.EFBIG, f"compiling needs a file size limit (ulimit -f) of {bound} bytes, not {limit}")


def compile_ir(files: Sequence[str], target: tvm.target.Target, prefix: str = "tvmconv_") -> bytes:
    """Compiles this package's LLVM IR `files` into one object, whose public symbols start with `prefix`."""
    header = tvm.get_global_func("codegen.LLVMModuleCreate")(str(target), "runtime").inspect_source("ll")
    triple = str(target.attrs["mtriple"])
    architecture = next(name for name in ("x86", "aarch64", "arm") if triple.startswith(name))
    sources = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in (f"{architecture}.ll", *files))
    return assemble_ir("\n".join([header, *sources]).replace("@tvmconv_", f"@{prefix}"))


def assemble_ir(ir: str) -> bytes:
    """Compiles LLVM IR to an object, for the target that its metadata names, with no further optimisation."""
    with _open_memory_file() as file:
        file.write(ir.encode())
        file.flush()
        module = tvm.get_global_func("ffi.Module.load_from_file.ll")(_get_path(file), "ll")
    return get_object_code(module)


def compile_host_object(*files: str) -> bytes:
    """Returns this package's LLVM IR `files` compiled for this process, through the disk cache."""
    triple = tvm.target.codegen.llvm_get_system_triple()
    return cache.get_or_create(
        f"{files} {triple} {cache.get_source_digest()}",
        lambda: compile_ir(files, tvm.target.Target({"kind": "llvm", "mtriple": triple})),
    )


def link_objects(*objects: bytes) -> tvm_ffi.Module:
    """Links objects into a module, whose memory is freed with the last of its functions."""
    # A separate session shares no lock that a fork could leave locked. With no ORC runtime and no slab it is small.
    session = tvm_ffi_orcjit.ExecutionSession(orc_rt=None, slab_size=-1)
    # Our objects need no C++ runtime: without a compiler, ORC does not query one for its path.
    return session.load_module(objects, cxx=os.devnull)
