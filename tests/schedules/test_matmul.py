import itertools

import numpy as np
import pytest
from expression_checks import all_machines, assert_computes, create_array, get_templates
from tvm import te, tirx


def define_matmul(rows, depth, columns, transpose_a=False, transpose_b=False, dtype="float32"):
    a = te.placeholder((depth, rows) if transpose_a else (rows, depth), dtype)
    b = te.placeholder((columns, depth) if transpose_b else (depth, columns), dtype)
    k = te.reduce_axis((0, depth))

    def multiply(i, j):
        return te.sum((a[k, i] if transpose_a else a[i, k]) * (b[j, k] if transpose_b else b[k, j]), k)

    return te.compute((rows, columns), multiply), [a, b]


def assert_multiplies(rows, depth, columns, transposes=(False, False), dtype="float32", **options):
    y, inputs = define_matmul(rows, depth, columns, *transposes, dtype)
    a, b = create_array(rows, depth, dtype=dtype), create_array(depth, columns, dtype=dtype, seed=1)
    arrays = [np.ascontiguousarray(array.T if flag else array) for array, flag in zip((a, b), transposes, strict=True)]
    assert_computes(y, inputs, arrays, a.astype("float64") @ b.astype("float64"), **{"atol": 1e-3} | options)


@all_machines
@pytest.mark.parametrize("transposes", list(itertools.product([False, True], repeat=2)))
def test_ragged_sizes_in_each_layout(transposes, target):
    assert get_templates(*define_matmul(101, 301, 77, *transposes)) == ["matmul"]
    assert_multiplies(101, 301, 77, transposes, target=target)


@pytest.mark.parametrize(
    "sizes", [(4, 2, 5), (6, 16, 16), (7, 17, 17), (5, 9, 11), (1, 70, 33), (33, 70, 1), (9, 0, 9)]
)
def test_sizes_around_the_tile(sizes):
    assert_multiplies(*sizes)


@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-12), ("float16", 1e-3), ("int32", 0)])
def test_other_dtypes(dtype, rtol):
    assert_multiplies(13, 37, 21, dtype=dtype, rtol=rtol)


@pytest.mark.parametrize("config", [(1, 1, 1, 1, 1), (5, 3, 11, 30, 40), (16, 4, 1024, 1024, 1024)])
def test_any_config(config):
    assert_multiplies(
        29, 70, 53, (True, True), config=dict(zip(("rows", "vectors", "band", "strip", "depth"), config, strict=True))
    )


def test_symbolic_sizes():
    y, inputs = define_matmul(*(tirx.Var(name, "int64") for name in "mkn"))
    for rows, depth, columns in (1, 1, 1), (13, 0, 19), (0, 5, 5), (200, 300, 270):
        a, b = create_array(rows, depth), create_array(depth, columns)
        assert_computes(y, inputs, [a, b], a.astype("float64") @ b, atol=1e-3)


def test_a_batched_product_fuses_its_transposed_factor_and_its_epilogue():
    a, b, bias = te.placeholder((3, 20, 35)), te.placeholder((3, 18, 35)), te.placeholder((18,))
    k = te.reduce_axis((0, 35))
    transposed = te.compute((3, 35, 18), lambda n, i, j: b[n, j, i])
    product = te.compute((3, 20, 18), lambda n, i, j: te.sum(a[n, i, k] * transposed[n, k, j], k))
    y = te.compute(product.shape, lambda n, i, j: te.max(product[n, i, j] + bias[j], 0.0))
    arrays = [create_array(3, 20, 35), create_array(3, 18, 35), create_array(18)]
    assert get_templates(y, [a, b, bias]) == ["matmul"]
    assert_computes(y, [a, b, bias], arrays, np.maximum(arrays[0] @ arrays[1].mT + arrays[2], 0), atol=1e-4)


def test_a_long_depth_keeps_its_precision():
    y, inputs = define_matmul(6, 500_000, 8, transpose_a=True)
    arrays = [np.full((500_000, 6), 0.1, "float32"), np.ones((500_000, 8), "float32")]
    assert_computes(y, inputs, arrays, np.full((6, 8), 500_000 * float(np.float32(0.1))), rtol=5e-6)
