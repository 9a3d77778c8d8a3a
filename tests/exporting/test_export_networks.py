"""Exported networks, on this machine and on emulated boards."""

import ctypes
import dataclasses
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from exported import get_emulator_command, require_programs, require_zig, run_program

import tvmconv
from tvmconv.exporting import artifacts, selftest
from tvmconv.graph.evaluation import evaluate_graph
from tvmconv.toolchain.targets import TARGETS

pytestmark = require_programs("cc", "c++", "nm")

EXAMPLE = Path(__file__).parents[2] / "examples/board/classify.c"
# The first MatMul is a parallel stage with scratch memory on each thread.
CLASSIFIER = """
classifier (float[N, 3, 32, 32] image) => (float[N, 10] logits) {
    stem = Conv <pads = [1, 1, 1, 1]> (image, stem_weights)
    active = Relu (stem)
    blurred = Conv <group = 12, pads = [1, 1, 1, 1]> (active, blur_weights)
    sum = Add (blurred, active)
    product = MatMul (sum, active)
    halved = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (product)
    mean = GlobalAveragePool (halved)
    features = Flatten (mean)
    logits = MatMul (features, class_weights)
}
"""
# Integer and boolean outputs, NaN and infinities, float16, a constant output and an unused input.
MIXED_OUTPUTS = """
mixed (uint8[1, 5, 20, 21] pixels, float16[3] half, float[2] unused)
    => (int64[1, 1, 20, 21] labels, bool[1, 5, 20, 21] mask, float[1, 5, 20, 21] logarithm, float16[3] exponential,
        float threshold) {
    x = Cast <to = 1> (pixels)
    threshold = Constant <value_float = 100.0> ()
    labels = ArgMax <axis = 1> (x)
    mask = Less (x, threshold)
    centered = Sub (x, threshold)
    logarithm = Log (centered)
    exponential = Exp (half)
}
"""


def parse_model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def create_classifier(sign=1):
    shapes = {"stem_weights": (12, 3, 3, 3), "blur_weights": (12, 1, 3, 3), "class_weights": (12, 10)}
    weights = {name: np.random.default_rng(0).standard_normal(shape, "float32") for name, shape in shapes.items()}
    return parse_model(CLASSIFIER, **weights | {"class_weights": sign * weights["class_weights"]})


@pytest.fixture(scope="module")
def network():
    return tvmconv.compile(create_classifier(), [(1, 3, 32, 32)])


@pytest.fixture(scope="module")
def output_directory(network, tmp_path_factory):
    path = tmp_path_factory.mktemp("network")
    tvmconv.export(tvmconv.compile(create_classifier(-1), [(1, 3, 32, 32)]), out=path, name="other", cc="cc")
    result = tvmconv.export(network, out=path)
    assert (result, result.stage_count, result.tuned_stage_count) == ({"model": "model_run"}, len(network.stages), 0)
    return path


def test_the_header_describes_each_tensor(output_directory):
    header = (output_directory / "model.h").read_text()
    assert "int model_run(const float *image, float *logits);" in header
    assert 'float32[1, 3, 32, 32]  3072 elements, named "image"' in header
    assert "model_output0_element_count = 10" in header


def test_the_library_gives_the_bits_of_the_python_network(network, output_directory):
    x, y = np.random.default_rng(1).standard_normal((1, 3, 32, 32), "float32"), np.empty((1, 10), "float32")
    assert ctypes.CDLL(output_directory / "libmodel.so").model_run(x.ctypes, y.ctypes) == 0
    np.testing.assert_array_equal(y, network(x))


def test_two_networks_in_one_program(output_directory, tmp_path):
    source, program = Path(__file__).with_name("network_client.c"), tmp_path / "client"
    options = "-Wall", "-Werror", "-Wl,--wrap=posix_memalign", f"-I{output_directory}", "-o", program
    run_program("cc", *options, source, *output_directory.glob("*.a"), "-pthread", "-lm")
    run_program(program)


def test_the_weights_are_read_only_and_private(output_directory):
    symbols = run_program("nm", "--defined-only", "--extern-only", output_directory / "libmodel.a")
    assert " R tvmconv_private_model_weights\n" in symbols
    public = {"model_run", "model_set_num_threads", "model_get_num_threads"}
    assert set(re.findall(r"^\w+ \w (?!tvmconv_private_model_)(.*)", symbols, re.MULTILINE)) == public
    assert (
        set(
            run_program(
                "nm", "--dynamic", "--defined-only", "--format=just-symbols", output_directory / "libmodel.so"
            ).split()
        )
        == public
    )


def test_the_selftest_passes_and_prints_the_time(output_directory):
    assert re.search(r"model_run +ok .* us\n1 of 1 networks passed", run_program(output_directory / "selftest"))


def test_the_selftest_detects_one_corrupted_bit_of_a_weight(output_directory, tmp_path):
    content, program = bytearray((output_directory / "selftest").read_bytes()), tmp_path / "selftest"
    content[content.index(create_classifier().graph.initializer[0].raw_data[:4])] ^= 1
    program.write_bytes(content)
    program.chmod(0o700)
    assert "FAILED: the weights" in run_program(program, status=1)


@pytest.mark.parametrize("fault", ["instruction", "packing"])
def test_the_selftest_detects_a_miscompiled_network(fault, network, tmp_path, monkeypatch):
    create_object, compile_network = artifacts.linkage.create_standalone_object, artifacts.compile_network

    def replace_additions(ir, *arguments):
        return create_object(ir.replace(" = fadd ", " = fsub "), *arguments)

    def shift_weights(*arguments, **options):
        code = compile_network(*arguments, **options)
        return dataclasses.replace(code, constants=code.constants[4:] + code.constants[:4])

    if fault == "instruction":
        monkeypatch.setattr(artifacts.linkage, "create_standalone_object", replace_additions)
    else:
        monkeypatch.setattr(artifacts, "compile_network", shift_weights)
    tvmconv.export(network, out=tmp_path, cc="cc")
    assert re.search("FAILED: .* of logits", run_program(tmp_path / "selftest", status=1))


@pytest.mark.parametrize(
    ("output_index", "perturb", "status"),
    [
        (0, lambda labels: labels + (np.arange(labels.size) < 4), 0),
        (0, lambda labels: labels + (np.arange(labels.size) < 5), 1),
        (2, lambda logarithm: logarithm * 1.00005, 0),
        (2, lambda logarithm: logarithm * 1.0002, 1),
        (2, lambda logarithm: np.where(np.isinf(logarithm), np.nan, logarithm), 1),
    ],
)
def test_the_selftest_tolerates_only_rounding_errors_and_rare_ties(
    output_index, perturb, status, tmp_path, monkeypatch
):
    def perturb_expected_outputs(graph, arrays):
        outputs = evaluate_graph(graph, arrays)
        outputs[output_index] = perturb(outputs[output_index].ravel())
        return outputs

    monkeypatch.setattr(selftest, "evaluate_graph", perturb_expected_outputs)
    tvmconv.export(tvmconv.compile(parse_model(MIXED_OUTPUTS)), out=tmp_path, cc="cc")
    assert ("FAILED" in run_program(tmp_path / "selftest", "--no-timing", status=status)) == bool(status)


def test_tensor_names_stay_text(tmp_path):
    names = ["*/ #error\n??/", "class", "a.b", "a/b", "model_run", "model_input0_element_count", "call", "EOF", "é"]
    values = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in names]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Sum", names[1:], names[:1])], "sum", values[1:], values[:1])
    onnx.save(onnx.helper.make_model(graph), path := tmp_path / "a\\\n#error.onnx")
    tvmconv.export(tvmconv.compile(path), out=tmp_path, cc="cc")
    run_program("c++", "-fsyntax-only", "-Wall", "-Werror", "-include", "cstdio", "-x", "c++", tmp_path / "model.h")
    run_program(tmp_path / "selftest", "--no-timing")


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        (None, {}, "'image' has the unresolved shape Nx3x32x32"),
        ((1, 3, 32, 32), {"tvm_module": True}, "tvm_module=True is for layers"),
        ((1, 3, 32, 32), {"name": "omp_get"}, "reserved"),
        pytest.param((40000, 3, 32, 32), {}, "32-bit target", marks=require_zig),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(shape, arguments, message, tmp_path):
    network = tvmconv.compile(create_classifier(), shape and [shape], target="armv7")
    with pytest.raises(ValueError, match=message):
        tvmconv.export(network, out=tmp_path / "out", **arguments)
    assert not list(tmp_path.iterdir())


@require_zig
@pytest.mark.parametrize("board", ["raspberry-pi-4", "armv7"])
def test_networks_pass_on_the_board(board, network, tmp_path):
    qemu = get_emulator_command(TARGETS[board]["mcpu"])
    for source_network in network, tvmconv.compile(parse_model(MIXED_OUTPUTS), target=board):
        tvmconv.export(source_network, target=board, out=tmp_path)
        assert "1 of 1 networks passed" in run_program(*qemu, tmp_path / "selftest", "--threads", "3", "--no-timing")


def test_the_example_prints_the_top_class(network, output_directory, tmp_path):
    x, program = np.random.default_rng(2).standard_normal((1, 3, 32, 32), "float32"), tmp_path / "classify"
    x.tofile(tmp_path / "input.bin")
    library = output_directory / "libmodel.a"
    run_program("cc", "-Wall", "-Werror", EXAMPLE, f"-I{output_directory}", library, "-pthread", "-lm", "-o", program)
    assert run_program(program, tmp_path / "input.bin") == f"class {network(x).argmax()}\n"
