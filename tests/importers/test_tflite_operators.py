"""Each TFLite operator, as a model of one node, against its definition in NumPy."""

import math
import struct

import numpy as np
import pytest
from tflite_models import ModelBuilder, Table, evaluate_model, to_int32

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3
RNG = np.random.default_rng(0)
CASES = []


def create_floats(*shape):
    return RNG.normal(0, 2, shape).astype("float32")


X, Y, ROW = create_floats(2, 5, 6, 4), create_floats(2, 5, 6, 4), create_floats(4)


def add_case(operator, operands, expected, options=None, *, input_index=0, **fields):
    """Operand `input_index` is the model's input, and the others are constants. A list is int32, and None omitted."""
    arrays = [np.array(operand, "int32") if isinstance(operand, list | int) else operand for operand in operands]
    expected = [np.asarray(array) for array in (expected if isinstance(expected, list) else [expected])]
    expected = [array.astype("float32") if array.dtype.kind == "f" else array for array in expected]
    builder, x = ModelBuilder(), ROW if input_index is None else arrays[input_index]
    source = builder.add_tensor("x", x.shape, x.dtype)
    inputs = [
        source if index == input_index else -1 if array is None else builder.add_constant(array)
        for index, array in enumerate(arrays)
    ]
    outputs = [builder.add_tensor(f"y{index}", array.shape, array.dtype) for index, array in enumerate(expected)]
    builder.add_operator(operator, inputs, outputs, options, **fields)
    CASES.append(pytest.param(builder.finish_subgraph([source], outputs).serialize(), x, expected, id=operator))


def extract_windows(x, window, stride, padding, dilation=(1, 1), fill=0):
    """Return an array of (batch, row, column, channel, window row, window column)."""
    spans = [(taps - 1) * step + 1 for taps, step in zip(window, dilation, strict=True)]
    if padding == SAME:
        axes = zip(x.shape[1:3], spans, stride, strict=True)
        totals = [max(span - (size % step or step), 0) for size, span, step in axes]
        x = np.pad(x, [(0, 0), *[(n // 2, n - n // 2) for n in totals], (0, 0)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    return windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def add_elementwise_cases():
    unary = {
        **{name.upper(): getattr(np, name) for name in ("abs", "exp", "sin", "cos", "tanh", "floor", "ceil", "sign")},
        "NEG": np.negative,
        "SQUARE": np.square,
        "ZEROS_LIKE": np.zeros_like,
        "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
        "RELU": lambda x: x.clip(0),
        "RELU6": lambda x: x.clip(0, 6),
        "RELU_0_TO_1": lambda x: x.clip(0, 1),
        "RELU_N1_TO_1": lambda x: x.clip(-1, 1),
        "HARD_SWISH": lambda x: x * (x + 3).clip(0, 6) / 6,
        "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
        "GELU": np.vectorize(lambda x: x * (1 + math.erf(x / 2**0.5)) / 2),
        "LOG_SOFTMAX": lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True)),
    }
    for name, function in unary.items():
        add_case(name, [2 * X], function(2 * X))
    for name, function in {"LOG": np.log, "SQRT": np.sqrt, "RSQRT": lambda x: x**-0.5}.items():
        add_case(name, [abs(X)], function(abs(X)))
    binary = {
        **{name.upper(): getattr(np, name) for name in ("add", "maximum", "minimum", "equal", "not_equal")},
        **{name.upper(): getattr(np, name) for name in ("less", "less_equal", "greater", "greater_equal")},
        "SUB": np.subtract,
        "MUL": np.multiply,
        "DIV": np.divide,
        "FLOOR_DIV": np.floor_divide,
        "FLOOR_MOD": np.mod,
        "PRELU": lambda x, slope: np.where(x < 0, x * slope, x),
        "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2,
    }
    row = np.float32([-2, 1, 0.5, 3])
    for name, function in binary.items():
        add_case(name, [X.round(), row], function(X.round(), row))
    halves = np.arange(-3, 3, 0.5, "float32")
    add_case("ROUND", [halves], halves.round())
    add_case("DIV", [[-7, 7], [2, 2]], to_int32(-3, 3))
    add_case("FLOOR_DIV", [[-7, 7], [2, 2]], to_int32(-4, 3))
    add_case("POW", [X, np.float32([2])], X**2)
    add_case("ADD", [X, Y], (X + Y).clip(-1, 1), Table("AddOptions", FusedActivationFunction=RELU_N1_TO_1))
    add_case("ADD_N", [X, Y, Y], X + Y + Y)
    add_case("CAST", [X], X.astype("int32"))
    add_case("DEQUANTIZE", [X.astype("float16")], X.astype("float16"))
    add_case("LEAKY_RELU", [X], np.where(X < 0, X * 1.5, X), Table("LeakyReluOptions", Alpha=1.5))
    approximation = X * (1 + np.tanh((2 / np.pi) ** 0.5 * (X + 0.044715 * X**3))) / 2
    add_case("GELU", [X], approximation, Table("GeluOptions", Approximate=True))
    add_case("LOGICAL_AND", [X > 0, Y > 0], (X > 0) & (Y > 0))
    add_case("LOGICAL_OR", [X > 0, Y > 0], (X > 0) | (Y > 0))
    add_case("LOGICAL_NOT", [X > 0], X <= 0)
    add_case("SELECT", [np.array([True, False]), X, Y], np.stack([X[0], Y[1]]), input_index=1)
    add_case("SELECT_V2", [row > 0, X, Y], np.where(row > 0, X, Y), input_index=1)


def add_reduction_cases():
    reductions = {"SUM": np.sum, "MEAN": np.mean, "REDUCE_MAX": np.max, "REDUCE_MIN": np.min, "REDUCE_PROD": np.prod}
    for index, (name, function) in enumerate((reductions | {"REDUCE_ANY": np.any, "REDUCE_ALL": np.all}).items()):
        x, keepdims = X if name in reductions else (X > 3) ^ (name == "REDUCE_ALL"), index % 2 == 0
        add_case(
            name, [x, [1, -1, 3]], function(x, (1, 3), keepdims=keepdims), Table("ReducerOptions", KeepDims=keepdims)
        )
    add_case("ARG_MAX", [X.round(), -1], X.round().argmax(-1), Table("ArgMaxOptions", OutputType=4))
    add_case("ARG_MIN", [X, [1]], X.argmin(1).astype("int32"), Table("ArgMinOptions", OutputType=2))
    add_case("SOFTMAX", [X], np.exp(X / 2) / np.exp(X / 2).sum(-1, keepdims=True), Table("SoftmaxOptions", Beta=0.5))
    vectors = np.float32([[3, 4], [0, 0], [3e-7, 4e-7]])
    add_case("L2_NORMALIZATION", [vectors], np.array([[0.6, 0.8], [0, 0], [0.3, 0.4]]), Table("L2NormOptions"))
    sums = np.stack([(X[..., max(channel - 1, 0) : channel + 2] ** 2).sum(-1) for channel in range(4)], -1)
    options = Table("LocalResponseNormalizationOptions", Radius=1, Bias=2, Alpha=0.25, Beta=0.75)
    add_case("LOCAL_RESPONSE_NORMALIZATION", [X], X / (2 + 0.25 * sums) ** 0.75, options)


def add_window_cases(padding, stride, dilation):
    fields = {"Padding": padding, "StrideH": stride[0], "StrideW": stride[1]}
    conv_fields = {**fields, "DilationHFactor": dilation[0], "DilationWFactor": dilation[1]}
    windows, bias = extract_windows(X, (2, 3), stride, padding, dilation), create_floats(8)
    for group_count in (1, 2):
        w = create_floats(8, 2, 3, 4 // group_count)
        groups = zip(np.split(windows, group_count, 3), np.split(w, group_count), strict=True)
        y = np.concatenate([np.einsum("nhwcij,kijc->nhwk", *operands) for operands in groups], -1) + bias
        options = Table("Conv2DOptions", FusedActivationFunction=RELU6, **conv_fields)
        add_case("CONV_2D", [X, w, bias], y.clip(0, 6), options)
    w = create_floats(1, 2, 3, 8)
    y = np.einsum("nhwkij,ijk->nhwk", windows.repeat(2, 3), w[0]) + bias
    add_case("DEPTHWISE_CONV_2D", [X, w, bias], y, Table("DepthwiseConv2DOptions", DepthMultiplier=2, **conv_fields))
    windows = extract_windows(X, (2, 3), stride, padding, fill=np.nan)
    options = Table("Pool2DOptions", FilterHeight=2, FilterWidth=3, **fields)
    add_case("MAX_POOL_2D", [X], np.nanmax(windows, (4, 5)), options)
    add_case("AVERAGE_POOL_2D", [X], np.nanmean(windows, (4, 5)), options)
    add_case("L2_POOL_2D", [X], np.nanmean(windows**2, (4, 5)) ** 0.5, options)


def convolve_transposed(w, stride, size, origin):
    y = np.zeros((2, 32, 32, len(w)))
    for row, column in np.ndindex(X.shape[1:3]):
        patch = np.einsum("nc,kijc->nijk", X[:, row, column], w)
        y[:, row * stride[0] :, column * stride[1] :][:, : w.shape[1], : w.shape[2]] += patch
    return y[:, origin[0] :, origin[1] :][:, : size[0], : size[1]]


def add_matrix_cases():
    w, bias = create_floats(3, 4, 2, 4), create_floats(3)
    for padding, size, origin in [(SAME, (10, 18), (1, 0)), (SAME, (9, 16), (1, 0)), (VALID, (13, 17), (0, 0))]:
        y = convolve_transposed(w, (2, 3), size, origin) + bias
        options = Table("TransposeConvOptions", Padding=padding, StrideH=2, StrideW=3, FusedActivationFunction=RELU)
        add_case("TRANSPOSE_CONV", [list(y.shape), w, X, bias], y.clip(0), options, input_index=2)
    for code, size, origin in [(1, (10, 6), (1, 0)), (2, (12, 7), (0, 0))]:
        y, options = convolve_transposed(w, (2, 1), size, origin) + bias, struct.pack("<3i", code, 1, 2)
        add_case("CUSTOM:Convolution2DTransposeBias", [X, w, bias], y, CustomOptions=np.frombuffer(options, "uint8"))
    w = create_floats(3, 4)
    add_case("FULLY_CONNECTED", [X, w, bias], X @ w.T + bias, Table("FullyConnectedOptions", KeepNumDims=True))
    w = create_floats(3, 24)
    add_case("FULLY_CONNECTED", [X, w, None], X.reshape(-1, 24) @ w.T, Table("FullyConnectedOptions"))
    add_case("BATCH_MATMUL", [X, Y[0]], X.mT @ Y[0], Table("BatchMatMulOptions", AdjX=True))
    add_case("BATCH_MATMUL", [X, Y], X @ Y.mT, Table("BatchMatMulOptions", AdjY=True))


def add_resize_cases():
    # The input is linear in its coordinates, so that the output shows which coordinates were read.
    image = (10 * np.arange(3)[:, None] + np.arange(4)).astype("float32")[None, ..., None]
    for operator, flag, rows, columns in [
        ("Bilinear", None, [0, 0.5, 1, 1.5, 2, 2], [0, 2]),
        ("Bilinear", "AlignCorners", [0, 0.5, 1, 1.5, 2], [0]),
        ("Bilinear", "HalfPixelCenters", [0, 0.25, 0.75, 1.25, 1.75, 2], [0.5, 2.5]),
        ("NearestNeighbor", None, [0, 0, 1, 1, 2], [0, 1, 2]),
        ("NearestNeighbor", "AlignCorners", [0, 1, 1, 2, 2], [0, 2, 3]),
        ("NearestNeighbor", "HalfPixelCenters", [0, 0, 1, 2, 2], [1, 3]),
    ]:
        y = np.add.outer(np.multiply(rows, 10.0), columns)[None, ..., None]
        name = "RESIZE_BILINEAR" if operator == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
        add_case(
            name, [image, list(y.shape[1:3])], y, Table(f"Resize{operator}Options", **{flag: True} if flag else {})
        )


def add_shape_cases():
    add_case("RESHAPE", [X, [10, -1]], X.reshape(10, -1))
    add_case("RESHAPE", [X], X.reshape(-1, 8), Table("ReshapeOptions", NewShape=to_int32(-1, 8)))
    add_case("SQUEEZE", [X[:1, :, :1]], X[0, :, 0], Table("SqueezeOptions"))
    add_case("SQUEEZE", [X[:1, :, :1]], X[:1, :, 0], Table("SqueezeOptions", SqueezeDims=to_int32(-2)))
    add_case("EXPAND_DIMS", [X, -1], X[..., None])
    add_case("TRANSPOSE", [X, [3, 0, 2, 1]], X.transpose(3, 0, 2, 1))
    add_case("SHAPE", [X], to_int32(*X.shape), Table("ShapeOptions", OutType=2))
    add_case("RANK", [X], np.int32(4))
    add_case("RANGE", [7, 0, -3], to_int32(7, 4, 1), input_index=None)
    add_case("BROADCAST_ARGS", [[2, 1, 4], [3, 1]], to_int32(2, 3, 4), input_index=None)
    add_case("FILL", [[2, 3], np.array(1.5, "float32")], np.full((2, 3), 1.5), input_index=1)
    add_case("BROADCAST_TO", [ROW, [2, 3, 4]], np.broadcast_to(ROW, (2, 3, 4)))
    add_case("TILE", [X, [1, 2, 1, 3]], np.tile(X, (1, 2, 1, 3)))
    add_case("CONCATENATION", [X, Y], np.concatenate([X, Y], -2), Table("ConcatenationOptions", Axis=-2))
    add_case("PACK", [X, Y], np.stack([X, Y], -2), Table("PackOptions", ValuesCount=2, Axis=-2))
    add_case("UNPACK", [X], list(np.unstack(X, axis=-1)), Table("UnpackOptions", Num=4, Axis=-1))
    add_case("SPLIT", [-2, X], np.split(X, 3, -2), Table("SplitOptions", NumSplits=3), input_index=1)
    add_case("SPLIT_V", [X, [1, -1, 2], 2], np.split(X, [1, 4], 2), Table("SplitVOptions", NumSplits=3))


def add_indexing_cases():
    add_case("SLICE", [X, [1, 0, 2, 1], [1, -1, -1, 2]], X[1:, :, 2:, 1:3])
    for bounds, masks, expected in [
        (([0, 9, -4], [2, -9, 9], [1, -2, 3]), {}, X[:, ::-2, -4::3]),
        (([1, 1, 1], [1, 3, 1], [1, 1, -1]), {"BeginMask": 0b011, "EndMask": 0b101}, X[:, :3, 1::-1]),
        (([0, -1], [1, 0], [1, 1]), {"ShrinkAxisMask": 0b10}, X[:1, -1]),
        (([0, 0, 1], [0, 0, 3], [1, 1, 1]), {"NewAxisMask": 0b001, "EllipsisMask": 0b010}, X[None, ..., 1:3]),
        (([1, 2, 0, -3], [1, 2, 6, 2], [1, 1, 1, 1]), {"Offset": True}, X[1:, 2:4, :, 1:3]),
    ]:
        add_case("STRIDED_SLICE", [X, *bounds], expected, Table("StridedSliceOptions", **masks))
    add_case("REVERSE_V2", [X, [1, 2]], X[:, ::-1, ::-1])
    add_case("GATHER", [X, [[3, 0], [1, 1]]], X[:, :, [[3, 0], [1, 1]]], Table("GatherOptions", Axis=-2))
    add_case("GATHER_ND", [X, [[1, 4], [0, 2]]], X[[1, 0], [4, 2]], input_index=1)
    add_case("EMBEDDING_LOOKUP", [[4, 0], X[0]], X[0, [4, 0]])
    sides = [[0, 0], [1, 2], [3, 0], [0, 1]]
    add_case("PAD", [X, sides], np.pad(X, sides))
    add_case("PADV2", [X, sides, np.float32([7])], np.pad(X, sides, constant_values=7))
    for code, mode in enumerate(["reflect", "symmetric"]):
        add_case("MIRROR_PAD", [X, sides], np.pad(X, sides, mode), Table("MirrorPadOptions", Mode=code))
    image = X[:, :4]
    stacked = np.concatenate([image[:, row::2, column::2] for row, column in np.ndindex(2, 2)], -1)
    add_case("SPACE_TO_DEPTH", [image], stacked, Table("SpaceToDepthOptions", BlockSize=2))
    add_case("DEPTH_TO_SPACE", [stacked], image, Table("DepthToSpaceOptions", BlockSize=2))
    for x, block, sides in [(X, [2, 3], [[1, 0], [1, 2]]), (X[0], [4], [[0, 2]])]:
        padded = np.pad(x, [(0, 0), *sides, (0, 0)])
        batches = np.concatenate(
            [padded[:, *map(slice, start, [None] * len(block), block, strict=True)] for start in np.ndindex(*block)]
        )
        add_case("SPACE_TO_BATCH_ND", [x, block, sides], batches)
        add_case("BATCH_TO_SPACE_ND", [batches, block, sides], x)


add_elementwise_cases()
add_reduction_cases()
add_window_cases(SAME, (2, 2), (1, 1))
add_window_cases(SAME, (1, 2), (3, 1))
add_window_cases(VALID, (2, 1), (1, 2))
add_matrix_cases()
add_resize_cases()
add_shape_cases()
add_indexing_cases()


@pytest.mark.parametrize(("content", "x", "expected"), CASES)
def test_operator_matches_numpy(content, x, expected):
    for actual, reference in zip(evaluate_model(content, x).values(), expected, strict=True):
        np.testing.assert_allclose(actual, reference, rtol=1e-5, atol=1e-5, strict=True)
