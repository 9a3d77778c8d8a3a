"""Exports for this machine: their files, names and failures."""

import ctypes
import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from exported import require_programs, run_program
from harness import create_conv, create_pool
from typer.testing import CliRunner

from tvmconv import Conv2d, build, export
from tvmconv.cli import app
from tvmconv.exporting import selftest, sources
from tvmconv.toolchain.targets import resolve_target
from tvmconv.verification.checking import check_results, compute_expected_outputs, create_sample_inputs

pytestmark = require_programs("cc", "c++", "nm", "readelf")

BLUR = create_conv("NHWC", 32, size=(64, 64), batch=1)
SMALL = create_pool("NHWC", 3, 2, size=(4, 4))
C_SYNTAX_NAME = '*/ #error "pasted" \\\n??/'
LAYERS = {
    "blur": BLUR,
    "/features/0/Conv": BLUR.with_batch(2),
    "empty": BLUR.with_batch(0),
    C_SYNTAX_NAME: SMALL,
    "free": create_conv("NCHW", 2, 2, 3, size=(3, 4), dtype="float16", bias=True, activation="silu"),
    "x": create_pool("NCHW", 2, 2, size=(4, 4), dtype="int64", return_indices=True),
}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "a new/directory"
    export({"blur": BLUR}, target="host", out=path, name="other", cc="cc")
    export(LAYERS, target="host", out=path, tvm_module=True)
    return path


def test_export_writes_the_documented_files(output_directory):
    files = {"kernels.h", "libkernels.a", "libkernels.so", "kernels_tvm.so", "other.h", "libother.a", "libother.so"}
    assert {path.name for path in output_directory.iterdir()} == files | {"selftest", "other_selftest"}
    assert [path.name for path in output_directory.parent.parent.iterdir()] == ["a new"]
    header = (output_directory / "kernels.h").read_text()
    assert "int blur(const float *x, const float *w, float *y);" in header
    assert "float32[1, 64, 64, 32]  (N, H, W, C)" in header
    assert "#error" not in header


@pytest.mark.parametrize(
    ("filter_layout", "depthwise", "shape", "axes"),
    [
        ("HWIO", False, [3, 3, 2, 8], "KH, KW, C/groups, K"),
        ("HWIO", True, [3, 3, 4, 2], "KH, KW, C, multiplier"),
        ("OIHW", False, [8, 2, 3, 3], "K, C/groups, KH, KW"),
        ("OIHW", True, [8, 1, 3, 3], "C*multiplier, 1, KH, KW"),
        ("OHWI", False, [8, 3, 3, 2], "K, KH, KW, C/groups"),
    ],
)
def test_the_header_gives_the_filter_its_own_layout(filter_layout, depthwise, shape, axes):
    op = Conv2d((1, 5, 5, 4), shape, layout="NHWC", filter_layout=filter_layout, depthwise=depthwise)
    layers = [
        sources.Layer("f", "f", ("x", "w", "y"), op),
        sources.Layer("g", "g", ("x", "dy", "dw"), op.grad_filter()),
    ]
    functions = list(map(sources.describe_layer, layers))
    assert sources.generate_header("kernels", resolve_target("host"), functions).count(f"float32{shape}  ({axes})") == 2


def test_the_selftest_passes_and_prints_times(output_directory):
    report = run_program(output_directory / "selftest")
    assert "6 of 6 layers passed" in report
    assert report.count(" us\n") == 6
    run_program(output_directory / "selftest", "--threads", "0", status=2)


def test_the_selftest_detects_one_wrong_element(tmp_path, monkeypatch):
    def perturb_expected_outputs(op, inputs):
        [expected] = compute_expected_outputs(op, inputs)
        expected.values.flat[-1] += 0.01
        return [expected]

    monkeypatch.setattr(selftest, "compute_expected_outputs", perturb_expected_outputs)
    export({"blur": BLUR}, target="host", out=tmp_path, cc="cc")
    assert "FAILED" in run_program(tmp_path / "selftest", status=1)


def test_the_libraries_share_no_symbol_and_need_only_libc(output_directory):
    def list_symbols(*options):
        lines = run_program("nm", "--defined-only", "--extern-only", *options).splitlines()
        return {words[2] for words in map(str.split, lines) if len(words) == 3}

    public = {"blur", "features_0_Conv", "empty", "error_pasted", "layer_free", "x"}
    public |= {"kernels_set_num_threads", "kernels_get_num_threads"}
    assert list_symbols("--dynamic", output_directory / "libkernels.so") == public
    assert all(
        name.startswith("tvmconv_private_kernels_") for name in list_symbols(output_directory / "libkernels.a") - public
    )
    listing = run_program("readelf", "--dynamic", "--sections", output_directory / "libkernels.so")
    needed = {line.split("[")[1].split(".")[0] for line in listing.splitlines() if "NEEDED" in line}
    assert needed <= {"libc", "libm", "libpthread"}
    assert "NODELETE" in listing
    assert ".debug" not in listing + run_program("readelf", "--sections", output_directory / "libkernels.a")


@pytest.mark.parametrize(("compiler", "suffix"), [("cc", "a"), ("c++", "so")])
def test_two_exports_in_one_program(output_directory, compiler, suffix, tmp_path):
    source, program = Path(__file__).with_name("export_client.c"), tmp_path / "client"
    libraries = output_directory / f"libkernels.{suffix}", output_directory / f"libother.{suffix}", "-pthread", "-lm"
    run_program(
        compiler, "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{output_directory}", source, *libraries, "-o", program
    )
    run_program(program, TVMCONV_NUM_THREADS="5", LD_LIBRARY_PATH=str(output_directory))


def test_the_library_gives_the_bits_of_the_python_kernel(output_directory):
    x, w = create_sample_inputs(BLUR)
    y = np.empty_like(x)
    assert ctypes.CDLL(output_directory / "libkernels.so").blur(x.ctypes, w.ctypes, y.ctypes) == 0
    np.testing.assert_array_equal(y, build(BLUR)(x, w))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
def test_float16_on_a_cpu_that_converts_it_in_software(tmp_path):
    export({"half": LAYERS["free"]}, target={"mcpu": "x86-64"}, out=tmp_path)
    assert "1 of 1 layers passed" in run_program(tmp_path / "selftest", "--no-timing")


def test_tvm_loads_the_module(output_directory, tmp_path):
    # In a process of its own, because TVM's thread pool pins its caller.
    script = """if True:
        import sys, numpy as np, tvm
        x, w = map(tvm.runtime.tensor, np.load(sys.argv[2]).values())
        y = tvm.runtime.empty(x.shape)
        tvm.runtime.load_module(sys.argv[1])["features_0_Conv"](x, w, y)
        np.save(sys.argv[3], y.numpy())
    """
    op = LAYERS["/features/0/Conv"]
    inputs = create_sample_inputs(op)
    np.savez(tmp_path / "in.npz", *inputs)
    run_program(
        sys.executable, "-c", script, output_directory / "kernels_tvm.so", tmp_path / "in.npz", tmp_path / "out.npy"
    )
    check_results(np.load(tmp_path / "out.npy"), compute_expected_outputs(op, inputs))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"layers": {}}, ValueError, "nothing to export"),
        ({"layers": [SMALL]}, TypeError, "must be a dict"),
        ({"layers": {"a": 1}}, TypeError, "'a' to 1"),
        ({"layers": {"a": BLUR.with_batch(5000)}, "target": "armv7"}, ValueError, "32-bit"),
        ({"target": "raspbery-pi-4"}, ValueError, "did you mean raspberry-pi-4"),
        ({"name": "../up"}, ValueError, "name must be"),
        ({"name": "m"}, ValueError, "system library"),
        ({"name": "dl"}, ValueError, "system library"),
        ({"name": "math"}, ValueError, "system header <math.h>"),
        ({"name": "argp"}, ValueError, "system header <argp.h>"),
        ({"name": "unwind", "cc": "cc"}, ValueError, "shadow"),
        ({"layers": {"a": SMALL.with_batch(10**12)}}, ValueError, "at batch 1000000000000"),
        ({"name": "tvmconv"}, ValueError, "reserved"),
        ({"cc": "no-such-cc"}, OSError, "cannot find the C compiler 'no-such-cc'"),
        ({"cc": "cc", "target": "armv7"}, OSError, "does not generate arm"),
        ({"cc": "cc -Wl,--no-such-option"}, OSError, "no-such-option"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        export(**{"layers": {"small": SMALL}, "target": "host", "out": tmp_path / "new/out"} | arguments)
    assert not list(tmp_path.iterdir())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_failure_keeps_an_earlier_export(output_directory):
    expected = read_files(output_directory)
    with pytest.raises(OSError, match="no-such-option"):
        export({"small": SMALL}, target="host", out=output_directory, cc="cc -Wl,--no-such-option")
    with pytest.raises(NotADirectoryError, match="not a directory"):
        export({"small": SMALL}, target="host", out=output_directory / "kernels.h/out")
    assert read_files(output_directory) == expected


def test_a_second_export_leaves_no_stale_file(output_directory, tmp_path):
    shutil.copytree(output_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "other_tvm.so").write_text("the user's")
    export({"small": SMALL}, target="host", out=tmp_path, cc="cc")
    assert not (tmp_path / "kernels_tvm.so").exists()
    assert "other_blur" in run_program(tmp_path / "other_selftest", "--no-timing")

    export({"small": SMALL}, target="host", out=tmp_path, name="other", cc="cc")
    assert sorted(path.name for path in tmp_path.glob("*selftest")) == ["kernels_selftest", "selftest"]
    assert "other_small" in run_program(tmp_path / "selftest", "--no-timing")
    assert (tmp_path / "other_tvm.so").read_text() == "the user's"


@pytest.mark.parametrize("file", ["kernels.h", "libkernels.a", "libkernels.so", "kernels_tvm.so", "selftest"])
def test_a_file_of_the_user_is_not_replaced(file, tmp_path):
    (tmp_path / file).write_text("the user's")
    with pytest.raises(FileExistsError, match=f"{file} exists there and was not generated by tvmconv"):
        export({"small": SMALL}, target="host", out=tmp_path, tvm_module=True)
    assert read_files(tmp_path) == {file: b"the user's"}


def test_without_a_cross_linker_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(OSError, match=r"tvmconv\[arm\]"):
        export({"small": SMALL}, target="armv7", out=tmp_path)


def test_the_export_command(tmp_path):
    layers, out = tmp_path / "layers.toml", tmp_path / "out"
    layers.write_text('[stem.pool]\nop = "max_pool2d"\ninput = [1, 4, 4, 3]\nwindow = 2\n')
    command = ["export", str(layers), "--target", "HOST", "--out", str(out), "--name", "call", "--cc", "cc"]
    failed = CliRunner().invoke(app, [*command, "--log", str(tmp_path / "missing.log")])
    assert (failed.exit_code, "missing.log" in failed.stderr, out.exists()) == (2, True, False)
    assert "[stem.pool] call_stem_pool()" in CliRunner().invoke(app, command).stdout
    assert "1 of 1 layers passed" in run_program(out / "selftest", "--no-timing")
