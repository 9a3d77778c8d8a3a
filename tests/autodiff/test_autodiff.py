"""`gradient` against finite differences in float64, to second order."""

import random

import numpy as np
import pytest
from autodiff_checks import BATCH, WIDTH, check_gradient, create_placeholder
from tvm import te, tirx, topi

from tvmconv.autodiff import maximum, winner


def to_float64(value):
    return tirx.const(value, "float64")


def create_reduce_axis(*bounds):
    return te.reduce_axis(bounds if len(bounds) == 2 else (0, *bounds))


UNARY = (
    "abs exp exp2 exp10 log log2 log10 log1p sqrt rsqrt sigmoid erf sin cos tan asin acos atan sinh cosh tanh asinh "
    "atanh floor ceil trunc round nearbyint"
)
FUNCTIONS = {name: lambda a, b, name=name: getattr(tirx, name)(a) * b for name in UNARY.split()} | {
    "acosh": lambda a, b: tirx.acosh(a + b + 1),
    "pow": lambda a, b: tirx.power(a, b) + tirx.power(-a, to_float64(3)) + tirx.power(a, to_float64(0)),
    "div": lambda a, b: a / b - 1 / a,
    "fmod": lambda a, b: tirx.fmod(a * 3, b),
    "floormod": lambda a, b: tirx.FloorMod(-a * 3, b),
    "atan2": tirx.atan2,
    "hypot": tirx.hypot,
    "copysign": lambda a, b: tirx.copysign(a - 0.5, b - 0.5),
    "max and min": lambda a, b: te.max(a * a, b) * te.min(a, b),
    "logaddexp": tirx.logaddexp,
    "fma": lambda a, b: tirx.call_intrin("float64", "tirx.fma", a, b, a),
    "select": lambda a, b: tirx.Select(te.any(a > b, a < 0.3), a * b, b * b),
    "through an integer": lambda a, b: (a * 5).astype("int32").astype("float64") * b,
    "let": lambda a, b: tirx.Let(v := tirx.Var("v", "float64"), a * b, v * v),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    a, b = create_placeholder(6), create_placeholder(6)
    y = te.compute((6,), lambda i: FUNCTIONS[name](a(i), b(i)))
    check_gradient(y, [a, b], low=0.1, high=0.9, build=False)


INDICES = {
    "transposed": ((6, 4), lambda i, j: (j, i)),
    "broadcast": ((4, 6), lambda i, j: (0, j)),
    "strided and flipped": ((2, 3), lambda i, j: (3 - 2 * i, 5 - 2 * j)),
    "diagonal": ((4, 2), lambda i, j: (i, i)),
    "sheared": ((2, 3), lambda i, j: (i + j, i - j + 2)),
    "repeated": ((7, 11), lambda i, j: (i // 2, j // 2)),
    "tiled": ((7, 11), lambda i, j: (i % 4, j % 5)),
    "rolled": ((4, 6), lambda i, j: ((i - 1) % 4, (j + i) % 6)),
    "reshaped": ((3, 8), lambda i, j: ((i * 8 + j) // 6, (i * 8 + j) % 6)),
    "nested divisions": ((23, 2), lambda i, j: (i // 2 // 3, i // 2 % 3 * 2 + j)),
    "negative divisor": ((6, 2), lambda i, j: (i // -2 + 3, j)),
    "truncated": ((6, 7), lambda i, j: (tirx.truncdiv(i - 2, 2) + 1, tirx.truncmod(j, 3))),
    "bits": ((8, 4), lambda i, j: (i >> 1, (i & 1) + (j ^ 1))),
    "product": ((3, 3), lambda i, j: (i, i * j)),
    "variable divisor": ((4, 3), lambda i, j: (i // (j + 1), j)),
    "clamped": ((8, 6), lambda i, j: (te.min(te.max(i - 2, 0), 3), j)),
    "reflected": ((4, 9), lambda i, j: (tirx.abs(i - 2), te.if_then_else(j < 6, j, 10 - j))),
    "int64": ((4, tirx.const(3, "int64")), lambda i, j: (i.astype("int64"), (j + i).astype("int32"))),
    "scaled by a float": ((7, 6), lambda i, j: (te.floor(i.astype("float32") * 0.5).astype("int32"), j)),
}


@pytest.mark.parametrize("name", INDICES)
def test_index(name):
    shape, index = INDICES[name]
    x = create_placeholder(4, 6)
    check_gradient(te.compute(shape, lambda i, j: te.sin(x(*index(i, j)))), [x])


def create_argmax_value(x, r):
    def combine(old, new):
        return tirx.Select(old[1] >= new[1], old[0], new[0]), tirx.Select(old[1] >= new[1], old[1], new[1])

    argmax = te.comm_reducer(combine, lambda a, b: (tirx.const(-1, a), te.min_value(b)))
    return te.compute((4,), lambda i: argmax((r.var, x[i, r]), axis=r))[1]


def multiply_tuple_sums(x, r):
    add = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *_: (to_float64(0), to_float64(0)))
    first, second = te.compute((4,), lambda i: add((x[i, r], x[i, r] * x[i, r]), axis=r))
    return first * second


STAGES = {
    "sum from 2": lambda x: te.compute(
        (4,), lambda i: te.sum(x[i, (r := create_reduce_axis(2, 5))] * x[i, r - 1], axis=r)
    ),
    "unused axis": lambda x: te.compute((4,), lambda i: te.sum(x[i, 0] * x[i, 1], axis=create_reduce_axis(3))),
    "running sum": lambda x: te.compute(
        (4, 6), lambda i, j: te.sum(te.exp(x[i, (r := create_reduce_axis(j + 1))]), axis=r)
    ),
    "max from 1": lambda x: te.compute((4,), lambda i: te.max(te.sin(x[i, (r := create_reduce_axis(1, 5))]), axis=r)),
    "maximum": lambda x: te.compute(
        (2,), lambda i: maximum(x[i + (r := create_reduce_axis(3)), (q := create_reduce_axis(6))], axis=[r, q])
    ),
    "winner's value": lambda x: winner(topi.max(x * x, axis=1)).op.output(0),
    "argmax's value": lambda x: create_argmax_value(x, create_reduce_axis(6)),
    "two sums": lambda x: multiply_tuple_sums(x, create_reduce_axis(6)),
    "two outputs": lambda x: topi.multiply(*te.compute((4,), lambda i: (x[i, 0] * x[i, 1], te.exp(x[i, 2])))),
    "min": lambda x: topi.min(x * x, axis=0),
    "product": lambda x: topi.prod(x, axis=1),
    "scalar": lambda x: x * te.compute((), lambda: te.sum(x[(r := create_reduce_axis(4)), r], axis=r)),
    "softmax": lambda x: topi.nn.softmax(x),
    "log_softmax": lambda x: topi.nn.log_softmax(x),
    "matmul": lambda x: topi.matmul(x, x, transp_b=True),
    "pad": lambda x: topi.nn.pad(x * x, (1, 0), (2, 1), 3.0),
    "mirror_pad": lambda x: topi.nn.mirror_pad(x * x, (1, 2), (2, 1)),
    "dilate": lambda x: topi.nn.dilate(x * x, (2, 3)),
    "reshape": lambda x: topi.reshape(x * x, (2, 3, 4)),
    "concatenate": lambda x: topi.concatenate([x, x * x, topi.flip(x, 1)], axis=1),
    "slice": lambda x: topi.strided_slice(x * x, [3, 1], [0, 6], [-2, 2]),
    "max pool": lambda x: create_pool(x, "max"),
    "average pool": lambda x: create_pool(x, "avg"),
    "adaptive pool": lambda x: topi.nn.adaptive_pool(topi.reshape(x * x, (1, 1, 4, 6)), (3, 4), "avg"),
    "itself": lambda x: x,
    "unrelated": lambda x: te.compute((2,), lambda i: i.astype("float64")),
}


def create_pool(x, kind):
    return topi.nn.pool2d(topi.reshape(x * x, (1, 1, 4, 6)), (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), kind, True)


@pytest.mark.parametrize("name", STAGES)
def test_stages(name):
    x = create_placeholder(4, 6)
    check_gradient(STAGES[name](x), [x])


@pytest.mark.parametrize("reducer", [te.sum, te.max, te.min])
def test_reduction_with_a_condition(reducer):
    x, r = create_placeholder(4, 6), create_reduce_axis(6)
    y = te.compute((4,), lambda i: reducer(te.sin(x[i, r - i]), axis=r, where=r >= i))
    check_gradient(y, [x])


def test_sum_with_an_initial_value():
    x, r = create_placeholder(4, 6), create_reduce_axis(6)
    check_gradient(te.compute((4,), lambda i: te.sum(x[i, r] * x[i, r], axis=r, init=x(i, 0))), [x])


SYMBOLIC = {
    "softmax": lambda x: topi.nn.softmax(x, axis=0),
    "flattened": lambda x: topi.reshape(x * x, (BATCH * WIDTH * 2,)),
    "reshaped": lambda x: topi.reshape(x * x, (WIDTH, BATCH * 2)),
    "flipped": lambda x: topi.flip(x * x, 0),
    "concatenated": lambda x: topi.concatenate([x, x * x]),
    "rolled": lambda x: te.compute(x.shape, lambda i, j, k: te.sin(x[(i + 1) % BATCH, j // 2, k])),
    "window": lambda x: te.compute((BATCH - 1,), lambda i: te.max(x[i + (r := create_reduce_axis(2)), 0, r], axis=r)),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_shapes(name):
    x = create_placeholder(BATCH, WIDTH, 2)
    check_gradient(SYMBOLIC[name](x), [x])


def test_indices_from_data_keep_their_guards():
    x, rows = create_placeholder(4, 6), te.placeholder((5,), "int64", "rows")

    def compute_element(i, j):
        row = rows[i - 1]
        gathered = te.if_then_else(te.all(row >= 0, row < 4), te.max(x[row, j] * x[row, 0], x[row, 1]), to_float64(0))
        return te.if_then_else(i >= 1, gathered, x[0, j])

    check_gradient(te.compute((6, 6), compute_element), [x], [(rows, np.array([3, 1, 1, 99, -5]))])


def create_random_stage(rng, tensors):
    """Return a stage that reads `tensors` through random guarded indices."""
    taps = [
        create_reduce_axis(start := rng.randint(-1, 1), start + rng.randint(1, 3)) for _ in range(rng.randint(0, 2))
    ]

    def create_index(axes):
        result = tirx.const(rng.randint(-1, 2), rng.choice(["int32", "int32", "int64"]))
        for axis in rng.sample(axes, min(len(axes), rng.randint(1, 2))):
            result += axis * rng.choice([1, 1, 1, 2, 3, -1, -2])
        size = rng.randint(2, 4)
        return rng.choice(
            [result] * 4 + [result // size, result % size, result // size + create_parity(axes), te.max(result, 1)]
        )

    def create_parity(axes):
        return rng.choice(axes) % 2 if axes else 0

    def create_read(axes):
        tensor = rng.choice(tensors)
        indices = [create_index(axes) for _ in tensor.shape]
        inside = [condition for i, size in zip(indices, tensor.shape, strict=True) for condition in (i >= 0, i < size)]
        return te.if_then_else(te.all(True, *inside), tensor(*indices), to_float64(rng.random()))

    def create_value(axes, depth):
        if depth == 0:
            return create_read(axes)
        a, b = create_value(axes, depth - 1), create_value(axes, rng.randrange(depth))
        condition = rng.choice(
            [create_index(axes) < create_index(axes), create_index(axes).equal(create_index(axes)), a > b + 0.1]
        )
        return rng.choice(
            [a * b, a - b, te.sin(a) * b, a / (b * b + 1), te.max(a, b + 0.1), te.if_then_else(condition, a, b)]
        )

    def compute_element(*axes):
        term = create_value([*axes, *(tap.var for tap in taps)], rng.randint(0, 1))
        return rng.choice([te.sum, te.sum, te.max, te.min])(term, axis=taps) if taps else term

    return te.compute([rng.randint(1, 5) for _ in range(rng.randint(0, 3))], compute_element)


@pytest.mark.parametrize("seed", range(24))
def test_random_expressions(seed):
    rng = random.Random(seed)
    x = create_placeholder(*(rng.randint(1, 6) for _ in range(rng.randint(0, 3))))
    first = create_random_stage(rng, [x])
    check_gradient(create_random_stage(rng, [x, first, first]) if seed % 2 else first, [x], seed=seed, build=seed < 8)
