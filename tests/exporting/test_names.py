"""C identifiers for layers and operands, checked against the toolchains' own headers."""

import pytest
from exported import require_programs, require_zig, run_program

from tvmconv.exporting import names
from tvmconv.exporting.system_names import SystemNames
from tvmconv.toolchain.c_compiler import Toolchain
from tvmconv.toolchain.targets import resolve_target

pytestmark = require_programs("cc", "c++")

# Typedefs, struct tags, enumerators, macros and predefined macros. None is a libc symbol.
DECLARED_NAMES = ["uint", "fd_set", "jmp_buf", "tm", "timeval", "FP_NAN", "SOCK_STREAM", "M_PI", "EINVAL", "SIGINT"]
DECLARED_NAMES += ["major", "isgreater", "atomic_int", "DIR", "st_mtime", "htobe16", "noreturn", "linux"]


@pytest.fixture(scope="module")
def reserved(tmp_path_factory):
    return SystemNames.read(Toolchain.find(resolve_target("host"), "cc", tmp_path_factory.mktemp("names")))


def test_layer_names_become_distinct_c_names(reserved):
    expected = {
        "a.b": "a_b_2",
        "a/b": "a_b_3",
        "a_b": "a_b",
        "0": "layer_0",
        "": "layer",
        "卷积": "layer_2",
        "class": "layer_class",
        "exp": "layer_exp",
        "free": "layer_free",
        "int8_t": "layer_int8_t_2",
        "pthread": "pthread",
        "pthread.": "layer_pthread",
        "omp_get_num_places": "layer_omp_get_num_places",
        "_Bool": "Bool",
        "kernels_set_num_threads": "kernels_set_num_threads_2",
    }
    assert names.assign_function_names(expected, "kernels", reserved) == expected
    actual = names.assign_function_names(["free", "0", "a b"], "net", reserved)
    assert actual == {"free": "net_free", "0": "net_0", "a b": "net_a_b"}


@pytest.mark.parametrize(("cc", "target"), [("cc", "host"), pytest.param(None, "armv7", marks=require_zig)])
def test_only_file_scope_names_of_the_headers_are_reserved(cc, target, tmp_path):
    reserved = SystemNames.read(Toolchain.find(resolve_target(target), cc, tmp_path))
    assert [name for name in DECLARED_NAMES if name not in reserved] == []
    members = ["tv_sec", "quot", "key", "data", "name", "next"]
    usual_names = ["x", "w", "y", "dy", "dx", "dw", "bias", "indices", "workspace", "pool", "block", "stem", "conv1"]
    assert [name for name in members + usual_names if name in reserved] == []


def test_a_prefix_cannot_complete_a_system_name(reserved):
    assert names.assign_function_names(["set"], "fd", reserved) == {"set": "layer_fd_set"}


def test_operand_names_become_distinct_parameters(reserved):
    actual = names.assign_parameter_names(["x", "x", "new", "I", "a b", ""], reserved)
    assert actual == ("x", "x_2", "operand_new", "operand_I", "a_b", "operand")


def test_the_assigned_names_compile_after_the_c_plus_plus_headers(reserved, tmp_path):
    functions = names.assign_function_names([*DECLARED_NAMES, "std"], "kernels", reserved).values()
    includes = [f"#include <{header}>" for header in ("cmath", "cstdlib", "csetjmp", "csignal", "ctime", "dirent.h")]
    declarations = [f'extern "C" int {function}(float *y);' for function in functions]
    (tmp_path / "client.cc").write_text("\n".join([*includes, *declarations, "tm date;"]))
    run_program("c++", "-fsyntax-only", "-Werror", tmp_path / "client.cc")
