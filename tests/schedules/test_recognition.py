"""A stage gets a window pattern only if it provably computes one."""

import math
import tracemalloc

import numpy as np
import pytest
from harness import both_layouts, create_conv, to_layout
from tvm import te, tirx

import tvmconv
from tvmconv.schedules.analysis.fusion import build_stages
from tvmconv.schedules.analysis.geometry import Axis
from tvmconv.schedules.analysis.patterns import FilterGradient, Window
from tvmconv.schedules.analysis.recognition import match_window_pattern
from tvmconv.verification.evaluation import evaluate_tensors

SHAPE = (2, 9, 3, 8)
X, W = te.placeholder(SHAPE, name="x"), te.placeholder((3, 1, 1, 8), name="w")
SHORT_FILTER, MASK = te.placeholder((2, 1, 1, 8), name="short"), te.placeholder(SHAPE, "bool", "mask")
INTEGERS = te.placeholder(SHAPE, "int32", "integers")


def create_reducer(combine, identity):
    return te.comm_reducer(lambda a, b: combine(a, b), lambda dtype: tirx.const(identity, dtype))


def is_inside(row):
    return te.all(row >= 0, row < SHAPE[1])


def create_window(get_term, reducer=te.sum):
    """Reduce three padded rows. `get_term` takes a function that reads a tensor at the tap, the row and the tap."""
    tap = te.reduce_axis((0, 3), "r")

    def compute_element(n, h, w, c):
        def read_padded(tensor=X, fill=0, guard=None, row=h + tap - 1):
            condition = is_inside(row) if guard is None else guard
            return te.if_then_else(condition, tensor[n, row, w, c], tirx.const(fill, tensor.dtype))

        return reducer(get_term(read_padded, h, tap.var, c), tap)

    return te.compute(SHAPE, compute_element)


def bind_with_let(value, get_body):
    variable = tirx.Var("v", value.ty)
    return tirx.Let(variable, value, get_body(variable))


def create_argmax(get_index):
    def combine(old, new):
        is_selected = te.all(new[1] >= 0, te.any(new[0] > old[0], old[1] < 0))
        return tuple(tirx.Select(is_selected, new[i], old[i]) for i in range(2))

    reducer = te.comm_reducer(combine, lambda *_: (tirx.const(-math.inf, "float32"), tirx.const(-1, "int32")))
    return create_window(lambda read, h, r, c: (read(fill=-math.inf), get_index(is_inside(h + r - 1), r)), reducer)[1]


def create_product(get_weight):
    return create_window(lambda read, h, r, c: read() * get_weight(h, r, c))


def create_guarded_sum(get_guard):
    return create_window(lambda read, h, r, c: read(guard=te.all(is_inside(h + r - 1), get_guard(h, r, c))))


WINDOWS = {
    "scaled sum": lambda: create_window(lambda read, *_: read() / 3),
    "let": lambda: create_window(lambda read, *_: bind_with_let(read(), lambda value: value * 2)),
    "square": lambda: create_window(lambda read, *_: read() * read()),
    "max from 0": lambda: create_window(lambda read, *_: read(INTEGERS), create_reducer(te.max, 0)),
    "min from 1": lambda: create_window(lambda read, *_: read(fill=1), create_reducer(te.min, 1)),
    "product from 1": lambda: create_window(lambda read, *_: read(fill=1), create_reducer(lambda a, b: a * b, 1)),
    "argmax": lambda: create_argmax(lambda guard, r: te.if_then_else(guard, r, -1)),
    "convolution": lambda: create_product(lambda h, r, c: W[r, 0, 0, c]),
    "one weight": lambda: create_product(lambda h, r, c: W[0, 0, 0, 0]),
    "weights shared by the channels": lambda: create_product(lambda h, r, c: W[r, 0, 0, 0]),
    "weights shared by the taps": lambda: create_product(lambda h, r, c: W[0, 0, 0, c]),
    "integer convolution": lambda: create_window(lambda read, h, r, c: read(INTEGERS) * INTEGERS[0, r, 0, c]),
    "one tensor as both factors": lambda: create_product(lambda h, r, c: X[0, r, 0, c]),
    "redundant guards": lambda: create_guarded_sum(lambda h, r, c: te.all(c < 8, h - r < 9, 2 * (h + r) > 1)),
}
NEAR_MISSES = {
    "sum from 5": lambda: create_window(lambda read, *_: read(fill=5), create_reducer(lambda a, b: a + b, 5)),
    "a + a": lambda: create_window(lambda read, *_: read(), create_reducer(lambda a, b: a + a, 0)),
    "b + b": lambda: create_window(lambda read, *_: read(), create_reducer(lambda a, b: b + b, 0)),
    "difference": lambda: create_window(lambda read, *_: read(), create_reducer(lambda a, b: a - b, 0)),
    "last term": lambda: create_window(lambda read, *_: read(), create_reducer(lambda a, b: b, 0)),
    "padding of 1": lambda: create_window(lambda read, *_: read(fill=1)),
    "zero padding of a max": lambda: create_window(lambda read, *_: read(), te.max),
    "unguarded index of an argmax": lambda: create_argmax(lambda guard, r: r),
    "negative index of an argmax": lambda: create_argmax(lambda guard, r: te.if_then_else(guard, r - 1, -1)),
    "hole": lambda: create_guarded_sum(lambda h, r, c: (h - 4) * (h - 4) + (r - 1) * (r - 1) > 0),
    "one tap excluded": lambda: create_guarded_sum(lambda h, r, c: h * 3 + r != 13),
    "diagonal guard": lambda: create_guarded_sum(lambda h, r, c: h - r < 7),
    "narrow guard": lambda: create_guarded_sum(lambda h, r, c: h + r < 9),
    "parity guard": lambda: create_guarded_sum(lambda h, r, c: (h + r) % 2 == 0),
    "channel guard": lambda: create_guarded_sum(lambda h, r, c: c < 7),
    "wrapping cast": lambda: create_guarded_sum(lambda h, r, c: (h.astype("int64") * 2**30).astype("int32") >= 0),
    "infinite factor": lambda: create_product(lambda h, r, c: 1 / r.astype("float32")),
    "two weights": lambda: create_product(lambda h, r, c: W[r, 0, 0, c] * W[0, 0, 0, c]),
    "permuted weights": lambda: create_product(lambda h, r, c: W[r, 0, 0, c * 3 % 8]),
    "weights by row": lambda: create_product(lambda h, r, c: W[h % 3, 0, 0, c]),
    "bool image": lambda: create_window(lambda read, *_: read(MASK), create_reducer(te.any, False)),
}


def assert_matches_evaluation(output):
    inputs, random = list(output.op.input_tensors), np.random.default_rng(0)
    arrays = [random.integers(-9, 3, [*map(int, tensor.shape)]).astype(str(tensor.dtype)) for tensor in inputs]
    [expected] = evaluate_tensors([output], inputs, arrays)
    np.testing.assert_allclose(tvmconv.build(output, inputs)(*arrays), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", WINDOWS)
def test_window_is_matched_and_correct(name):
    output = WINDOWS[name]()
    assert match_window_pattern(output.op).geometry.rows == Axis(9, 9, 3, 1, 1, -1)
    assert_matches_evaluation(output)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_is_declined_and_correct(name):
    output = NEAR_MISSES[name]()
    assert match_window_pattern(output.op) is None
    assert_matches_evaluation(output)


def test_weights_must_be_in_bounds_where_the_guard_is_false():
    tap = te.reduce_axis((0, 3))

    def compute_element(n, h, w, c):
        row = h + tap + 7
        return te.sum(te.if_then_else(row < 9, X[n, row, w, c] * SHORT_FILTER[tap, 0, 0, c], 0.0), tap)

    assert match_window_pattern(te.compute((2, 1, 3, 8), compute_element).op) is None


def test_te_max_keeps_its_finite_identity():
    tap = te.reduce_axis((0, 3))
    output = te.compute((2, 7, 3, 8), lambda n, h, w, c: te.max(X[n, h + tap, w, c], tap))
    assert match_window_pattern(output.op) is not None
    assert np.all(tvmconv.build(output, [X])(np.full(SHAPE, -np.inf, "float32")) == np.finfo("float32").min)


def test_a_selection_needs_separate_tensors_for_its_key_and_value():
    tap = te.reduce_axis((0, 3))

    def match_selection(keys):
        def compute_element(n, h, w, c):
            index = n, h + tap, w, c
            return te.sum(tirx.Select(keys(*index).astype("int32") == tap.var, X(*index), 0.0), tap)

        return match_window_pattern(te.compute((2, 7, 3, 8), compute_element).op).selection

    assert match_selection(INTEGERS).images == (0, 1)
    assert match_selection(X) is None


@pytest.mark.parametrize(
    ("get_channels", "is_matched"),
    [
        (lambda i, o: (o // 4 * 4 + i, o), True),
        (lambda i, o: (i * 2 + o // 4, o), False),
        (lambda i, o: (o // 4 * 4 + i, 7 - o), False),
        (lambda i, o: (o // 4 * 4 + i // 2, o), False),
    ],
)
def test_filter_gradient_needs_grouped_channels(get_channels, is_matched):
    head = te.placeholder((2, 7, 3, 8))
    n, h, w = (te.reduce_axis((0, extent)) for extent in (2, 7, 3))

    def compute_element(r, q, i, o):
        image_channel, head_channel = get_channels(i, o)
        return te.sum(X[n, h + r, w + q, image_channel] * head[n, h, w, head_channel], [n, h, w])

    output = te.compute((3, 1, 4, 8), compute_element)
    assert isinstance(match_window_pattern(output.op), FilterGradient) == is_matched
    assert_matches_evaluation(output)


@both_layouts
@pytest.mark.parametrize("options", [{}, {"padding": 1, "count_include_pad": False}, {"ceil_mode": True}])
def test_average_pool_and_its_gradient_are_windows(layout, options):
    pool = tvmconv.AvgPool2d(to_layout(layout, 2, 12, 10, 5), 3, stride=2, layout=layout, **options)
    for workload in (pool, pool.grad_input()):
        [pattern] = [stage.pattern for stage in build_stages(*workload.tensors())[0] if stage.reduction]
        assert isinstance(pattern, Window)


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 1, "size": (1, 10**8), "window": (1, 9)},
        {"groups": 1, "outputs": 514, "size": (1, 10**6), "window": (1, 10**4), "stride": (1, 4096)},
        {"groups": 2**12, "inputs": 2**8, "outputs": 2**8, "size": (1, 1), "window": (1, 1)},
    ],
)
def test_memory_does_not_depend_on_the_extents(options):
    convolution = create_conv("NCHW", **options)
    for workload in (convolution, convolution.grad_input(), convolution.grad_filter()):
        [output] = workload.tensors()[1]
        tracemalloc.start()
        pattern = match_window_pattern(output.op)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert pattern is not None
        assert peak_bytes < 2**20
