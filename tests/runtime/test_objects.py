"""LLVM aborts the process if a write fails, so compiling must not depend on a file system."""

import errno
import resource
import tempfile

import probes
import pytest
import tvm

from tvmconv import runtime
from tvmconv.runtime import objects

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")

HOST = tvm.target.Target({"kind": "llvm", "mtriple": tvm.target.codegen.llvm_get_system_triple()})


def test_compiling_needs_no_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert objects.compile_ir(["bindings.ll"], HOST).startswith(b"\x7fELF")
    probes.check_mirror(runtime.link_kernel(objects.get_object_code(probes.build_mirror_module()))["main"])


def test_a_file_size_limit_raises_an_error_only_if_it_is_too_low():
    module = probes.build_mirror_module()
    expected = objects.get_object_code(module)

    def compile_under_limits():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        assert objects.get_object_code(module) == expected
        for limit in len(expected) - 1, 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            with pytest.raises(OSError, match="file size limit") as error:
                objects.get_object_code(module)
            assert error.value.errno == errno.EFBIG
        with pytest.raises(OSError, match="too large"):
            objects.compile_ir(["bindings.ll"], HOST)

    assert probes.run_in_child(compile_under_limits) == 0
