import numpy as np
import pytest
from harness import (
    assert_correct,
    both_layouts,
    call_function,
    create_conv,
    draw_convs,
    from_nhwc,
    needs_avx2,
    to_layout,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tvmconv
from tvmconv import reference
from tvmconv.arguments import FLOAT_DTYPES
from tvmconv.verification.checking import create_sample_inputs

# Below, at and above one, two and four vectors of NEON, AVX2 and AVX-512.
TILE_BOUNDARY_SIZES = [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65]


def test_groups_do_not_mix():
    x = np.array([0, 0, 0, 1], "float32").reshape(1, 1, 1, 4)
    y = tvmconv.conv2d(x, np.ones((1, 1, 2, 16), "float32"), groups=2)
    assert_array_equal(y, np.array([[[[0] * 8 + [1] * 8]]], "float32"), strict=True)


def test_stride_with_dilation():
    x = np.arange(136 * 136, dtype="float32").reshape(1, 136, 136, 1)
    y = tvmconv.depthwise_conv2d(x, np.ones((3, 3, 1, 1), "float32"), stride=2, dilation=3)
    assert y.shape == (1, 65, 65, 1)
    assert_array_equal(y, 9 * x[:, 3:133:2, 3:133:2])


def test_same_pads_nothing_when_the_stride_skips_the_edge():
    x = np.arange(1, 17, dtype="float32").reshape(1, 4, 4, 1)
    y = tvmconv.depthwise_conv2d(x, np.ones((2, 2, 1, 1), "float32"), stride=4, padding="SAME")
    assert y.tolist() == [[[[1 + 2 + 5 + 6]]]]


@pytest.mark.parametrize(("padding", "expected"), [("SAME", [21, 32, 3]), ("SAME_LOWER", [10, 21, 32])])
def test_asymmetric_same_padding(padding, expected):
    x, w = np.array([1, 2, 3], "float32").reshape(1, 1, 3, 1), np.array([1, 10], "float32").reshape(1, 2, 1, 1)
    assert tvmconv.conv2d(x, w, padding=padding).ravel().tolist() == expected


def _copy_read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "convert",
    [lambda a: np.flip(np.flip(a).copy()), np.asfortranarray, lambda a: a.astype(">f4"), _copy_read_only],
    ids=["reversed", "fortran", "big-endian", "read-only"],
)
def test_any_memory_order_equals_a_contiguous_copy(convert):
    op = create_conv("NHWC", 3, 4, 4, bias=True)
    inputs = create_sample_inputs(op)
    assert_array_equal(call_function(op, *map(convert, inputs)), call_function(op, *inputs), strict=True)


def test_broadcast_filter_and_column_bias_equal_their_copies():
    op = create_conv("NHWC", 3, 4, 4, bias=True)
    x, w, _ = create_sample_inputs(op)
    w, bias = np.broadcast_to(w[:1, :1], w.shape), np.arange(36, dtype="float32").reshape(12, 3)[:, 1]
    assert_array_equal(call_function(op, x, w, bias), call_function(op, x, w.copy(), bias.copy()))


@pytest.mark.parametrize("filter_shape", [(3, 3, 4, 8), (1, 1, 2, 16)])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("dilation", [1, 2])
def test_grouped_batch(filter_shape, stride, dilation):
    assert_correct(tvmconv.Conv2d((10, 32, 32, 16), filter_shape, stride=stride, dilation=dilation, padding="SAME"))


def test_dense_batch():
    rng = np.random.default_rng(0)
    x, w = (rng.uniform(-0.05, 0.05, shape).astype("float32") for shape in [(32, 14, 14, 64), (3, 3, 64, 64)])
    assert_allclose(tvmconv.conv2d(x, w), reference.conv2d(x, w), rtol=0, atol=1e-5)


@both_layouts
@pytest.mark.parametrize(
    ("channels", "width"), list(zip(TILE_BOUNDARY_SIZES, reversed(TILE_BOUNDARY_SIZES), strict=True))
)
def test_channels_and_widths_at_tile_boundaries(layout, channels, width):
    assert_correct(create_conv(layout, channels, size=(5, width)))


@both_layouts
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"),
    [
        *[(5, width, width) for width in (2, 3, 4, 6, 8, 16, 17, 24, 34)],
        *[(3, 3, 4), (7, 4, 3), (3, 8, 1), (9, 1, 2), (3, 1, 8), (1, 3, 33), (1, 17, 9)],
    ],
)
def test_group_widths(layout, groups, inputs, outputs):
    assert_correct(create_conv(layout, groups, inputs, outputs, size=(5, 13)))


@both_layouts
@pytest.mark.parametrize(
    "options",
    [
        {"window": (31, 31), "size": (14, 33)},
        {"window": (1, 11), "size": (4, 30)},
        {"window": (7, 7), "size": (7, 7)},
        {"dilation": 36, "size": (40, 45)},
        {"stride": 2, "size": (57, 111), "batch": 5},
    ],
    ids=str,
)
def test_unusual_depthwise_layers(layout, options):
    assert_correct(create_conv(layout, 19, **options))


@both_layouts
@settings(max_examples=20)
@given(st.data())
def test_random_geometries(layout, data):
    assert_correct(data.draw(draw_convs(layout, FLOAT_DTYPES, epilogue=True)))


@needs_avx2
@both_layouts
@settings(max_examples=8)
@given(st.data())
def test_random_geometries_built_for_avx2(layout, data):
    assert_correct(data.draw(draw_convs(layout, FLOAT_DTYPES, epilogue=True)), target="x86-64-v3")


@both_layouts
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@pytest.mark.parametrize("channels", [(19, 1, 1), (5, 4, 4)])
def test_dtypes(layout, dtype, channels):
    assert_correct(create_conv(layout, *channels, dtype=dtype, bias=True))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_summed_in_float32(dtype):
    # A running sum of ones saturates at 2048 in float16, and at 256 in bfloat16.
    assert tvmconv.conv2d(np.ones((1, 1, 1, 4096), dtype), np.ones((1, 1, 4096, 1), dtype)).item() == 4096


@both_layouts
@pytest.mark.parametrize("activation", ["relu", "relu6", "hardswish", "silu", "gelu"])
def test_activations_follow_the_bias(layout, activation):
    op = create_conv(layout, 19, bias=True, activation=activation)
    x, w, _ = create_sample_inputs(op)
    x.flat[100] = np.nan
    bias = np.array([-200, *range(-8, 9), 200], "float32")
    assert_correct(op, [x, w, bias])


@both_layouts
@pytest.mark.parametrize("width", [1, 3, 4, 24])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_a_non_finite_input_affects_only_the_outputs_that_read_it(layout, width, non_finite):
    op = create_conv(layout, 5, width, width, size=(5, 13))
    x, w = create_sample_inputs(op)
    x[to_layout(layout, 1, 2, 12, 2 * width)] = non_finite
    is_affected = np.zeros((2, 5, 13, 5 * width), bool)
    is_affected[1, 1:4, 11:, 2 * width : 3 * width] = True
    assert_array_equal(~np.isfinite(call_function(op, x, w)), from_nhwc(is_affected, layout))


@both_layouts
@pytest.mark.parametrize("width", [1, 3, 4])
def test_a_nan_weight_affects_only_its_channel(layout, width):
    op = create_conv(layout, 5, width, width, size=(5, 13))
    x, w = create_sample_inputs(op)
    w[(1, 1, -1, -1) if layout == "NHWC" else (-1, -1, 1, 1)] = np.nan
    is_affected = np.zeros((2, 5, 13, 5 * width), bool)
    is_affected[..., -1] = True
    assert_array_equal(np.isnan(call_function(op, x, w)), from_nhwc(is_affected, layout))


@both_layouts
def test_empty_batch(layout):
    op = create_conv(layout, 5, 4, 4, size=(5, 13), batch=0)
    assert call_function(op, *create_sample_inputs(op)).shape == to_layout(layout, 0, 5, 13, 20)


@both_layouts
@pytest.mark.parametrize("size", [(0, 2), (2, 0), (1, 1)])
def test_a_window_wholly_in_the_padding_gives_the_bias(layout, size):
    op = create_conv(layout, 3, 2, 2, size=size, padding=4, bias=True)
    x, w, bias = create_sample_inputs(op)
    assert_array_equal(call_function(op, x, w, bias)[to_layout(layout, 1, 0, -1, slice(None))], bias)
    assert_correct(op)
