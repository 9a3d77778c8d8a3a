import itertools
from dataclasses import replace

import numpy as np
import pytest
from guard_pages import EDGES, create_guarded_array
from harness import (
    assert_correct,
    both_layouts,
    call_function,
    create_conv,
    create_pool,
    draw_convs,
    draw_pools,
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

both_gradients = pytest.mark.parametrize("gradient", ["grad_input", "grad_filter"])
with_and_without_indices = pytest.mark.parametrize("saved", [False, True])

CONVS = {
    "depthwise stride 2": {"groups": 24, "size": (6, 6), "stride": 2, "padding": 1},
    "1x1 stride 2": {"groups": 2, "inputs": 4, "outputs": 8, "window": (1, 1), "stride": 2},
    "stride over the filter": {"groups": 9, "size": (9, 22), "window": (2, 2), "stride": 3, "padding": "VALID"},
    "one remainder channel": {"groups": 17, "size": (5, 17), "window": (7, 7)},
    "multiplier": {"groups": 5, "outputs": 3},
    "groups of 3": {"groups": 5, "inputs": 3, "outputs": 3},
    "groups of 6 to 4": {"groups": 3, "inputs": 6, "outputs": 4, "stride": 2, "dilation": 2},
    "groups of 24": {"groups": 2, "inputs": 24, "outputs": 24},
    "dense": {"groups": 1, "inputs": 19, "outputs": 33, "size": (20, 21), "stride": 2},
    "no rows": {"groups": 3, "size": (0, 4), "padding": 2},
}


def compute_pool_gradient(dy, x, window, saved, **options):
    indices = tvmconv.max_pool2d(x, window, return_indices=True, **options)[1] if saved else None
    return tvmconv.max_pool2d_grad(dy, x, window, indices=indices, **options)


@both_layouts
@both_gradients
@pytest.mark.parametrize("name", CONVS)
def test_convolutions(layout, gradient, name):
    assert_correct(getattr(create_conv(layout, **CONVS[name]), gradient)())


@both_layouts
@both_gradients
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(layout, gradient, dtype):
    assert_correct(getattr(create_conv(layout, 19, stride=2, dtype=dtype), gradient)())


@both_layouts
@both_gradients
@settings(max_examples=8)
@given(st.data())
def test_random_convolutions(layout, gradient, data):
    assert_correct(getattr(data.draw(draw_convs(layout)), gradient)())


@both_layouts
@settings(max_examples=5)
@given(st.data())
def test_both_gradients_are_adjoints_of_the_convolution(layout, data):
    op = data.draw(draw_convs(layout, ["float64"]))
    x, w = create_sample_inputs(op)
    y = call_function(op, x, w)
    dy = np.random.default_rng(1).uniform(-1, 1, y.shape)
    products = np.vdot(x, call_function(op.grad_input(), dy, w)), np.vdot(w, call_function(op.grad_filter(), x, dy))
    assert_allclose(products, np.vdot(y, dy), rtol=0, atol=1e-13 * np.abs(y * dy).sum())


@needs_avx2
@both_layouts
@settings(max_examples=3)
@given(st.data())
def test_gradients_built_for_avx2(layout, data):
    op = data.draw(draw_convs(layout, FLOAT_DTYPES))
    for gradient in op.grad_input(), op.grad_filter(), data.draw(draw_pools(layout)).grad_input():
        assert_correct(gradient, target="x86-64-v3")


@both_layouts
def test_rows_that_no_window_reads_get_zero(layout):
    op = create_conv(layout, **CONVS["stride over the filter"]).grad_input()
    dy, w = (np.ones(operand.shape, "float32") for operand in op.inputs)
    is_read = np.ones((2, 9, 22, 9), "float32")
    is_read[:, 2::3] = is_read[:, :, 2::3] = is_read[:, :, 21] = 0
    assert_array_equal(
        call_function(op, dy, w, out=np.full(op.outputs[0].shape, np.nan, "float32")), from_nhwc(is_read, layout)
    )


@both_layouts
@both_gradients
@pytest.mark.parametrize("name", ["depthwise stride 2", "groups of 3", "stride over the filter"])
def test_a_nan_affects_only_the_gradients_that_read_it(layout, gradient, name):
    op = getattr(create_conv(layout, **CONVS[name]), gradient)()
    inputs = create_sample_inputs(op)
    # The first input is dy or x. This pixel's windows contain no padding, where 0 * NaN is unspecified.
    inputs[0][to_layout(layout, 1, 1, 1, 4)] = np.nan
    assert_correct(op, inputs)


@both_layouts
def test_empty_batch(layout):
    op = create_conv(layout, **CONVS["groups of 3"], batch=0)
    x, w = create_sample_inputs(op)
    dy = np.empty(op.output_shape, "float32")
    assert call_function(op.grad_input(), dy, w).shape == x.shape
    assert_array_equal(call_function(op.grad_filter(), x, dy, out=np.ones_like(w)), np.zeros_like(w), strict=True)
    assert tvmconv.max_pool2d_grad(dy, x, 3, stride=1, padding=1, layout=layout).shape == x.shape


@both_layouts
@pytest.mark.parametrize(("batch", "size"), [(1, (1024, 1024)), (16384, (8, 8))], ids=["large image", "large batch"])
def test_a_filter_gradient_of_a_million_positive_terms_stays_accurate(layout, batch, size):
    op = create_conv(layout, 2, size=size, batch=batch).grad_filter()
    x, dy = (np.abs(array) for array in create_sample_inputs(op))
    expected = reference.depthwise_conv2d_grad_filter(x, dy, op.outputs[0].shape, padding="SAME", layout=layout)
    assert_allclose(call_function(op, x, dy), expected, rtol=1e-5)


@with_and_without_indices
def test_the_first_of_equal_maxima_takes_the_gradient(saved):
    x = np.array([1, 2, 2, 2], "float32").reshape(1, 2, 2, 1)
    assert compute_pool_gradient(np.full((1, 1, 1, 1), 7, "float32"), x, 2, saved).ravel().tolist() == [0, 7, 0, 0]


@with_and_without_indices
def test_overlapping_windows_add(saved):
    x, dy = (np.array(values, "float32").reshape(1, 1, -1, 1) for values in ([1, 9, 2, 3], [1, 10, 100]))
    assert compute_pool_gradient(dy, x, (1, 2), saved, stride=1).ravel().tolist() == [0, 11, 0, 100]


@both_layouts
@pytest.mark.parametrize("saved", [{}, {"return_indices": True}, {"return_workspace": True}], ids=str)
def test_an_infinite_gradient_affects_only_its_argmax(layout, saved):
    op = create_pool(layout, 19, stride=2, padding=1, **saved).grad_input()
    dy, second = create_sample_inputs(op)
    dy.flat[::50] = np.inf
    assert_correct(op, [dy, second], target="host")


@both_layouts
def test_invalid_indices_are_refused_and_keep_the_raw_function_inside_its_arrays(layout):
    op = create_pool(layout, 19, stride=2, padding=1, return_indices=True).grad_input()
    dy, indices = create_sample_inputs(op)
    out_of_range = np.random.default_rng(0).choice([-1, 7 * 9, 2**31, -(2**31), 2**63 - 1, -(2**63)], indices.shape)
    for invalid_indices, edge in itertools.product((out_of_range, indices + 2**32), EDGES):
        dx = create_guarded_array(np.full(op.outputs[0].shape, np.nan, "float32"), edge)
        tvmconv.build(op).function()(dy, invalid_indices, dx)
        assert np.isfinite(dx).all()
        with pytest.raises(ValueError, match="outside its window"):
            tvmconv.build(op)(dy, invalid_indices)


@both_layouts
@pytest.mark.parametrize(
    "options",
    [
        {"window": 2},
        {"window": (5, 3), "stride": 2, "padding": (2, 1), "ceil_mode": True},
        {"window": 3, "stride": (1, 3), "dilation": (2, 3), "padding": ((1, 2), (2, 4))},
        {"window": (2, 1), "stride": (2**29, 1), "dilation": (2**29, 1), "padding": ((2**29, 0), (0, 0))},
        "channels",
    ],
    ids=str,
)
def test_exactly_the_indices_outside_their_windows_are_refused(layout, options):
    if options == "channels":
        options = {"window": to_layout(layout, 1, 1, 1, 3), "stride": to_layout(layout, 1, 1, 1, 2), "padding": "SAME"}
    pool = create_pool(layout, 9, return_indices=True, **options)
    dy, indices = create_sample_inputs(pool.grad_input())
    x = np.zeros(pool.input_shape, "float32")
    functions = (lambda *arrays: call_function(pool.grad_input(), *arrays)), tvmconv.build(pool.grad_input())
    for position in 0, -1, *np.random.default_rng(0).choice(indices.size, 4):
        one_hot = np.zeros_like(dy)
        one_hot.flat[position] = 1
        for value in (*range(-10, 75), indices.flat[position] + 2**32, 2**32 - 1, 2**31, -(2**63)):
            changed = indices.copy()
            changed.flat[position] = value
            # The reference drops the gradient of an invalid index.
            expected = reference.max_pool2d_grad(one_hot, x, indices=changed, layout=layout, **options)
            for function in functions:
                if expected.any():
                    np.testing.assert_array_equal(function(one_hot, changed), expected)
                else:
                    with pytest.raises(ValueError, match="indices has a value outside its window"):
                        function(one_hot, changed)


def test_invalid_indices_leave_out_unchanged():
    x, out = np.ones((1, 8, 8, 8), "float32"), np.full((1, 8, 8, 8), 7, "float32")
    y, indices = tvmconv.max_pool2d(x, 2, return_indices=True)
    tensorflow_argmax = indices * 8 + np.arange(8)
    tensorflow_argmax.flags.writeable = False
    with pytest.raises(ValueError, match=r"from 0 to 439.*h \* 8 \+ w"):
        tvmconv.max_pool2d_grad(y, x, 2, indices=tensorflow_argmax, out=out)
    assert (out == 7).all()
    assert tvmconv.max_pool2d_grad(y[:0], x[:0], 2, indices=indices[:0]).shape == (0, 8, 8, 8)


@both_layouts
@settings(max_examples=10)
@given(st.data())
def test_random_pools(layout, data):
    assert_correct(data.draw(draw_pools(layout)).grad_input())


@both_layouts
@with_and_without_indices
def test_pools_over_channels(layout, saved):
    window, stride = (to_layout(layout, 1, 1, 1, value) for value in (3, 2))
    assert_correct(create_pool(layout, 21, window, stride=stride, return_indices=saved).grad_input())


@both_layouts
@pytest.mark.parametrize("window", [2, 17], ids=["uint8", "int32"])
def test_the_workspace_round_trip(layout, window):
    op = create_pool(layout, 9, window, size=(19, 21), stride=2, return_workspace=True)
    assert_correct(op, target="host")
    assert_correct(op.grad_input(), target="host")


@settings(max_examples=5)
@given(draw_convs("NCHW", ["float64"]))
def test_convolutions_agree_with_pytorch(op):
    torch = pytest.importorskip("torch")
    x, w = create_sample_inputs(op)
    tensors = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    padded = torch.nn.functional.pad(tensors[0], op.padding[1] + op.padding[0])
    y = torch.conv2d(padded, tensors[1], stride=op.stride, dilation=op.dilation, groups=op.groups)
    dy = np.random.default_rng(1).uniform(-1, 1, y.shape)
    dx, dw = torch.autograd.grad(y, tensors, torch.tensor(dy))
    assert_allclose(call_function(op, x, w), y.detach(), rtol=0, atol=1e-11)
    assert_allclose(call_function(op.grad_input(), dy, w), dx, rtol=0, atol=1e-11)
    assert_allclose(call_function(op.grad_filter(), x, dy), dw, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2, "padding": 1}, {"stride": (1, 2), "dilation": 2, "ceil_mode": True}],
    ids=str,
)
def test_pools_agree_with_pytorch_on_ties_and_nans(options):
    torch = pytest.importorskip("torch")
    op = create_pool("NCHW", 11, size=(12, 18), dtype="float64", return_indices=True, **options)
    [x] = create_sample_inputs(op)
    tensor = torch.tensor(x, requires_grad=True)
    y, indices = torch.nn.functional.max_pool2d(tensor, 3, return_indices=True, **options)
    dy = np.random.default_rng(1).integers(-99, 99, y.shape).astype("float64")
    [dx] = torch.autograd.grad(y, tensor, torch.tensor(dy))
    assert_array_equal(call_function(op, x), [y.detach().numpy(), indices.numpy()])
    assert_array_equal(call_function(op.grad_input(), dy, indices.numpy()), dx)
    assert_array_equal(call_function(replace(op, return_indices=False).grad_input(), dy, x), dx)
