"""Whole ONNX files: their signature, their stored data, and the errors for damaged or unsupported ones."""

import numpy as np
import onnx
import pytest
from onnx_models import create_array, create_model, create_source, evaluate_model, import_model

from tvmconv.importers.onnx import import_graph, read_signature
from tvmconv.importers.source import TensorInfo

X, W = create_array(2, 64), create_array(64)


def save_with_external_data(directory, location="weights"):
    directory.mkdir(exist_ok=True)
    model = create_model("y = Add(x, w)", {"x": X}, {"w": W})
    onnx.save(model, directory / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    model.graph.initializer[0].external_data[0].value = location
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    return directory / "model.onnx"


def test_signature_omits_initializers_and_keeps_symbolic_sizes():
    source = create_source(create_model("y = Add(x, w)", {"w": W, "x": ("N", -1, 64)}, {"w": W}))
    assert read_signature(source, None).inputs == (TensorInfo("x", ("N", None, 64), "float32"),)
    assert import_graph(source, {"x": (3, 5, 64)}, None).outputs["y"].shape == (3, 5, 64)


def test_stale_value_info_is_ignored():
    model = onnx.shape_inference.infer_shapes(create_model("t = Relu(x) s = Shape(t) y = Neg(s)", {"x": (1, 4)}))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 7
    assert import_model(model).outputs["y"].value.tolist() == [-7, -4]


def test_unsorted_nodes_and_local_functions():
    function = """<domain: "local", opset_import: ["": 22]>
        Leak<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    model = create_model("y = local.Leak<slope=0.5>(t) t = local.Leak<slope=0.25>(x)", {"x": X}, functions=function)
    np.testing.assert_array_equal(evaluate_model(model, {"x": X})[0], np.where(X < 0, X / 8, X))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializer_and_constant(indices):
    values = onnx.numpy_helper.from_array(np.float32([2, 3]), "a")
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.int64(indices)), [2, 3])
    model = create_model("y = Add(a, b)", {})
    model.graph.sparse_initializer.append(sparse)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["b"], sparse_value=sparse))
    assert import_model(model).outputs["y"].value.tolist() == [[0, 4, 0], [0, 0, 6]]


def test_float16_is_computed_in_float32():
    x = np.float16([60000, 1])
    model = create_model("t = Mul(x, w) u = Cast<to=10>(t) y = Div(u, w)", {"x": x}, {"w": np.float16(4)})
    np.testing.assert_array_equal(evaluate_model(model, {"x": x})[0], x, strict=True)
    assert [node.op for node in import_model(model).nodes if node.dtype == "float16"] == ["input", "cast"]
    assert import_model(model, ["t"]).outputs["t"].dtype == "float16"


@pytest.mark.parametrize("batch", [1, 2])
def test_if_with_a_condition_that_follows_from_shapes(batch):
    body = """s = Shape<end=1>(x) c = Equal(s, one) r = Relu(x)
        y = If<then_branch = a () => (float[?] p) { p = Squeeze(r) }, else_branch = b () => (q) { q = Mul(r, w) }>(c)"""
    x = X[:batch]
    [actual] = evaluate_model(create_model(body, {"x": x}, {"one": [1], "w": W}), {"x": x})
    np.testing.assert_array_equal(actual, x[0].clip(0) if batch == 1 else x.clip(0) * W, strict=True)


UNSUPPORTED_TAIL = """features = Relu(x)
    [memory] states = RNN<hidden_size=2>(features, w, r)
    [padder] padded = Pad<mode="mirror">(states, pads)
    [filter] y = NonMaxSuppression(boxes, padded)
    [quantizer] z = DequantizeLinear(packed, scale)"""


def create_unsupported_model(batch):
    constants = {"w": create_array(1, 2, 4), "r": create_array(1, 2, 2), "pads": [0] * 8, "scale": np.float32(1)}
    model = create_model(UNSUPPORTED_TAIL, {"x": (batch, 1, 4), "boxes": (1, 2, 4)}, constants, outputs="y z")
    model.graph.initializer.append(onnx.helper.make_tensor("packed", onnx.TensorProto.INT4, [2], [1, 2]))
    return create_source(model)


@pytest.mark.parametrize("batch", [3, "N"])
def test_one_message_lists_every_unsupported_node(batch):
    with pytest.raises(ValueError, match=r"^model\.onnx: cannot compile .*--output$") as error:
        read_signature(create_unsupported_model(batch), None)
    reasons = ["RNN 'memory': recurrent", "NonMaxSuppression 'filter': its output shape", "'quantizer': quantised"]
    assert all(reason in str(error.value) for reason in reasons)
    assert ("Pad 'padder': mode is 'mirror'" in str(error.value)) == (batch == 3)


def test_outputs_cut_the_model():
    source = create_unsupported_model("N")
    signature = read_signature(source, ["features"])
    assert [info.name for info in signature.inputs] == ["x"]
    assert signature.outputs == (TensorInfo("features", (None, None, None), "float32"),)
    assert import_graph(source, {"x": (2, 1, 4)}, ["features"]).outputs["features"].op == "relu"
    with pytest.raises(ValueError, match="no tensor is named 'feature'; did you mean 'features'"):
        read_signature(source, ["feature"])


@pytest.mark.parametrize(("opset", "reason"), [(5, "opset 5 is older than 7"), (999, "opset 999 is newer")])
def test_opset_out_of_range(opset, reason):
    with pytest.raises(ValueError, match=reason):
        import_model(create_model("y = Add(x, x)", {"x": X}, opset=opset))


@pytest.mark.parametrize(
    ("body", "reason"),
    [("y = Relu(missing)", "'missing' is not an input"), ("y = Relu(t) t = Relu(y)", "not a valid ONNX model")],
)
def test_invalid_graph(body, reason):
    with pytest.raises(ValueError, match=rf"^model\.onnx: .*{reason}"):
        import_model(create_model(body, {"x": X}))


def test_every_truncation_is_one_error(tmp_path):
    model = create_model("y = Add(x, w)", {"x": (2,)}, {"w": W[:2]})
    del model.opset_import[1:]
    content = model.SerializeToString()
    for size in range(content.index(model.opset_import[0].SerializeToString(), model.graph.ByteSize())):
        (tmp_path / "model.onnx").write_bytes(content[:size])
        with pytest.raises(ValueError, match=r"^model\.onnx: this is not an ONNX model, or it is truncated.*$"):
            import_model(tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["model.onnx", "weights"])
def test_git_lfs_pointer(tmp_path, name):
    path = save_with_external_data(tmp_path)
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 256\n")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        import_model(path)


def test_external_data(tmp_path):
    path = save_with_external_data(tmp_path)
    assert read_signature(create_source(path), None).external_files == ("weights",)
    np.testing.assert_array_equal(evaluate_model(path, {"x": X})[0], X + W)
    (tmp_path / "weights").write_bytes(bytes(8))
    with pytest.raises(ValueError, match=r"^model\.onnx: tensor 'w': cannot read .*weights': it is truncated"):
        import_model(path)
    (tmp_path / "weights").unlink()
    with pytest.raises(ValueError, match=r"^model\.onnx: tensor 'w': cannot read .*weights': No such file"):
        import_model(path)


@pytest.mark.parametrize("location", ["../outside", "{directory}/outside", "link"])
def test_external_data_must_be_in_the_model_directory(tmp_path, location):
    path = save_with_external_data(tmp_path / "model", location.format(directory=tmp_path))
    W.tofile(tmp_path / "outside")
    (tmp_path / "model/link").symlink_to(tmp_path / "outside")
    with pytest.raises(ValueError, match="outside the base directory"):
        read_signature(create_source(path), None)
