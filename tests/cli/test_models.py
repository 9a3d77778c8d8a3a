"""`tvmconv run` and `tvmconv compile`."""

import contextlib
import ctypes
import json
import os
import pty
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from network_models import (
    SHAPE,
    assert_close,
    compute_conv,
    create_conv_model,
    invoke_cli,
    save_model,
    write_tuning_log,
)
from onnx_models import create_array, create_model
from tflite_models import ModelBuilder

import tvmconv
from tvmconv.cli import common
from tvmconv.compiler import network as network_module

X = create_array(*SHAPE)


@pytest.fixture(autouse=True)
def prepare_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(common, "ROUND_SECONDS", 1e-4)
    save_model("model.onnx", create_conv_model(("n", 4, "height", "width")))
    np.save("x.npy", X)


def reject_constant(text):
    raise ValueError(f"{text} is not JSON")


def run_json(*arguments):
    result = invoke_cli("run", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=reject_constant)


def assert_rejected(arguments, *expected_words):
    result = invoke_cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ") and all(word in line for word in expected_words), line


def create_negation(model_format, operator=None, signature=(-1, 3)):
    """Return a model file from x to y. A size of -1 in `signature` is symbolic."""
    if model_format == "onnx":
        shape = tuple(None if size < 0 else size for size in signature)
        return create_model(f"[y] y = {operator or 'Neg'}(x)", {"x": shape}).SerializeToString()
    builder = ModelBuilder()
    x, y = (builder.add_tensor(name, (1, 3), ShapeSignature=np.int32(signature)) for name in "xy")
    builder.add_operator(operator or "NEG", [x], [y])
    return builder.finish_subgraph([x], [y]).serialize()


def test_an_input_file_fixes_the_shape_and_the_output_is_saved():
    report = run_json("model.onnx", "--input", "x.npy", "--out", "results/new")
    expected, [output] = compute_conv(X), report["outputs"]
    assert_close(np.load("results/new/y.npy"), expected)
    assert (output["name"], output["shape"], output["file"]) == ("y", [1, 8, 6, 6], "results/new/y.npy")
    assert output["argmax"] == expected.argmax()
    assert [output[key] for key in ("min", "max", "mean")] == pytest.approx([0, expected.max(), expected.mean()], 1e-4)
    assert report["microseconds"] > 0 and report["profile"] is None


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_seeded_inputs_are_repeatable(model_format):
    (path := Path(f"neg.{model_format}")).write_bytes(create_negation(model_format))
    first, second = (run_json(path, "--shape", shape)["outputs"] for shape in ("2x3", "x=2x3"))
    assert first == second and first[0]["min"] < first[0]["max"]


def test_only_a_tflite_batch_defaults_to_one():
    for model_format in "onnx", "tflite":
        Path(f"neg.{model_format}").write_bytes(create_negation(model_format))
    assert run_json("neg.tflite")["outputs"][0]["shape"] == [1, 3]
    assert "float32 1x3" in invoke_cli("compile", "neg.tflite", "--target", "host", "--out", "library").stdout
    assert_rejected(["run", "neg.onnx"], "unresolved shape ?x3")


def test_several_inputs_by_name_and_by_position():
    save_model("sub.onnx", create_model('y = Sub("a=1", b)', {"a=1": SHAPE, "b": SHAPE}))
    np.save("c=0.npy", np.asfortranarray(2 * X, ">f4"))
    for first, second in ("x.npy", "c=0.npy"), ("c=0.npy", "a=1=x.npy"), ("b=c=0.npy", "x.npy"):
        run_json("sub.onnx", "--input", first, "--input", second, "--out", "results")
        np.testing.assert_array_equal(np.load("results/y.npy"), -X)


def test_profile_output_and_log_options():
    write_tuning_log(Path("tuning.log"), tvmconv.compile("model.onnx", [SHAPE], outputs=["c"]))
    arguments = "model.onnx", "--input", "x.npy", "--output", "c", "--profile", "--log", "tuning.log"
    report = run_json(*arguments)
    assert report["outputs"][0]["min"] < 0
    assert len(report["profile"]["stages"]) == report["stage_count"]
    text = invoke_cli("run", *arguments).stdout
    for part in "roofline", "conv 3x3", "output 'c': float32 1x8x6x6", f"1 of {report['stage_count']} stages used":
        assert part in text


@pytest.mark.parametrize(
    ("values", "expected"),
    [([[np.nan, np.inf, 2]], (-2, 2, 2)), ([[np.nan] * 3], (None, None, 3)), (np.empty((0, 3)), (None, None, 0))],
)
def test_non_finite_and_empty_outputs(values, expected):
    Path("neg.onnx").write_bytes(create_negation("onnx"))
    np.save("x.npy", np.float32(values))
    [output] = run_json("neg.onnx", "--input", "x.npy")["outputs"]
    assert (output["mean"], output["argmax"], output["non_finite_count"]) == expected
    assert invoke_cli("run", "neg.onnx", "--input", "x.npy").exit_code == 0


def test_tensor_names_stay_text_and_never_collide():
    names = ["../a/b", "a:b", "a_b", "A_B", "a_b_2", "\x1b[2J\n[/red]", "..", "-rf", "é" * 300, "x" * 300, "x" * 301]
    outputs = [f"y{index}" for index in range(len(names))]
    constants = {f"c{index}": np.float32(index) for index in range(len(names))}
    body = " ".join(f"{y} = Identity({c})" for y, c in zip(outputs, constants, strict=True))
    model = create_model(body, {}, constants, outputs=" ".join(outputs))
    for name, node, output in zip(names, model.graph.node, model.graph.output, strict=True):
        node.output[0] = output.name = name
    report = run_json(save_model("names.onnx", model), "--out", "results")
    paths = [Path(output["file"]) for output in report["outputs"]]
    assert [output["name"] for output in report["outputs"]] == names
    assert sorted(paths) == sorted(Path("results").glob("[A-Za-z0-9]*.npy"))
    assert len({path.name.lower() for path in paths}) == len(names) and paths[2].name == "a_b.npy"
    assert list(map(np.load, paths)) == list(range(len(names)))
    assert invoke_cli("run", "names.onnx").stdout.replace("\n", "").isprintable()


def test_only_earlier_outputs_are_replaced():
    Path("neg.onnx").write_bytes(create_negation("onnx"))
    for shape in "2x3", "1x3":
        run_json("neg.onnx", "--shape", shape, "--out", ".")
    assert np.load("y.npy").shape == (1, 3)
    assert_rejected(["run", "neg.onnx", "--input", "y.npy", "--out", "."], "y.npy", "is an input")
    np.save("y.npy", X)
    assert_rejected(["run", "neg.onnx", "--shape", "1x3", "--out", "."], "y.npy", "not saved by tvmconv")
    assert_rejected(["run", "neg.onnx", "--shape", "1x3", "--out", "y.npy"], "not a directory")
    assert_rejected(["run", "neg.onnx", "--shape", "1x3", "--out", "y.npy/results"], "y.npy is not a directory")
    np.testing.assert_array_equal(np.load("y.npy"), X)


def test_a_file_with_the_name_of_the_manifest_is_not_replaced():
    Path(".tvmconv.sha256").write_text("notes\n")
    assert_rejected(["run", "model.onnx", "--input", "x.npy", "--out", "."], "not a checksum file")
    assert Path(".tvmconv.sha256").read_text() == "notes\n"


def test_export_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("pool.toml").write_text('[pool]\nop = "max_pool2d"\ninput = [1, 4, 4, 8]\nwindow = 2\n')
    assert invoke_cli("export", "~/pool.toml", "--target", "host", "--out=~/library").exit_code == 0
    assert Path("library/kernels.h").is_file()


@pytest.mark.parametrize("command", [["run"], ["compile", "--target", "host", "--out", "library"]], ids=lambda c: c[0])
@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_an_invalid_model_is_reported_in_one_line(command, model_format, monkeypatch):
    path, content = Path(f"invalid.{model_format}"), create_negation(model_format)
    arguments = [*command, path]
    assert_rejected(arguments, path.name, "No such file")
    path.mkdir()
    assert_rejected(arguments, path.name, "directory")
    path.rmdir()
    for invalid_content, word in [
        (content[: len(content) // 2], "truncated"),
        (b"", "model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
        (create_negation(model_format, {"onnx": "com.microsoft.Attention", "tflite": "LSTM"}[model_format]), "'y'"),
        (create_negation(model_format, signature=(-1, -1)), "--shape"),
    ]:
        path.write_bytes(invalid_content)
        assert_rejected(arguments, path.name, word)
    path.write_bytes(content)
    for shape, word in ("2x4", "must be"), ("2x", "1x3x48x192"), ("z=2x3", "no input 'z'"), (f"{10**30}x3", "2^31"):
        assert_rejected([*arguments, "--shape", shape], word)
    assert_rejected([*arguments, "--shape", "2x3", "--shape", "2x3"], "2 times")
    assert_rejected([*arguments, "--output", "z"], "no tensor is named 'z'")
    monkeypatch.setitem(sys.modules, model_format, None)
    assert_rejected([*arguments, "--output", "x"], f"pip install 'tvmconv[{model_format}]'")
    assert not Path("library").exists()


def test_missing_or_truncated_external_data():
    save_model("model.onnx", create_conv_model(), save_as_external_data=True, location="weights.bin", size_threshold=0)
    os.truncate("weights.bin", 100)
    assert_rejected(["run", "model.onnx"], "weights.bin", "truncated")
    os.unlink("weights.bin")
    assert_rejected(["run", "model.onnx"], "weights.bin", "missing")


def test_an_invalid_input_file_is_reported_in_one_line():
    arguments, content = ["run", "model.onnx", "--input", "x.npy"], Path("x.npy").read_bytes()
    assert_rejected([*arguments, "--shape", "2x4x6x6"], "has shape 1x4x6x6, but must be 2x4x6x6")
    for array, word in (X[:, :3], "must be nx4xheightxwidth"), (X.astype("float64"), "float64"), ([None], "x.npy"):
        np.save("x.npy", array)
        assert_rejected(arguments, word)
    for invalid_content in b"", b"1,2,3\n" * 9, content[:40], content[:-1], content.replace(b"6)", b"6("):
        Path("x.npy").write_bytes(invalid_content)
        assert_rejected(arguments, "x.npy is not a .npy file")
    os.unlink("x.npy")
    assert_rejected(arguments, "x.npy", "No such file")


def test_the_progress_bar_appears_only_on_a_terminal(tmp_path):
    command = [sys.executable, "-m", "tvmconv", "run", "model.onnx", "--json", "--shape"]
    environment = os.environ | {"TERM": "xterm", "TVMCONV_CACHE_DIR": str(tmp_path / "cache")}
    reader, writer = pty.openpty()
    with subprocess.Popen([*command, "1x4x2x2"], stdout=subprocess.PIPE, stderr=writer, env=environment) as process:
        os.close(writer)
        screen = b""
        with open(reader, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # Linux ends it with EIO.
            while chunk := terminal.read(4096):
                screen += chunk
        assert json.load(process.stdout)["outputs"][0]["shape"] == [1, 8, 2, 2]
    assert b"Compiling" in screen and b"Generating code" in screen
    assert invoke_cli("run", "model.onnx", "--shape", "1x4x2x3").stderr == ""


def test_compile_writes_a_library_and_loads_no_code(monkeypatch):
    write_tuning_log(Path("tuning.log"), network := tvmconv.compile("model.onnx", [SHAPE]))
    expected_line = f"1 of {len(network.stages)} stages used a tuning record."
    monkeypatch.delattr(network_module.Network, "load_executable")
    options = "--target", "host", "--out", "library", "--shape", "1x4x6x6", "--name", "net", "--log", "tuning.log"
    result = invoke_cli("compile", "model.onnx", *options)
    assert "net_run()" in result.stdout and expected_line in result.stdout
    y = np.empty((1, 8, 6, 6), "float32")
    assert ctypes.CDLL(os.path.abspath("library/libnet.so")).net_run(X.ctypes, y.ctypes) == 0
    assert_close(y, compute_conv(X))


def test_export_of_a_model_points_to_compile():
    result = invoke_cli("export", save_model("model.onnx", create_conv_model()), "--target", "host", "--out", "library")
    assert "0 of 1 stages" in result.stdout and "tvmconv compile" in result.stdout


def test_the_demo_model_can_be_planned(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["write_mobilenet.py", "build/mobilenet.onnx"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/write_mobilenet.py"), run_name="__main__")
    network = tvmconv.compile("build/mobilenet.onnx", target="armv7")
    assert network.outputs == (("probabilities", (1, 1000), "float32"),)
