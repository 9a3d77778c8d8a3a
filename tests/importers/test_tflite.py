"""The TFLite importer's names, constants, subgraphs and errors."""

import contextlib

import numpy as np
import pytest
from tflite_models import ModelBuilder, Table, create_source, evaluate_model, to_int32

import tvmconv
from tvmconv.importers.tflite import import_graph, read_signature

X = np.arange(-3, 5, dtype="float32").reshape(2, 4)
W = np.float32([[1, 2, 0, 0], [0, 0, 0, 0], [0, 0, 3, 4], [5, 6, 7, 8]])


def create_chain(*operators, shape=(2, 4), **input_fields):
    """Return a model in which each of `operators` reads the previous result, and writes t0, t1 and so on."""
    builder = ModelBuilder()
    tensor = builder.add_tensor("x", shape, **input_fields)
    for index, operator in enumerate(operators):
        builder.add_operator(operator, [tensor], [tensor := builder.add_tensor(f"t{index}", shape)])
    return builder.finish_subgraph([0], [tensor])


def create_dense_layer(values, preparation=None, **constant_fields):
    builder = ModelBuilder()
    x, y = builder.add_tensor("x", (2, 4)), builder.add_tensor("y", (2, 4))
    w = builder.add_constant(values, **constant_fields)
    if preparation:
        builder.add_operator(preparation, [w], [w := builder.add_tensor("w", (4, 4))])
    builder.add_operator("FULLY_CONNECTED", [x, w, -1], [y], Table("FullyConnectedOptions"))
    return builder.finish_subgraph([x], [y]).serialize()


def create_sparsity(segments, indices, block_width=None):
    compressed = {"Format": 1, "ArraySegmentsType": 1, "ArrayIndicesType": 3}
    compressed["ArraySegments"] = Table("Int32Vector", Values=to_int32(*segments))
    compressed["ArrayIndices"] = Table("Uint8Vector", Values=np.uint8(indices))
    levels, fields = [Table("DimensionMetadata", DenseSize=4), Table("DimensionMetadata", **compressed)], {}
    if block_width:
        levels.append(Table("DimensionMetadata", DenseSize=block_width))
        fields["BlockMap"] = to_int32(1)
    return Table("SparsityParameters", TraversalOrder=to_int32(*range(len(levels))), DimMetadata=levels, **fields)


def get_error(content, outputs=None):
    with pytest.raises(ValueError, match=r"^model\.tflite: .*\Z") as caught:
        signature = read_signature(create_source(content), outputs)
        import_graph(create_source(content), {info.name: info.shape for info in signature.inputs}, outputs)
    return str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        create_dense_layer(W, is_external=True),
        create_dense_layer(W.astype("float16"), "DEQUANTIZE"),
        create_dense_layer(
            W[W != 0], "DENSIFY", shape=(4, 4), Sparsity=create_sparsity([0, 2, 2, 4, 8], [0, 1, 2, 3] * 2)
        ),
        create_dense_layer(
            W[W != 0], "DENSIFY", shape=(4, 4), Sparsity=create_sparsity([0, 1, 1, 2, 4], [0, 1] * 2, 2)
        ),
    ],
    ids=["by_offset", "float16", "sparse", "block_sparse"],
)
def test_weight_formats(content):
    np.testing.assert_array_equal(evaluate_model(content, X)["y"], X @ W.T, strict=True)


def test_symbolic_sizes_follow_the_input():
    content = create_chain("RELU", shape=(1, 4), ShapeSignature=to_int32(-1, 4)).serialize()
    assert read_signature(create_source(content)).inputs == (("x", (None, 4), "float32"),)
    np.testing.assert_array_equal(evaluate_model(content, X)["t0"], X.clip(0))


@pytest.mark.parametrize(("outputs", "expected"), [(None, "scores"), (["scores"], "scores"), (["t0"], "t0")])
def test_signature_names_replace_tensor_names(outputs, expected):
    inputs, results = ([Table("TensorMap", Name=name, TensorIndex=i)] for i, name in enumerate(["image", "scores"]))
    content = create_chain("RELU").serialize(SignatureDefs=[Table("SignatureDef", Inputs=inputs, Outputs=results)])
    signature = read_signature(create_source(content), outputs)
    assert [info.name for info in signature.inputs + signature.outputs] == ["image", expected]


def test_missing_and_repeated_names_become_unique():
    builder = ModelBuilder()
    a, b, total, product = (builder.add_tensor(name, (2,)) for name in ("", "", "y", "y"))
    builder.add_operator("ADD", [a, b], [total])
    builder.add_operator("MUL", [a, b], [product])
    signature = read_signature(create_source(builder.finish_subgraph([a, b], [total, product]).serialize()))
    assert [info.name for info in signature.inputs + signature.outputs] == ["tensor_0", "tensor_1", "y", "y_3"]


def create_composite(decomposition_index, operator):
    builder = ModelBuilder()
    options = Table("StableHLOCompositeOptions", Name="test", DecompositionSubgraphIndex=decomposition_index)
    for name, operator_options in [("STABLEHLO_COMPOSITE", options), (operator, None)]:
        builder.add_operator(
            name, [builder.add_tensor("x", (2, 4))], [builder.add_tensor("y", (2, 4))], operator_options
        )
        builder.finish_subgraph([0], [1])
    return builder.serialize()


def test_composite_is_inlined():
    np.testing.assert_array_equal(evaluate_model(create_composite(1, "NEG"), X)["y"], -X)
    assert "recursive" in get_error(create_composite(0, "NEG"))
    assert "WHILE 'y': control flow" in get_error(create_composite(1, "WHILE"))


def test_unsupported_nodes_are_listed_together_and_can_be_cut():
    content = create_chain("NEG", "IF", "LSTM", "RELU", "CUSTOM:TFLite_Detection_PostProcess", "RFFT2D").serialize()
    message = get_error(content)
    for part in [
        "IF 't1': control flow",
        "LSTM 't2': recurrent",
        "'t4': its result's shape",
        "RFFT2D 't5'",
        "--output",
    ]:
        assert part in message
    np.testing.assert_array_equal(evaluate_model(content, X, ["t0"])["t0"], -X)


def test_data_dependent_shape_is_refused():
    builder = ModelBuilder()
    x, shape, y = builder.add_tensor("x", (4,)), builder.add_tensor("shape", (2,), "int32"), builder.add_tensor("y", ())
    builder.add_operator("RESHAPE", [x, shape], [y])
    assert "RESHAPE 'y': its operand shape depends" in get_error(builder.finish_subgraph([x, shape], [y]).serialize())


def test_quantised_weights_are_refused():
    quantization = Table("QuantizationParameters", Scale=np.float32([0.5]), ZeroPoint=np.int64([0]))
    assert "FULLY_CONNECTED 'y': quantised" in get_error(
        create_dense_layer(W.astype("int8"), Quantization=quantization)
    )


def test_constant_with_too_few_bytes_is_named():
    assert "'constant1'" in get_error(create_dense_layer(W[:3], shape=(4, 4)))


def test_other_files_are_refused():
    assert "not a TFLite model" in get_error(b"")
    assert "Git LFS" in get_error(b"version https://git-lfs.github.com/spec/v1\n")


def test_truncated_file_is_refused():
    content = create_dense_layer(W)
    for size in range(8, len(content) - 8, 7):
        assert "truncated or damaged" in get_error(content[:size])
    assert "truncated or damaged" in get_error(create_dense_layer(W, is_external=True)[:-1])


def test_damaged_file_raises_only_value_error():
    content, import_count = create_dense_layer(W.astype("float16"), "DEQUANTIZE"), 0
    for index in range(len(content)):
        with contextlib.suppress(ValueError):
            source = create_source(content[:index] + b"\xfe" + content[index + 1 :])
            import_graph(source, {info.name: (2, 4) for info in read_signature(source).inputs})
            import_count += 1
    assert 0 < import_count < len(content)


def test_compiled_file_matches_numpy(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(create_dense_layer(W.astype("float16"), "DEQUANTIZE"))
    np.testing.assert_array_equal(tvmconv.compile(path)(X), X @ W.T, strict=True)
