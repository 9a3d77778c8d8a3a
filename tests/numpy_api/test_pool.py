import numpy as np
import pytest
from harness import assert_correct, both_layouts, create_pool, draw_pools, from_nhwc, needs_avx2, to_layout
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tvmconv
from tvmconv.arguments import POOL_DTYPES

INF, NAN = np.inf, np.nan


def create_row(values, dtype="float32"):
    return np.array(values, dtype).reshape(1, 1, -1, 1)


def test_dilation_with_padding():
    y = tvmconv.max_pool2d(create_row([1, 9, 2, 8, 3, 7, 4, 6, 5]), (1, 2), stride=1, padding=(0, 1), dilation=(1, 2))
    assert_array_equal(y, create_row([9, 2, 9, 3, 8, 4, 7, 5, 6]), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_padding_is_not_selected_over_negative_integers(dtype):
    minimum = np.iinfo(dtype).min
    x = create_row([minimum, minimum + 1, -7, -3], dtype)
    y, indices = tvmconv.max_pool2d(x, (1, 2), stride=1, padding=(0, 1), return_indices=True)
    assert_array_equal(y, create_row([minimum, minimum + 1, -7, -3, -3], dtype), strict=True)
    assert_array_equal(indices, create_row([0, 1, 2, 3, 3], "int64"), strict=True)


@pytest.mark.parametrize("channels", range(1, 20))
def test_one_nan_propagates_to_its_window_in_every_lane(channels):
    for channel, tap in np.ndindex(channels, 4):
        x = np.ones((1, 2, 2, channels), "float32")
        x[0, tap // 2, tap % 2, channel] = NAN
        assert_array_equal(tvmconv.max_pool2d(x, 2).ravel(), np.where(np.arange(channels) == channel, NAN, 1))


@pytest.mark.parametrize(
    ("values", "maximum", "index"),
    [
        ([1, 2, 2, 2], 2, 1),
        ([NAN, 5, NAN, INF], NAN, 2),
        ([-NAN, 5, 1, 2], NAN, 0),
        ([-INF] * 4, -INF, 0),
        ([-0.0, 0.0, -1, -1], 0, 0),
    ],
)
@both_layouts
def test_argmax_of_ties_and_nans(layout, values, maximum, index):
    x = from_nhwc(np.tile(np.array(values, "float32").reshape(1, 2, 2, 1), 9), layout)
    y, indices = tvmconv.max_pool2d(x, 2, layout=layout, return_indices=True)
    assert indices.ravel().tolist() == [index] * 9
    assert_array_equal(y.ravel(), [maximum] * 9)
    assert_array_equal(tvmconv.max_pool2d(x, 2, layout=layout), y)


@both_layouts
def test_padding_is_not_selected_over_minus_infinity(layout):
    x = np.full(to_layout(layout, 1, 2, 2, 1), -INF, "float32")
    y, indices = tvmconv.max_pool2d(x, 2, padding=1, layout=layout, return_indices=True)
    assert y.ravel().tolist() == [-INF] * 4
    assert indices.ravel().tolist() == [0, 1, 2, 3]


def test_ceil_mode_drops_a_window_that_starts_past_the_input():
    y = tvmconv.max_pool2d(np.arange(25, dtype="float32").reshape(1, 5, 5, 1), 2, stride=2, padding=1, ceil_mode=True)
    assert y[0, :, :, 0].tolist() == [[0, 2, 4], [10, 12, 14], [20, 22, 24]]


def test_ceil_mode_keeps_a_partial_window():
    assert_array_equal(tvmconv.max_pool2d(create_row([1, 2, 3, 4, 5]), (1, 2), ceil_mode=True), create_row([2, 4, 5]))


@both_layouts
def test_indices_of_a_pool_over_channels_are_channel_indices(layout):
    x = from_nhwc(np.array([[[[1, 5, 2, 9, 0, 9], [3, 2, 1, 4, 5, 6]]]], "float32"), layout)
    y, indices = tvmconv.max_pool2d(x, to_layout(layout, 1, 1, 1, 3), layout=layout, return_indices=True)
    assert_array_equal(y, from_nhwc([[[[5, 9], [3, 6]]]], layout))
    assert_array_equal(indices, from_nhwc([[[[1, 3], [0, 5]]]], layout))


@both_layouts
@pytest.mark.parametrize(("channels", "window", "stride"), [(34, 2, 2), (51, 3, 3), (20, 5, 2)])
def test_pools_over_channels(layout, channels, window, stride):
    window, stride = (to_layout(layout, 1, 1, 1, value) for value in (window, stride))
    assert_correct(create_pool(layout, channels, window, stride=stride, padding="SAME"))


@both_layouts
@pytest.mark.parametrize(("channels", "width"), [(1, 66), (3, 34), (7, 32), (8, 30), (9, 18), (17, 16), (33, 14)])
def test_channels_and_widths_at_tile_boundaries(layout, channels, width):
    assert_correct(create_pool(layout, channels, size=(5, width), stride=2, padding=1))


@both_layouts
@pytest.mark.parametrize("dtype", POOL_DTYPES)
@pytest.mark.parametrize("return_indices", [False, True])
def test_dtypes(layout, dtype, return_indices):
    assert_correct(
        create_pool(layout, 35, size=(5, 37), stride=2, padding=1, dtype=dtype, return_indices=return_indices)
    )


@both_layouts
@pytest.mark.parametrize(("window", "return_indices"), [(9, True), (13, False)])
def test_large_windows(layout, window, return_indices):
    assert_correct(
        create_pool(layout, 19, window, size=(19, 20), stride=1, padding="SAME", return_indices=return_indices)
    )


@both_layouts
@settings(max_examples=15)
@given(st.data())
def test_random_geometries(layout, data):
    assert_correct(data.draw(draw_pools(layout, POOL_DTYPES)))


@needs_avx2
@both_layouts
@settings(max_examples=5)
@given(st.data())
def test_random_geometries_built_for_avx2(layout, data):
    assert_correct(data.draw(draw_pools(layout, POOL_DTYPES)), target="x86-64-v3")


@both_layouts
def test_empty_batch(layout):
    y, indices = tvmconv.max_pool2d(
        np.empty(to_layout(layout, 0, 2, 2, 9), "f4"), 2, layout=layout, return_indices=True
    )
    assert y.shape == indices.shape == to_layout(layout, 0, 1, 1, 9)


@pytest.mark.slow
def test_a_batch_of_more_than_2_to_the_31_elements():
    x = np.zeros((2049, 128, 128, 64), "uint8")
    assert x.size > 2**31
    sentinels = np.arange(len(x)) % 255 + 1
    x[:, -1, -1, -1] = sentinels
    y = tvmconv.max_pool2d(x, 2)
    assert_array_equal(y[:, -1, -1, -1], sentinels)
    assert np.count_nonzero(y) == len(x)
