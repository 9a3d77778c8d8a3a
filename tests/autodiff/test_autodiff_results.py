"""What `gradient` returns: its signature, the form and cost of its stages, winners, rounding and errors."""

import math

import ml_dtypes
import numpy as np
import pytest
from autodiff_checks import BATCH, check_gradient, create_placeholder, run_with_tvm
from tvm import te, tirx, topi

import tvmconv.te
from tvmconv.autodiff import NotDifferentiableError, gradient, maximum, selection, winner
from tvmconv.autodiff.expressions import format_expression
from tvmconv.verification.evaluation import evaluate_tensors

NAN, INF = math.nan, math.inf


def get_reduce_extents(tensor):
    return [int(axis.dom.extent) for axis in tensor.op.reduce_axis]


def get_input_names(tensor):
    return sorted(source.name for source in tensor.op.input_tensors)


def compute_gradient(y, x, values, head):
    dy = te.placeholder(y.shape, y.dtype)
    dtype = str(x.dtype)
    return run_with_tvm([x, dy], [np.array(values, dtype), np.array(head, dtype)], gradient(y, x, dy))[0]


def test_without_a_head_the_result_is_the_jacobian():
    a, x = create_placeholder(2, 3), create_placeholder(3)
    r = te.reduce_axis((0, 3))
    y = topi.exp(te.compute((2,), lambda i: te.sum(a[i, r] * x[r], axis=r)))
    matrix, vector = np.arange(6.0).reshape(2, 3) / 6, np.array([1.0, -2.0, 0.5])
    jacobian_a, jacobian_x, jacobian_y = run_with_tvm([a, x], [matrix, vector], gradient(y, [a, x, y]))
    derivative = np.diag(np.exp(matrix @ vector))
    np.testing.assert_allclose(jacobian_a, derivative[:, :, None] * vector)
    np.testing.assert_allclose(jacobian_x, derivative @ matrix)
    np.testing.assert_array_equal(jacobian_y, np.eye(2))


def test_hessian_of_a_scalar():
    x = create_placeholder(3)
    (derivative,) = gradient(topi.sum(x * x * x), x)
    values = np.array([1.0, 2.0, 3.0])
    np.testing.assert_allclose(run_with_tvm([x], [values], gradient(derivative, x))[0], np.diag(6 * values))


def test_head_with_leading_axes_and_inputs_that_are_stages_or_unused():
    x, unused, head = create_placeholder(3), create_placeholder(4), create_placeholder(2, 3)
    intermediate = x * x
    values, weights = np.array([1.0, 2.0, 3.0]), np.arange(6.0).reshape(2, 3)
    results = run_with_tvm([x, head], [values, weights], gradient(intermediate * x, (x, intermediate, unused), head))
    for result, expected in zip(results, (3 * values**2 * weights, values * weights, np.zeros((2, 4))), strict=True):
        np.testing.assert_allclose(result, expected, strict=True)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    ("window", "groups", "inputs", "outputs", "stride", "padding", "dilation"),
    [(3, 2, 2, 3, 2, 1, 1), (2, 3, 2, 1, 2, 0, 1), (2, 1, 3, 2, 3, 1, 2), (5, 3, 1, 2, 1, 0, 1), (1, 2, 1, 1, 2, 0, 1)],
)
def test_convolution_gradients_are_single_stages_with_minimal_loops(
    layout, window, groups, inputs, outputs, stride, padding, dilation
):
    sizes = {"N": 2, "H": 6, "W": 5, "C": groups * inputs}
    filter_shape = (window, window, inputs, groups * outputs)
    x = create_placeholder(*(sizes[axis] for axis in layout))
    w = create_placeholder(*(filter_shape if layout == "NHWC" else filter_shape[::-1]), name="w")
    y = tvmconv.te.conv2d(x, w, stride=stride, padding=padding, dilation=dilation, layout=layout)
    dy = create_placeholder(*y.shape, name="dy")
    dx, dw = gradient(y, [x, w], dy)
    assert (get_input_names(dx), get_input_names(dw)) == (["dy", "w"], ["dy", "x"])
    assert get_reduce_extents(dx) == [window, window] + [outputs] * (outputs > 1)
    assert get_reduce_extents(dw) == [int(y.shape[layout.index(axis)]) for axis in "NHW"]
    (transposed,) = gradient(dx, dy, create_placeholder(*x.shape))
    assert math.prod(get_reduce_extents(transposed)) == math.prod(get_reduce_extents(y))
    check_gradient(y, [x, w], build=False)


@pytest.mark.parametrize(
    ("shape", "index", "terms"),
    [
        ((30, 20), lambda i, j: (59 - 2 * i, 3 * j), 1),
        ((60,), lambda i: (i, i), 1),
        ((90, 40), lambda i, j: ((i * 40 + j) // 60, (i * 40 + j) % 60), 1),
        ((120, 180), lambda i, j: (i // 2, j % 60), 6),
        ((60, 7), lambda i, j: (i, 0), 7),
        ((50, 3), lambda i, j: (i + 4 * j, 5), 3),
    ],
)
def test_an_element_sums_only_the_terms_that_read_it(shape, index, terms):
    x = create_placeholder(60, 60)
    y = te.compute(shape, lambda *i: x(*index(*i)))
    assert math.prod(get_reduce_extents(gradient(y, x, create_placeholder(*shape))[0])) == terms


def test_a_selection_by_saved_indices_compares_them_with_the_position():
    x = create_placeholder(BATCH, 6, 8, 2)
    y = tvmconv.te.max_pool2d(x, 3, stride=2, padding=1)
    saved = te.placeholder(y.shape, "int32", "saved")
    selected = selection(y, lambda o, t: saved(*o) == (o[1] * 2 + t[0] - 1) * 8 + (o[2] * 2 + t[1] - 1))
    (dx,) = gradient(selected, x, create_placeholder(*y.shape, name="dy"))
    assert (get_input_names(dx), get_reduce_extents(dx)) == (["dy", "saved"], [3, 3])
    assert "] == i1 * 8 + i2," in format_expression(dx.op.body[0].source[0])


def reduce_padded_rows(x, reducer, padding):
    r = te.reduce_axis((0, 4))
    return te.compute(x.shape[:1], lambda i: reducer(te.if_then_else(r >= 1, x[i, r - 1], padding), axis=r))


def test_winner_follows_the_pooling_rule():
    rows = np.array([[1, 2, 2], [-INF, -INF, -INF], [NAN, 9, NAN], [NAN, INF, 0], [0, -0.0, -1]])
    x = create_placeholder(5, 3)
    y = reduce_padded_rows(x, maximum, tirx.const(-INF, "float64"))
    argmax = winner(y)
    values, selected, indices = run_with_tvm([x], [rows], [y, argmax.op.output(0), argmax])
    np.testing.assert_array_equal(values, rows.max(axis=1))
    np.testing.assert_array_equal(selected, values)
    assert indices.tolist() == [2, 1, 3, 1, 1]
    head = np.array([1, NAN, 3, INF, 5])
    expected = np.where(np.arange(1, 4) == indices[:, None], head[:, None], 0)
    np.testing.assert_array_equal(compute_gradient(y, x, rows, head), expected)


@pytest.mark.parametrize(("reducer", "padding", "expected"), [(maximum, -128, [1, 1, 3]), (te.min, 127, [1, 1, 1])])
def test_padding_is_never_selected_among_integers(reducer, padding, expected):
    x = te.placeholder((3, 3), "int8")
    y = reduce_padded_rows(x, reducer, tirx.const(padding, "int8"))
    rows = np.array([[-128] * 3, [127] * 3, [1, 1, 2]], "int8")
    assert run_with_tvm([x], [rows], [winner(y)])[0].tolist() == expected


def test_a_branch_not_taken_contributes_exactly_zero():
    x = create_placeholder(4)
    zero = tirx.const(0, "float64")
    y = te.compute((4,), lambda i: tirx.Select(x[i] > zero, te.sqrt(x[i]), zero))
    assert compute_gradient(y, x, [-1, 0, NAN, 4], [INF, NAN, 1, 1]).tolist() == [0, 0, 0, 0.25]
    y = te.compute((4,), lambda i: tirx.Select(x[i] < zero, zero, x(i)))
    assert compute_gradient(y, x, [-1, 0, NAN, 4], [NAN, 1, 2, 3]).tolist() == [0, 1, 2, 3]


def test_product_with_a_zero_factor():
    x = create_placeholder(3)
    assert compute_gradient(topi.prod(x), x, [2, 0, 5], 1).tolist() == [0, 10, 0]


def test_half_precision_is_summed_in_float32():
    x = te.placeholder((1,), "float16")
    y = te.compute((4000,), lambda i: x[0].astype("float32").astype("float16"))
    assert compute_gradient(y, x, [1], np.ones(4000)).tolist() == [4000]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_max_in_half_precision(dtype):
    x, head = te.placeholder((2, 3), dtype.__name__), te.placeholder((2,), dtype.__name__)
    (dx,) = gradient(topi.max(x, axis=1), x, head)
    arrays = [np.array([[1, 2, 2], [3, NAN, 1]], dtype), np.array([5, 7], dtype)]
    assert evaluate_tensors([dx], [x, head], arrays)[0].tolist() == [[0, 5, 0], [0, 7, 0]]


def test_casts_between_floats():
    x, head = te.placeholder((2,), "float32"), create_placeholder(2)
    y = te.compute((2,), lambda i: te.exp((x[i] * x[i]).astype("float64")))
    values = np.array([0.5, -1], "float32")
    result = run_with_tvm([x, head], [values, np.ones(2)], gradient(y, x, head))[0]
    np.testing.assert_allclose(result, 2 * values * np.exp(values**2), rtol=1e-6, strict=True)


def test_an_empty_output_gives_zeros():
    x, head = create_placeholder(3), create_placeholder(0, 3)
    (dx,) = gradient(te.compute((0, 3), lambda i, j: x[j]), x, head)
    assert evaluate_tensors([dx], [], [])[0].tolist() == [0, 0, 0]


def test_errors_name_the_expression():
    x, r = create_placeholder(4, name="data"), te.reduce_axis((0, 4), "r")
    y = te.compute((4,), lambda i: 2 * tirx.call_pure_extern("float64", "lgamma", x[i]))
    with pytest.raises(NotDifferentiableError, match=r"lgamma.*data\["):
        gradient(y, x)
    norm = te.comm_reducer(tirx.hypot, lambda dtype: tirx.const(0, dtype))
    with pytest.raises(NotDifferentiableError, match=r"data\[r\] by hypot"):
        gradient(te.compute((), lambda: norm(x(r), axis=r)), x)
    external = te.extern((4,), [x], lambda ins, outs: tirx.call_packed("f", ins[0], outs[0]), name="external")
    with pytest.raises(NotDifferentiableError, match="external"):
        gradient(topi.exp(external), x)
    assert len(gradient(y * external, external)) == 1


def test_bad_arguments():
    x = create_placeholder(4)
    with pytest.raises(ValueError, match=r"head has shape \[4, 2\]"):
        gradient(x * x, x, create_placeholder(4, 2))
    with pytest.raises(TypeError, match="head is float32"):
        gradient(x * x, x, te.placeholder((4,), "float32"))
    with pytest.raises(TypeError, match="int32"):
        gradient(x * x, te.placeholder((4,), "int32"))
    with pytest.raises(TypeError, match="ndarray"):
        gradient(x * x, [np.zeros(4)])
    with pytest.raises(ValueError, match="max or min"):
        winner(topi.sum(x))
