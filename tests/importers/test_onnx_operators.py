"""Each converter's graph, evaluated with NumPy, against ONNX's reference implementation or explicit values."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import create_array, create_model, evaluate_model, import_model

X = create_array(2, 4, 5, 6)
CONSTANTS = {
    "w": create_array(6, 2, 3, 2),
    "w_1d": create_array(6, 2, 3),
    "w_transposed": create_array(4, 6, 3, 2),
    "w_transposed_1d": create_array(4, 6, 3),
    "matrix": create_array(6, 3),
    "per_column": create_array(6),
    "per_channel": create_array(4),
    "positive": abs(create_array(4, seed=1)) + 0.1,
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "three": np.float32(3),
    "six": np.float32(6),
    "scales": np.float32([1, 1, 0.5, 2.5]),
}


def create_ints(**values):
    """Return Constant nodes as text."""
    return " ".join(f"{name} = Constant<value_ints={list(value)}>()" for name, value in values.items()) + " "


TO_1D = create_ints(shape=[0, 0, -1]) + "t = Reshape(x, shape) "
UNARY_OPERATORS = """
    Abs Atan Ceil Cos Erf Exp Floor IsNaN IsInf Round Sigmoid Sign Sin Softplus Tanh HardSwish Relu Neg Identity
    Reciprocal LeakyRelu Elu Mish Softsign ThresholdedRelu HardSigmoid Swish Gelu Selu Celu Dropout Softmax LogSoftmax
    GlobalAveragePool GlobalMaxPool Flatten Transpose Shape Size ArgMax ArgMin LpNormalization Trilu
""".split()  # noqa: SIM905
BINARY_OPERATORS = ["Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean", "PRelu", "Mod", "Mod<fmod=1>"]
COMPARISONS = ["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"]
REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]
LATEST_OPSET_CASES = [
    *(f"y = {name}(x)" for name in UNARY_OPERATORS),
    *(f"y = {name}(x, per_column)" for name in BINARY_OPERATORS + COMPARISONS),
    *(f"a = Less(x, half) b = Less(per_column, x) y = {name}(a, b)" for name in ("And", "Or", "Xor")),
    *(create_ints(axes=[-1, 1]) + f"y = Reduce{name}<keepdims=0>(x, axes)" for name in REDUCTIONS),
    *(f"y = Reduce{name}<noop_with_empty_axes=1>(x)" for name in ("Sum", "L1", "SumSquare")),
    *(f"t = Abs(x) y = {name}" for name in ("Log(t)", "Sqrt(t)", "Pow(t, half)", "Pow(t, x)", "ReduceLogSum(t)")),
    "a = Less(x, half) b = Not(a) y = Where(b, x, per_column)",
    "y = Pow(x, three)",
    "y = Clip(x, zero, six)",
    "y = Clip(x, zero)",
    'y = Clip(x, "", half)',
    "y = Clip(x, three, half)",
    "y = Swish<alpha=1.7>(x)",
    'y = Gelu<approximate="tanh">(x)',
    "y = Celu<alpha=2.0>(x)",
    "t = Mul(x, six) i = Cast<to=6>(t) y = CastLike(i, x)",
    "t = Round(x) y = ArgMax<axis=-1, select_last_index=1, keepdims=0>(t)",
    "y = MatMul(x, matrix)",
    "y = MatMul(x, per_column)",
    "t = Flatten<axis=3>(x) y = Gemm<alpha=0.5, beta=3.0, transA=1>(t, t, per_column)",
    'y = Einsum<equation="nchw,wk->knh">(x, matrix)',
    'y = Einsum<equation="nchw,ndhw,d->ncd">(x, x, per_channel)',
    'y = Einsum<equation="dcba">(x)',
    "y = BatchNormalization(x, per_channel, positive, per_channel, positive)",
    "y = InstanceNormalization(x, per_channel, positive)",
    "y = GroupNormalization<num_groups=2>(x, per_channel, positive)",
    "y = LayerNormalization<axis=2>(x, per_column, per_column)",
    "y = RMSNormalization(x, per_column)",
    "y = LpNormalization<p=1, axis=1>(x)",
    "y = Conv<group=2, pads=[0, 1, 2, 0], strides=[2, 1], dilations=[1, 2]>(x, w, per_column)",
    'y = Conv<group=2, auto_pad="SAME_LOWER", strides=[2, 1]>(x, w)',
    TO_1D + "y = Conv<group=2, pads=[1, 2], strides=[3], dilations=[2]>(t, w_1d)",
    "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2]>(x, w_transposed, per_column)",
    "y = ConvTranspose<dilations=[2, 2]>(x, w_transposed)",
    'y = ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER">(x, w_transposed)',
    "y = ConvTranspose<strides=[2, 2], output_shape=[12, 13]>(x, w_transposed)",
    TO_1D + "y = ConvTranspose<strides=[2], pads=[1, 0]>(t, w_transposed_1d)",
    "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)",
    "v, y = MaxPool<kernel_shape=[2, 3], strides=[2, 2]>(x)",
    "v, y = MaxPool<kernel_shape=[2, 3], strides=[2, 2], storage_order=1>(x)",
    TO_1D + "y = MaxPool<kernel_shape=[3], strides=[2]>(t)",
    "y = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)",
    "y = AveragePool<kernel_shape=[2, 2], dilations=[2, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)",
    create_ints(shape=[2, 2, 2, 5, 6])
    + "t = Reshape(x, shape) y = AveragePool<kernel_shape=[2, 3, 1], strides=[1, 2, 1], pads=[1, 0, 0, 0, 1, 0]>(t)",
    TO_1D + 'y = AveragePool<kernel_shape=[4], auto_pad="SAME_UPPER", count_include_pad=1>(t)',
    *(
        f'y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}">(x, "", scales)'
        for mode in ("nearest", "linear", "cubic")
        for coordinates in ("half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")
    ),
    'y = Resize<mode="linear", antialias=1>(x, "", scales)',
    create_ints(s=[1, 4])
    + 'y = Resize<axes=[2, 3], coordinate_transformation_mode="pytorch_half_pixel">(x, "", "", s)',
    create_ints(s=[8, 8]) + 'y = Resize<axes=[-1, 2], keep_aspect_ratio_policy="not_larger">(x, "", "", s)',
    create_ints(s=[-1, 1], e=[-100, 100], a=[-1, 1], t=[-2, 2]) + "y = Slice(x, s, e, a, t)",
    "a, b, y = Split<axis=2, num_outputs=3>(x)",
    create_ints(s=[1, 3]) + "a, y = Split<axis=1>(x, s)",
    *(
        create_ints(p=[2, -1, 1, 2], a=[-1, 2]) + f'y = Pad<mode="{mode}">(x, p, half, a)'
        for mode in ("constant", "reflect", "edge", "wrap")
    ),
    create_ints(p=[-7, 3], a=[3]) + "y = Pad(x, p, half, a)",
    create_ints(i=[3, -1, 0]) + "y = Gather<axis=2>(x, i)",
    "i = ArgMax<keepdims=0>(per_column) y = Gather<axis=3>(x, i)",
    "i = Constant<value=int64[1, 1, 2, 2] {5, -1, 0, 2}>() y = GatherElements<axis=3>(x, i)",
    "i = ArgMax<axis=-3>(x) y = GatherElements<axis=-3>(x, i)",
    "i = Constant<value=int64[2, 2] {3, -1, 0, 2}>() y = GatherND<batch_dims=1>(x, i)",
    "i = Constant<value=int64[3] {1, 2, -1}>() y = ScatterND(x, i, per_column)",
    create_ints(i=[4, 0, 5, 2]) + "y = ScatterElements(per_column, i, per_channel)",
    create_ints(r=[1, 2, 1, 3]) + "y = Tile(x, r)",
    create_ints(s=[3, 1, 1, 5, 1]) + "y = Expand(x, s)",
    create_ints(a=[-1, 0], b=[0]) + "t = Unsqueeze(x, a) y = Squeeze(t, b)",
    "y = Concat<axis=-2>(x, x, x)",
    *(f'y = DepthToSpace<blocksize=2, mode="{mode}">(x)' for mode in ("DCR", "CRD")),
    *(
        create_ints(s=[1, 2, 20, 6]) + f't = Reshape(x, s) y = SpaceToDepth<blocksize=2, mode="{mode}">(t)'
        for mode in ("DCR", "CRD")
    ),
    "s = Shape<start=-2>(x) c = ConstantOfShape<value=float[1] {2}>(s) y = Mul(x, c)",
    "r = Range(zero, three, half) y = Add(x, r)",
    "t = Less(per_column, zero) y = NonZero(t)",
    *(
        f"a = Constant<value_int=-1>() y = CumSum<exclusive={flags // 2}, reverse={flags % 2}>(per_column, a)"
        for flags in range(4)
    ),
]
OLDER_OPSET_CASES = [
    (7, "y = Clip<min=-0.5>(x)"),
    (7, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)"),
    (7, "a, y = Split<axis=1, split=[1, 3]>(x)"),
    (7, "y = Pad<pads=[0, 0, 1, 2, 0, 0, 3, 0], value=2.0>(x)"),
    (7, "y = Dropout<ratio=0.3>(x)"),
    (11, "t = Unsqueeze<axes=[-1, 0]>(x) y = Squeeze<axes=[0]>(t)"),
    (11, "y = ReduceSum<axes=[2], keepdims=0>(x)"),
    (13, "y = ReduceMean<axes=[2, 3]>(x)"),
    (13, "a, y = Split<axis=3>(x)"),
]


def evaluate_text(body, x=X, constants=CONSTANTS, **options):
    [y] = evaluate_model(create_model(body, {"x": x}, constants, **options), {"x": x})
    return y


@pytest.mark.parametrize(("opset", "body"), [*((28, body) for body in LATEST_OPSET_CASES), *OLDER_OPSET_CASES])
def test_operator_matches_the_reference(opset, body):
    model = create_model(body, {"x": X}, CONSTANTS, opset=opset)
    [expected], [actual] = ReferenceEvaluator(model).run(None, {"x": X}), evaluate_model(model, {"x": X})
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(("opset", "axes"), [(11, (1, 2, 3)), (13, 3)])
def test_softmax_coerces_to_a_matrix_before_opset_13(opset, axes):
    expected = np.exp(X) / np.exp(X).sum(axes, keepdims=True)
    np.testing.assert_allclose(evaluate_text("y = Softmax(x)", opset=opset), expected, rtol=1e-5)


def test_group_normalization_scales_each_group_in_opset_18():
    scale, groups = np.float32([2, 3]), X.reshape(2, 2, -1)
    expected = (groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True) * scale[:, None] + scale[:, None]
    actual = evaluate_text("y = GroupNormalization<num_groups=2>(x, s, s)", constants={"s": scale}, opset=18)
    np.testing.assert_allclose(actual, expected.reshape(X.shape), atol=1e-4)


def test_lrn_of_an_even_size_reads_more_channels_after():
    x = np.float32([1, 2, 3]).reshape(1, 3, 1, 1)
    actual = evaluate_text("y = LRN<size=2, alpha=2.0, beta=1.0>(x)", x)
    np.testing.assert_allclose(actual.ravel(), [1 / 6, 2 / 14, 3 / 10], rtol=1e-5)


@pytest.mark.parametrize(
    ("opset", "body", "scale", "expected"),
    [
        (7, "y = Upsample<scales=[1.5]>(x)", 0, [0, 0, 1, 2, 2, 3]),
        (9, 'y = Upsample<mode="linear">(x, s)', 2, [0, 0.5, 1, 1.5, 2, 2.5, 3, 3]),
        (10, "y = Resize(x, s)", 0.6, [0, 2]),
        (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, empty, s)', 0.5, [1, 3]),
        (13, 'y = Resize(x, "", s)', 0.5, [0, 2]),
        (13, 'y = Resize<nearest_mode="round_prefer_ceil">(x, "", s)', 0.5, [1, 3]),
    ],
)
def test_resize_coordinates_and_ties(opset, body, scale, expected):
    constants = {"s": np.float32([scale]), "empty": np.float32([])}
    assert evaluate_text(body, np.arange(4, dtype="float32"), constants, opset=opset).tolist() == expected


@pytest.mark.parametrize(("scale", "size", "expected"), [(1 / 3, 9, [0, 3, 6]), (0.7, 10, [0, 1, 2, 4, 5, 7, 8])])
def test_resize_scale_that_float32_cannot_represent(scale, size, expected):
    body = 'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", s)'
    assert evaluate_text(body, np.arange(size, dtype="float32"), {"s": np.float32([scale])}).tolist() == expected


def test_slice_clamps_the_start_of_a_negative_step():
    body = create_ints(s=[-9], e=[-9], a=[0], t=[-1]) + "y = Slice(x, s, e, a, t)"
    assert evaluate_text(body, np.float32([4, 5, 6])).tolist() == [4]


def test_grouped_conv_transpose_equals_one_for_each_group():
    grouped = evaluate_text("y = ConvTranspose<group=2, strides=[2, 1]>(x, w_transposed)")
    for group, actual in enumerate(np.split(grouped, 2, axis=1)):
        x, w = X[:, 2 * group :][:, :2], CONSTANTS["w_transposed"][2 * group :][:2]
        np.testing.assert_allclose(actual, evaluate_text("y = ConvTranspose<strides=[2, 1]>(x, w)", x, {"w": w}))


def test_output_padding_beyond_the_stride_holds_the_bias():
    y = evaluate_text("y = ConvTranspose<dilations=[2, 2], output_padding=[1, 0]>(x, w_transposed, per_column)")
    np.testing.assert_array_equal(
        y[:, :, :-1], evaluate_text("y = ConvTranspose<dilations=[2, 2]>(x, w_transposed, per_column)")
    )
    assert (y[:, :, -1] == CONSTANTS["per_column"][:, None]).all()


def test_fused_conv_adds_its_residual_before_the_activation():
    attributes = 'group=2, activation="Clip", activation_params=[-1.0, 2.0]'
    actual = evaluate_text(f"z = Conv<group=2>(x, w) y = com.microsoft.FusedConv<{attributes}>(x, w, per_column, z)")
    expected = 2 * evaluate_text("y = Conv<group=2>(x, w)") + CONSTANTS["per_column"][:, None, None]
    np.testing.assert_allclose(actual, expected.clip(-1, 2), atol=1e-5)


@pytest.mark.parametrize(
    ("node", "activation"),
    [
        ("Clip(x, zero)", "relu"),
        ("Clip(x, zero, six)", "relu6"),
        ("HardSwish(x)", "hardswish"),
        ("Swish(x)", "silu"),
        ("Gelu(x)", "gelu"),
    ],
)
def test_exact_activation_is_one_node(node, activation):
    graph = import_model(create_model(f"y = {node}", {"x": X}, CONSTANTS, opset=24))
    assert [node.op for node in graph.nodes] == ["input", activation]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('y = Conv<group=2, auto_pad="SAME">(x, w)', "auto_pad is 'SAME', but must be one of NOTSET"),
        ("y = Conv<group=2, kernel_shape=[3, 3]>(x, w)", r"kernel_shape is \[3, 3\], but the weights have shape"),
        ('y = Conv<group=2, auto_pad="VALID", pads=[1, 1, 1, 1]>(x, w)', "conflicts with auto_pad VALID"),
        ("y = Conv<group=2, pads=[1, 1]>(x, w)", "must have 4 values"),
        ("y = Conv<group=2, strides=[0, 1]>(x, w)", "must have 2 values of at least 1"),
        ("y = Conv(x, w)", "group is 1"),
        ("y = Conv(x)", "invalid operands or attributes"),
        ("y = MaxPool(x)", "kernel_shape is missing"),
        ("y = Relu<slope=2.0>(x)", "the attribute 'slope' is not supported"),
        ("y = LeakyRelu<x=2.0>(x)", "invalid operands or attributes"),
        ("y = Add(x, per_channel)", "broadcast"),
        ("y = Cast<to=16>(x)", "the dtype bfloat16 is not supported"),
        ("y = BatchNormalization<training_mode=1>(x, positive, positive, positive, positive)", "training_mode"),
        ("y = BatchNormalization(x, per_column, per_column, per_column, per_column)", "per-channel parameter"),
        ('y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, "", scales)', "must be one of"),
        ("s = Cast<to=7>(x) y = Reshape(x, s)", "'shape' depends on the input data"),
        ("y = NonZero(x)", "depends on the input data"),
        (create_ints(i=[2]) + "y = Gather(x, i)", "in an axis of size 2"),
        (create_ints(s=[1, 2]) + "a, y = Split<axis=1>(x, s)", "cannot split an axis of size 4"),
        (create_ints(p=[-4, -3], a=[3]) + 'y = Pad(x, p, "", a)', "crops more than"),
    ],
)
def test_invalid_node_is_refused_with_its_reason(body, reason):
    with pytest.raises(ValueError, match=rf"^model\.onnx: cannot compile 1 node: .*{reason}.*--output$"):
        evaluate_text(body)
