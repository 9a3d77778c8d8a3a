import itertools

import numpy as np
import pytest
from expression_checks import all_machines, assert_computes, create_array, get_templates
from tvm import te, tirx

import tvmconv
from tvmconv.autodiff import maximum, winner


def define_reduction(x, axes, reducer=te.sum, **options):
    variables = {axis: te.reduce_axis((0, x.shape[axis])) for axis in axes}

    def reduce_element(*kept):
        remaining = iter(kept)
        indices = [variables[axis] if axis in axes else next(remaining) for axis in range(len(x.shape))]
        return reducer(x(*indices), list(variables.values()), **options)

    return te.compute([extent for axis, extent in enumerate(x.shape) if axis not in axes], reduce_element)


SHAPES = [
    ((37, 70), (1,)),
    ((37, 3), (1,)),
    ((5, 3000), (1,)),
    ((70, 37), (0,)),
    ((9001, 3), (0,)),
    ((21, 2100), (0,)),
    ((50001,), (0,)),
    ((3, 7, 11, 13), (0, 2, 3)),
    ((3, 7, 11, 13), (3, 1)),
    ((6, 1), (1,)),
]


@all_machines
@pytest.mark.parametrize(("shape", "axes"), SHAPES)
def test_sum(shape, axes, target):
    x, array = te.placeholder(shape), create_array(*shape)
    assert_computes(define_reduction(x, axes), [x], [array], array.sum(axes, "float64"), target, atol=1e-4)


@pytest.mark.parametrize(("shape", "axes"), SHAPES[:7])
def test_maximum_propagates_nan_and_argmax_takes_the_first(shape, axes):
    x, array = te.placeholder(shape), create_array(*shape).round()
    array.flat[array.size // 2] = np.nan
    y = define_reduction(x, axes, maximum)
    assert_computes([y, winner(y)], [x], [array], [array.max(axes), array.argmax(*axes)], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float64", "float16"])
def test_minimum_of_other_dtypes(dtype):
    x, array = te.placeholder((19, 45), dtype), create_array(19, 45, dtype=dtype)
    assert_computes(
        [define_reduction(x, (axis,), te.min) for axis in (0, 1)], [x], [array], [array.min(0), array.min(1)]
    )


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_symbolic_extents(axes):
    for shape in (tirx.Var("n", "int64"), 19), (te.var("n"), te.var("m")):
        x = te.placeholder(shape)
        y = define_reduction(x, axes)
        for rows in 0, 1, 7, 2999:
            array = create_array(rows, 19)
            assert_computes(y, [x], [array], array.sum(axes, "float64"), atol=1e-4)


@pytest.mark.parametrize("shape", [(3_000_000, 1), (1_000_000, 3), (40_000, 70)])
def test_a_long_sum_keeps_its_precision(shape):
    x = te.placeholder(shape)
    expected = np.full(shape[1], float(np.float32(0.1)) * shape[0])
    assert_computes(define_reduction(x, (0,)), [x], [np.full(shape, 0.1, "float32")], expected, rtol=3e-6)


def test_the_thread_count_changes_no_bit():
    x, array, results = te.placeholder((300_001,)), create_array(300_001), []
    kernel, original = tvmconv.build(define_reduction(x, (0,)), [x]), tvmconv.get_num_threads()
    try:
        for count in 1, 2, 5:
            tvmconv.set_num_threads(count)
            results.append(kernel(array).item())
    finally:
        tvmconv.set_num_threads(original)
    assert len(set(results)) == 1


@pytest.mark.parametrize("length", [50, 40_000])
def test_an_identity_that_is_not_neutral_counts_once(length):
    sum_from_five = te.comm_reducer(lambda a, b: a + b, lambda dtype: tirx.const(5, dtype))
    x, array = te.placeholder((3, length), "int32"), create_array(3, length, dtype="int32")
    assert_computes(define_reduction(x, (1,), sum_from_five), [x], [array], array.sum(1) + 5)


def test_a_reducer_that_is_not_associative_takes_its_terms_in_order():
    decay = te.comm_reducer(lambda a, b: a * 0.5 + b, lambda dtype: tirx.const(1, dtype))
    x, array = te.placeholder((11, 21)), create_array(11, 21)
    expected = [0.5**n + np.moveaxis(array, axis, 1) @ 0.5 ** np.arange(n)[::-1] for axis, n in enumerate(array.shape)]
    assert_computes([define_reduction(x, (axis,), decay) for axis in (0, 1)], [x], [array], expected)


def test_a_condition_and_bounds_that_depend_on_the_output():
    x, array = te.placeholder((13, 21)), create_array(13, 21)
    r = te.reduce_axis((2, 21))

    def sum_prefix(i, j):
        k = te.reduce_axis((0, i + 1))
        return te.sum(x[k, j], k)

    outputs = [te.compute((13,), lambda i: te.sum(x[i, r], r, where=r < i + 9)), te.compute(x.shape, sum_prefix)]
    assert_computes(outputs, [x], [array], [[array[i, 2 : i + 9].sum() for i in range(13)], array.cumsum(0)])


def test_softmax_and_matrix_vector_products():
    x, v, r = te.placeholder((23, 77)), te.placeholder((77,)), te.reduce_axis((0, 77))
    peak = define_reduction(x, (1,), te.max)
    powers = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - peak[i]))
    total = define_reduction(powers, (1,))
    weights = te.compute(x.shape, lambda i, j: powers[i, j] / total[i])
    y = te.compute((23,), lambda i: te.sum(weights[i, r] * v[r], r))
    a, b = create_array(23, 77), create_array(77)
    assert get_templates(y, [x, v]) == ["reduction", "elementwise", "reduction", "reduction"]
    assert_computes(y, [x, v], [a, b], np.exp(a) / np.exp(a).sum(1, keepdims=True) @ b)


@pytest.mark.parametrize("axis", [0, 1])
def test_every_config_gives_the_same_result(axis):
    x, array = te.placeholder((45, 75)), create_array(45, 75)
    for vectors, steps, strip in itertools.product((1, 8), (1, 5), (1, 50)):
        config = {"vectors": vectors, "steps": steps, "strip": strip}
        assert_computes(define_reduction(x, (axis,)), [x], [array], array.sum(axis, "float64"), config=config)
