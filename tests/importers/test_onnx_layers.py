"""The layers that `bench`, `show` and `export` read from an ONNX model, and from a TFLite model by the same reader."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import create_array, create_model
from tflite_models import ModelBuilder, Table
from typer.testing import CliRunner

import tvmconv
from tvmconv import Conv2d, MaxPool2d, build
from tvmconv.cli import app
from tvmconv.layers import read_layers

SHAPE = (1, 8, 9, 10)
WEIGHTS = {"w": create_array(8, 2, 3, 3), "b": create_array(8)}
POOL = "y = MaxPool<kernel_shape=[2, 2]>"


@pytest.fixture
def save_model(tmp_path):
    def save(body, inputs=None, constants=WEIGHTS, **options):
        onnx.save(create_model(body, inputs or {"x": SHAPE}, constants), tmp_path / "net.ONNX", **options)
        return tmp_path / "net.ONNX"

    return save


def read_input_shapes(path, batch=None):
    return [layer.input_shape for layer in read_layers(path, batch).values()]


@pytest.mark.parametrize(
    "node",
    [
        "Conv<group=4, pads=[0, 1, 2, 0], strides=[2, 1], dilations=[1, 2]>(x, w, b)",
        'Conv<group=4, auto_pad="SAME_LOWER", strides=[2, 2]>(x, w, b)',
        "MaxPool<kernel_shape=[2, 3]>(x)",
        "MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)",
    ],
)
def test_layer_matches_the_reference(save_model, node):
    path, x = save_model(f"y = {node}"), create_array(*SHAPE)
    [layer] = read_layers(path).values()
    [expected] = ReferenceEvaluator(str(path)).run(None, {"x": x})
    np.testing.assert_allclose(build(layer)(*[x, *WEIGHTS.values()][: len(layer.inputs)]), expected, atol=1e-5)


def test_distinct_layers_with_a_symbolic_batch_and_absent_external_data(save_model):
    body = f"""["/features.0/Conv"] a = Conv<group=4, pads=[1, 1, 1, 1]>(x, w, b) r = Relu(a)
        [again] c = Conv<group=4, pads=[1, 1, 1, 1]>(r, w, b) {POOL}(c)"""
    path = save_model(body, {"x": ("N", 8, 9, 10)}, save_as_external_data=True, location="weights", size_threshold=0)
    path.with_name("weights").unlink()
    assert read_layers(path, 3) == {
        "features_0_Conv": Conv2d((3, 8, 9, 10), (8, 2, 3, 3), bias=True, padding=1, layout="NCHW"),
        "maxpool_3": MaxPool2d((3, 8, 9, 10), 2, stride=1, layout="NCHW"),
    }
    with pytest.raises(ValueError, match=r"'x' has a symbolic batch.*--batch"):
        read_layers(path)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("t = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)", (1, 8, 5, 6)),
        ("p = Concat<axis=0>(sides, sides) t = Pad(x, p)", (1, 8, 11, 14)),
        ('t = com.microsoft.FusedConv<group=4, activation="Relu">(x, w)', (1, 8, 7, 8)),
        ("q = QuantizeLinear(x, scale) t = DequantizeLinear(q, scale)", SHAPE),
    ],
)
def test_shape_after_other_nodes_with_all_data_external(save_model, body, expected):
    constants = WEIGHTS | {"sides": [0, 0, 1, 2], "scale": np.float32(1)}
    path = save_model(f"{body} {POOL}(t)", constants=constants, save_as_external_data=True, size_threshold=0)
    assert read_input_shapes(path)[-1] == expected


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.bfloat16])
def test_layer_keeps_its_dtype(save_model, dtype):
    body = f"c = Conv<group=4>(x, w) h = HardSigmoid(c) {POOL}(h)"
    path = save_model(body, {"x": np.zeros(SHAPE, dtype)}, {"w": WEIGHTS["w"].astype(dtype)})
    assert [layer.dtype for layer in read_layers(path).values()] == [np.dtype(dtype).name] * 2


def test_pool_gives_the_indices_of_onnx(save_model):
    path = save_model("y, i = MaxPool<kernel_shape=[2, 2]>(x)", {"x": (2, 3, 5, 6)})
    [layer] = read_layers(path).values()
    x = np.random.default_rng(0).standard_normal((2, 3, 5, 6), "float32")
    y, indices = build(tvmconv.workloads.from_description(*layer.describe(), batch=2))(x)
    np.testing.assert_array_equal(y, tvmconv.reference.max_pool2d(x, 2, stride=1, layout="NCHW"))
    np.testing.assert_array_equal(x.ravel()[indices], y)
    assert layer.grad_input().inputs[1].name == "x"


def test_pool_with_column_major_indices_is_skipped(save_model):
    with pytest.warns(UserWarning, match="storage_order=1"):
        assert len(read_layers(save_model(f"t, i = MaxPool<kernel_shape=[2, 2], storage_order=1>(x) {POOL}(t)"))) == 1


def test_layers_in_both_branches_of_an_if(save_model):
    body = """y = If<then_branch = a () => (p) { p = Conv<group=4>(x, w) },
        else_branch = b () => (q) { q = MaxPool<kernel_shape=[3, 3]>(x) }>(c)"""
    assert read_input_shapes(save_model(body, {"x": SHAPE, "c": np.array(True)})) == [SHAPE] * 2


def test_skipped_layers_are_listed(save_model):
    body = f"""[up] u = ConvTranspose(x, w)
        volume = Unsqueeze(x, axes) [cube] v = MaxPool<kernel_shape=[1, 2, 2]>(volume)
        [invalid] i = Conv<group=4, auto_pad="SAME">(x, w)
        c = local.Custom(x) [unknown] k = Conv<group=4>(c, w)
        [supported] {POOL}(x)"""
    path = save_model(body, {"x": (-1, 8, 9, 10)}, WEIGHTS | {"axes": [2]})
    result = CliRunner().invoke(app, ["show", str(path), "--batch", "2", "--target", "armv7"])
    assert result.exit_code == 0 and "[supported]" in result.stdout and "[2, 8, 9, 10]" in result.stdout
    reasons = ["ConvTranspose 'up': transposed", "'cube': it is 3-D", "'invalid': auto_pad", "'unknown': the shape"]
    assert [reason for reason in reasons if reason not in result.stderr] == []


@pytest.mark.parametrize("content", [b"", b"[block]\nop = 1"])
def test_file_that_is_no_model(tmp_path, content):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=r"^[^:]*net\.onnx: this is not an ONNX model"):
        read_layers(tmp_path / "net.onnx")


def test_symbolic_height_is_an_error_even_if_another_layer_is_fixed(save_model):
    path = save_model(f"t = GlobalAveragePool(x) c = Conv(t, w) {POOL}(z)", {"x": (1, 8, "H", "W"), "z": SHAPE})
    with pytest.raises(ValueError, match=r"the input 'x' has shape \(1, 8, 'H', 'W'\)"):
        read_layers(path)


def test_batch_applies_only_to_a_symbolic_batch(save_model):
    with pytest.raises(ValueError, match="fixed at 1"):
        read_layers(save_model(f"{POOL}(x)"), 4)
    with pytest.raises(ValueError, match="the input 'w' has shape"):
        read_layers(save_model("y = Conv(x, w)", {"x": ("N", 8, 9, 10), "w": ("K", 8, 3, 3)}, {}), 4)


def test_tflite_layers_are_nhwc(tmp_path):
    builder = ModelBuilder()
    x, y = builder.add_tensor("x", (1, 9, 10, 8)), builder.add_tensor("block/depthwise", (1, 5, 10, 16))
    w = builder.add_constant(create_array(1, 3, 3, 16))
    builder.add_operator("DEPTHWISE_CONV_2D", [x, w], [y], Table("DepthwiseConv2DOptions", StrideH=2, StrideW=1))
    (tmp_path / "net.tflite").write_bytes(builder.finish_subgraph([x], [y]).serialize())
    expected = Conv2d((1, 9, 10, 8), (3, 3, 1, 16), stride=(2, 1), padding="SAME")
    assert read_layers(tmp_path / "net.tflite") == {"block_depthwise": expected}
