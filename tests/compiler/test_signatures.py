"""Symbolic sizes: a kernel returns the whole array, or names the size that is invalid."""

import numpy as np
import pytest
from tvm import te, tirx

import tvmconv
from tvmconv.compiler import signatures


def create_vector(dtype="int32"):
    n = tirx.Var("n", dtype)
    return n, te.placeholder((n,), "uint8", name="x")


def infer_output_shape(x, y, length):
    array = np.broadcast_to(np.uint8(0), (length,))
    return signatures.infer_operands((x,), (y,), [array])[1][0].shape


@pytest.mark.parametrize("is_intermediate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "get_shape", "length", "message"),
    [
        ("int32", lambda n: (n * n,), 65537, "overflows int32"),
        ("int32", lambda n: (n * 65536 // 65536,), 65537, "overflows int32"),
        ("int32", lambda n: (n << 16,), 65537, "overflows int32"),
        ("int32", lambda n: (n + n,), 2**30, "overflows int32"),
        ("int32", lambda n: (n, n), 65536, r"2\^31 elements"),
        ("int64", lambda n: (n.astype("int32"),), 2**32 + 1, "overflows int32"),
        ("int64", lambda n: (n * n,), 2**32, "overflows int64"),
        ("int64", lambda n: (n, n), 2**32, "address space"),
        ("int64", lambda n: (n - 5,), 3, "negative"),
        ("int32", lambda n: (n - 5, n - 5), 3, "negative"),
        ("int32", lambda n: (8 // n,), 0, "divides by zero"),
    ],
)
def test_invalid_sizes_are_rejected(dtype, get_shape, length, message, is_intermediate):
    n, x = create_vector(dtype)
    y = stage = te.compute(get_shape(n), lambda *_: x[0], name="stage")
    if is_intermediate:
        y = te.compute((1,), lambda _: stage(*[0] * stage.ndim))
    with pytest.raises(ValueError, match=f"stage.*{message}"):
        infer_output_shape(x, y, length)


def test_a_reduction_extent_that_overflows_is_rejected():
    n, x = create_vector()
    k = te.reduce_axis((0, n * n))
    y = te.compute((1,), lambda _: te.sum(x[k % n], k), name="y")
    with pytest.raises(ValueError, match="overflows int32"):
        infer_output_shape(x, y, 65537)


@pytest.mark.parametrize(
    ("get_size", "expected"),
    [
        (lambda n: n * n, 65537**2),
        (lambda n: (n - 3) // 2 + 1, 32768),
        (lambda n: n >> 4, 4096),
        (lambda n: te.min(n, 7), 7),
        (lambda n: te.if_then_else(n > 5, n % 5, n), 2),
        (lambda n: (n.astype("float32") * 1.5).astype("int64"), 98305),
    ],
)
def test_int64_sizes_are_exact(get_size, expected):
    n, x = create_vector("int64")
    assert infer_output_shape(x, te.compute((get_size(n),), lambda _: x[0]), 65537) == (expected,)


def test_a_kernel_checks_each_new_shape():
    n, x = create_vector()
    kernel = tvmconv.build(te.compute((n * n,), lambda i: x[i // n]), [x])
    np.testing.assert_array_equal(kernel(np.arange(2, dtype="uint8")), [0, 0, 1, 1])
    with pytest.raises(ValueError, match="overflows int32"):
        kernel(np.zeros(65537, "uint8"))


def test_a_chain_deeper_than_the_recursion_limit():
    _, x = create_vector()
    y = x
    for _ in range(1500):
        y = te.compute((y.shape[0] - 1,), lambda i: y[i] + y[i + 1])  # noqa: B023
    signatures.check_signature((x,), (y,))
    assert infer_output_shape(x, y, 2000) == (500,)


def test_an_intermediate_size_must_come_from_an_input():
    _, x = create_vector()
    stage = te.compute((te.var("m"),), lambda _: x[0], name="stage")
    with pytest.raises(ValueError, match="stage's shape uses m"):
        tvmconv.build(te.compute((1,), lambda i: stage[i]), [x])


def test_bool_inputs_and_outputs():
    n, x = create_vector("int64")
    mask = te.placeholder((n,), "bool")
    kernel = tvmconv.build(te.compute((n,), lambda i: te.all(mask[i], x[i] > 3)), [x, mask])
    for length in 0, 1, 70:
        values, flags = np.arange(length, dtype="uint8"), np.arange(length) % 3 == 0
        np.testing.assert_array_equal(kernel(values, flags), flags & (values > 3), strict=True)
        flags.flags.writeable = False
        out = np.ones(2 * length, bool)[::2]
        np.testing.assert_array_equal(kernel(values, flags, out=out), flags & (values > 3), strict=True)
