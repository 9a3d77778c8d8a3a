import itertools

import numpy as np
import pytest
from expression_checks import all_machines, assert_computes, create_array, create_program, get_templates
from tvm import te, tirx

import tvmconv


@all_machines
@pytest.mark.parametrize("shape", [(), (1,), (31,), (33,), (7, 3), (5, 17), (3, 70, 65)])
def test_broadcast_along_each_axis(shape, target):
    x = te.placeholder(shape)
    vectors = [te.placeholder((extent,)) for extent in shape]
    y = te.compute(shape, lambda *i: sum((v[index] for v, index in zip(vectors, i, strict=True)), x(*i) * 2))
    arrays = [create_array(*shape), *(create_array(extent, seed=1) for extent in shape)]
    assert_computes(y, [x, *vectors], arrays, sum(np.ix_(*arrays[1:]), arrays[0] * 2), target)


@pytest.mark.parametrize("inner", [1, 3, 40, None])
def test_symbolic_extents(inner):
    n, m = tirx.Var("n", "int64"), te.var("m") if inner is None else inner
    x, bias = te.placeholder((n, m)), te.placeholder((m,))
    y = te.compute((n, m), lambda i, j: x[i, j] + bias[j] + i.astype("float32"))
    for rows in 0, 1, 37:
        a, b = create_array(rows, inner or 35), create_array(inner or 35)
        assert_computes(y, [x, bias], [a, b], a + b + np.arange(rows)[:, None])


@all_machines
@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((70, 45), (1, 0), "float32"),
        ((2, 3, 19, 9), (0, 2, 3, 1), "float32"),
        ((2, 9, 19, 3), (0, 3, 1, 2), "uint8"),
        ((17, 5, 33), (2, 1, 0), "float16"),
        ((18, 21), (1, 0), "float64"),
    ],
)
def test_transpose(shape, order, dtype, target):
    x, array = te.placeholder(shape, dtype), create_array(*shape, dtype=dtype)
    y = te.compute([shape[axis] for axis in order], lambda *i: x(*(i[order.index(axis)] for axis in range(len(i)))))
    assert_computes(y, [x], [array], array.transpose(order), target)


INDEXING = {
    "flip": ((6, 50), lambda x, i, j: x[5 - i, 49 - j], lambda a: a[::-1, ::-1]),
    "slice": ((3, 24), lambda x, i, j: x[2 * i, 2 * j + 1], lambda a: a[::2, 1:49:2]),
    "reshape": ((20, 15), lambda x, i, j: x[(i * 15 + j) // 50, (i * 15 + j) % 50], lambda a: a.reshape(20, 15)),
    "repeat": ((12, 100), lambda x, i, j: x[i // 2, j // 2], lambda a: a.repeat(2, 0).repeat(2, 1)),
    "repeat three times": ((6, 150), lambda x, i, j: x[i, j // 3], lambda a: a.repeat(3, 1)),
    "tile": ((6, 150), lambda x, i, j: x[i, j % 50], lambda a: np.tile(a, 3)),
    "clamp": (
        (6, 56),
        lambda x, i, j: x[i, te.max(te.min(j - 3, 49), 0)],
        lambda a: np.pad(a, ((0, 0), (3, 3)), "edge"),
    ),
    "pad": (
        (8, 56),
        lambda x, i, j: te.if_then_else(te.all(i >= 1, i < 7, j >= 3, j < 53), x[i - 1, j - 3], 0.0),
        lambda a: np.pad(a, ((1, 1), (3, 3))),
    ),
    "dilate": (
        (6, 100),
        lambda x, i, j: te.if_then_else(j % 2 == 1, x[i, (j - 1) // 2], 0.0),
        lambda a: np.stack([0 * a, a], 2).reshape(6, 100),
    ),
    "concatenate": (
        (6, 132),
        lambda x, i, j: te.if_then_else(j < 32, x[i, j], te.if_then_else(j < 82, x[i, j - 32], x[i, 131 - j])),
        lambda a: np.hstack([a[:, :32], a, a[:, ::-1]]),
    ),
}


@all_machines
@pytest.mark.parametrize("name", INDEXING)
def test_index_arithmetic(name, target):
    shape, read, compute_expected = INDEXING[name]
    x, array = te.placeholder((6, 50)), create_array(6, 50)
    assert_computes(te.compute(shape, lambda i, j: read(x, i, j)), [x], [array], compute_expected(array), target)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_guarded_gather_reads_only_valid_indices(dtype):
    x, indices = te.placeholder((9, 20)), te.placeholder((37,), dtype)
    rows = te.compute((37, 20), lambda i, j: te.if_then_else(indices[i] < 9, x[indices[i], j], -1.0))
    columns = te.compute((9, 37), lambda i, j: te.if_then_else(indices[j] < 20, x[i, indices[j]], -1.0))
    a, index = create_array(9, 20), np.where(np.arange(37) % 5, np.arange(37) % 9, 10**9).astype(dtype)
    expected = np.where(index[:, None] < 9, a[index % 9], -1), np.where(index < 20, a[:, index % 20], -1)
    assert_computes([rows, columns], [x, indices], [a, index], expected)


def test_guarded_division_never_divides_by_zero():
    a, b = (te.placeholder((37,), "int32") for _ in "ab")
    y = te.compute((37,), lambda i: te.if_then_else(b[i] != 0, a[i] // b[i], 7))
    dividends, divisors = np.arange(-18, 19, dtype="int32") * 5, np.arange(37, dtype="int32") % 5 - 2
    assert_computes(y, [a, b], [dividends, divisors], np.where(divisors, dividends // (divisors + (divisors == 0)), 7))


@all_machines
def test_bool_inputs_intermediates_and_outputs(target):
    x, mask = te.placeholder((5, 27)), te.placeholder((5, 27), "bool")
    is_kept = te.compute(x.shape, lambda i, j: te.all(mask[i, j], x[i, j] > 0))
    y = te.compute((27, 5), lambda j, i: te.if_then_else(is_kept[i, j], x[i, j], 0.0))
    a, m = create_array(5, 27), create_array(5, 27, dtype="bool", seed=1)
    assert_computes([is_kept, y], [x, mask], [a, m], [m & (a > 0), (a * (m & (a > 0))).T], target)


def test_bool_mask_in_a_convolutions_epilogue():
    x, w, mask = te.placeholder((1, 9, 9, 19)), te.placeholder((3, 3, 1, 19)), te.placeholder((1, 9, 9, 19), "bool")
    conv = tvmconv.te.conv2d(x, w, padding="SAME")
    y = te.compute(conv.shape, lambda *i: te.if_then_else(mask(*i), conv(*i), 0.0))
    is_positive = te.compute(conv.shape, lambda *i: conv(*i) > 0)
    arrays = [create_array(1, 9, 9, 19), create_array(3, 3, 1, 19), create_array(1, 9, 9, 19, dtype="bool", seed=1)]
    sums = tvmconv.conv2d(*arrays[:2], padding="SAME")
    assert get_templates([y, is_positive], [x, w, mask]) == ["window"]
    assert_computes([y, is_positive], [x, w, mask], arrays, [sums * arrays[2], sums > 0])


def test_let_and_external_functions():
    x, variable = te.placeholder((21,)), tirx.Var("v", "float32")
    y = te.compute(
        (21,), lambda i: tirx.Let(variable, x[i] + 1, variable * tirx.call_pure_extern("float32", "cbrtf", variable))
    )
    a = create_array(21)
    assert_computes(y, [x], [a], (a + 1) * np.cbrt(a + 1))


def test_fusion_keeps_the_rounding_of_a_half_precision_intermediate():
    x = te.placeholder((40,), "float16")
    shifted = te.compute((40,), lambda i: x[i] + tirx.const(2048, "float16"))
    y = te.compute((40,), lambda i: shifted[i] - tirx.const(2048, "float16"))
    a = create_array(40, dtype="float16")
    assert_computes(y, [x], [a], (a + np.float16(2048)) - np.float16(2048), rtol=0, atol=0)


def test_every_config_gives_the_same_result():
    x, a = te.placeholder((37, 75)), create_array(37, 75)
    for y, expected in (
        (te.compute((75, 37), lambda j, i: x[i, j]), a.T),
        (te.compute((37, 74), lambda i, j: x[i, j]), a[:, :74]),
    ):
        assert len(create_program(y, [x]).primary_scheduler.get_search_space()) > 1
        for vectors, block in itertools.product((1, 8), (1, 200)):
            assert_computes(y, [x], [a], expected, config={"vectors": vectors, "block": block})


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_unsigned_arithmetic_wraps(dtype):
    a, b = te.placeholder((37,), dtype), te.placeholder((37,), dtype)
    y = te.compute((37,), lambda i: tirx.Select(a(i) - b(i) > a(i), a(i) * b(i), a(i) + b(i)))
    x, z = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2, 37), dtype)
    np.testing.assert_array_equal(tvmconv.build(y, [a, b])(x, z), np.where(x - z > x, x * z, x + z))
