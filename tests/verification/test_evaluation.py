"""The NumPy evaluator of tensor expressions, against closed forms and TVM's own lowering."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx

import tvmconv.reference
import tvmconv.te
from tvmconv.verification.evaluation import evaluate_tensors

UNARY_INTRINSICS = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp10 exp2 floor isfinite isinf isnan
log log10 log1p log2 nearbyint round rsqrt sigmoid sin sinh sqrt tan tanh trunc"""
BINARY_INTRINSICS = "atan2 copysign hypot logaddexp max min nextafter power"
INTEGER_OPERATIONS = "bitwise_and bitwise_or bitwise_xor floordiv floormod max min truncdiv truncmod"


def evaluate_tensor(output, inputs, *arrays):
    return evaluate_tensors([output], inputs, arrays)[0]


def add_one(x):
    return te.compute(x.shape, lambda i: x[i] + 1)


def assert_matches_tvm(functions, a, b):
    x, y = (te.placeholder(a.shape, str(a.dtype)) for _ in range(2))
    outputs = te.compute(a.shape, lambda i: tuple(function(x(i), y(i)) for function in functions))
    results = [tvm.runtime.empty(a.shape, str(output.dtype)) for output in outputs]
    tirx.build(te.create_prim_func([x, y, *outputs]), "llvm")(*map(tvm.runtime.tensor, (a, b)), *results)
    for index, actual in enumerate(evaluate_tensors(list(outputs), [x, y], [a, b])):
        np.testing.assert_allclose(actual, results[index].numpy(), rtol=1e-9, err_msg=str(outputs[0].op.body[index]))


def test_float_intrinsics_match_tvm():
    unary = [lambda a, _, name=name: getattr(tirx, name)(a) for name in UNARY_INTRINSICS.split()]
    binary = [getattr(tirx, name) for name in BINARY_INTRINSICS.split()]
    assert_matches_tvm(unary + binary, np.array([-2.5, -0.5, 0.3, 0.5, 1.5, 2.5]), np.array([2, -1, 0.7, 3, -4, 1]))


def test_integer_operations_match_tvm():
    functions = [getattr(tirx, name) for name in INTEGER_OPERATIONS.split()]
    functions += [lambda a, _: a >> 1, lambda a, _: a << 2, lambda a, b: (a * b).astype("int8"), lambda a, _: ~a]
    assert_matches_tvm(functions, np.array([-7, 7, -7, 7, 300], "int32"), np.array([2, -2, -2, 2, 3], "int32"))


def test_convolution_with_a_symbolic_batch():
    random = np.random.default_rng(0)
    arrays = random.normal(size=(2, 7, 6, 4)), random.normal(size=(3, 3, 2, 6))
    x, w = te.placeholder((tirx.Var("n", "int64"), 7, 6, 4), "float64"), te.placeholder((3, 3, 2, 6), "float64")
    actual = evaluate_tensor(tvmconv.te.conv2d(x, w, stride=2, padding=1, groups=2), [x, w], *arrays)
    np.testing.assert_allclose(actual, tvmconv.reference.conv2d(*arrays, stride=2, padding=1, groups=2), atol=1e-12)


def test_only_inner_casts_and_reads_round_to_half_precision():
    x, array = te.placeholder((1,), "float32"), np.array([1 + 2**-14], "float32")
    half = te.compute((1,), lambda i: x[i].astype("float16"))
    inner = te.compute((1,), lambda i: x[i].astype("bfloat16").astype("float32"))
    reader = te.compute((1,), lambda i: half[i].astype("float32"))
    assert [result.item() for result in evaluate_tensors([half, inner, reader], [x], [array])] == [1 + 2**-14, 1, 1]


def test_guards_protect_reads_and_divisions():
    x, array = te.placeholder((3,), "int32"), np.array([6, 0, 3], "int32")
    guarded = te.compute((4,), lambda i: te.if_then_else(i > 0, te.if_then_else(x[i - 1] != 0, 6 // x[i - 1], -1), -2))
    assert evaluate_tensor(guarded, [x], array).tolist() == [-2, 1, -1, 2]
    for body in (lambda i: x[i - 1], lambda i: 6 // x[i], lambda i: tirx.Select(i > 0, x[i - 1], 0)):
        with pytest.raises(IndexError, match="unguarded"):
            evaluate_tensor(te.compute((3,), body), [x], array)


def test_reduction_with_dependent_extents_a_condition_and_an_initial_value():
    x, array = te.placeholder((6,), "int64"), 10 ** np.arange(6)

    def compute_element(i):
        j = te.reduce_axis((1, i + 1), "j")
        k = te.reduce_axis((0, j), "k")
        return te.sum(x[j + k], [j, k], where=k != 1, init=tirx.const(7, "int64"))

    expected = [7 + sum(array[j + k] for j in range(1, i + 1) for k in range(j) if k != 1) for i in range(4)]
    assert evaluate_tensor(te.compute((4,), compute_element), [x], array).tolist() == expected


def test_tuple_reducer_runs_in_order():
    x, array = te.placeholder((2, 4), "float32"), np.array([[1, 5, 5, 2], [-3, -4, -3, -9]], "float32")
    argmax = te.comm_reducer(
        lambda old, new: tuple(tirx.Select(new[0] > old[0], new[i], old[i]) for i in range(2)),
        lambda *_: (tirx.const(-np.inf, "float32"), tirx.const(-1, "int32")),
    )
    k = te.reduce_axis((0, 4), "k")
    maxima, indices = evaluate_tensors(te.compute((2,), lambda i: argmax((x[i, k], k.var), k)), [x], [array])
    assert (maxima.tolist(), indices.tolist(), indices.dtype) == ([5, -3], [1, 0], np.int32)


def test_long_and_empty_sums():
    x = te.placeholder((tirx.Var("n", "int64"),), "float32")
    k = te.reduce_axis((0, x.shape[0]), "k")
    total = te.compute((), lambda: te.sum(x[k], k))
    for size in (0, 200_001):
        assert evaluate_tensor(total, [x], np.ones(size, "float32")) == size


def test_shared_subexpressions_lets_and_long_chains():
    x, variable = te.placeholder((2,), "float64"), tirx.Var("v", "float64")

    def compute_element(i):
        value = tirx.Let(variable, x[i], variable * variable)
        for _ in range(12):
            value = value + value
        return value

    y = te.compute((2,), compute_element)
    for _ in range(1100):
        y = add_one(y)
    assert evaluate_tensor(y, [x], np.array([1.0, 3.0])).tolist() == [2**12 + 1100, 9 * 2**12 + 1100]


def test_bad_inputs_are_named():
    x = te.placeholder((2,), name="image")
    y = te.compute((2,), lambda i: x[i])
    with pytest.raises(ValueError, match=r"image has shape \(3,\), expected \(2,\)"):
        evaluate_tensor(y, [x], np.zeros(3))
    with pytest.raises(ValueError, match="image is neither in inputs"):
        evaluate_tensor(y, [])
