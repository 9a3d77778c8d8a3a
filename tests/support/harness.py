"""Creates workloads from sizes, and checks them through the public functions."""

from functools import partial

import numpy as np
import pytest
from guard_pages import EDGES, create_guarded_array
from hypothesis import strategies as st

import tvmconv
from tvmconv.arguments import FLOAT_DTYPES, LAYOUTS
from tvmconv.toolchain.targets import get_unsupported_reason, resolve_target
from tvmconv.verification.checking import check_results, compute_expected_outputs, create_sample_inputs

both_layouts = pytest.mark.parametrize("layout", LAYOUTS)
needs_avx2 = pytest.mark.skipif(bool(get_unsupported_reason(resolve_target("x86-64-v3"))), reason="needs an AVX2 CPU")


def to_layout(layout, n, h, w, c):
    return (n, h, w, c) if layout == "NHWC" else (n, c, h, w)


def from_nhwc(array, layout):
    return np.ascontiguousarray(np.transpose(array, to_layout(layout, 0, 1, 2, 3)))


def create_conv(layout, groups, inputs=1, outputs=1, *, size=(6, 9), window=(3, 3), batch=2, padding="SAME", **options):
    """Return a convolution with `inputs` and `outputs` channels per group. It is depthwise if `inputs` is 1."""
    if layout == "NCHW":
        filter_shape = (groups * outputs, inputs, *window)
    else:
        filter_shape = (*window, groups, outputs) if inputs == 1 else (*window, inputs, groups * outputs)
    shape = to_layout(layout, batch, *size, groups * inputs)
    return tvmconv.Conv2d(shape, filter_shape, padding=padding, layout=layout, depthwise=inputs == 1, **options)


def create_pool(layout, channels, window=3, *, size=(7, 9), batch=2, **options):
    return tvmconv.MaxPool2d(to_layout(layout, batch, *size, channels), window, layout=layout, **options)


def call_function(op, *inputs, out=None):
    """Call the public NumPy function that computes `op`."""
    forward = getattr(op, "forward", op)
    function = getattr(tvmconv, op.task)
    if isinstance(forward, tvmconv.AvgPool2d):
        options = {name: value for name, value in op.describe()[1].items() if name not in ("input_shape", "dtype")}
        return function(*inputs, *([] if op is forward else [forward.input_shape]), **options, out=out)
    options = {name: getattr(forward, name) for name in ("stride", "padding", "dilation", "layout")} | {"out": out}
    if isinstance(op, tvmconv.Conv2d):
        return function(*inputs, activation=op.activation, **options)
    if isinstance(forward, tvmconv.Conv2d):
        return function(*inputs, op.outputs[0].shape, **options)
    options |= {"window": forward.window, "ceil_mode": forward.ceil_mode}
    if op is forward:
        return function(*inputs, return_indices=op.return_indices, **options)
    if forward.return_indices:
        return function(inputs[0], np.zeros(forward.input_shape, forward.dtype), indices=inputs[1], **options)
    return function(*inputs, **options)


def assert_correct(op, inputs=None, target=None):
    """Compare with the reference, with a guard page before each array and then after it.

    With a `target`, this calls a kernel built for it, and not the NumPy function.
    """
    inputs = create_sample_inputs(op) if inputs is None else inputs
    expected = compute_expected_outputs(op, inputs)
    run = tvmconv.build(op, target=target) if target else partial(call_function, op)
    for edge in EDGES:
        # An element that the kernel leaves unwritten keeps this sentinel value.
        outputs = tuple(create_guarded_array(np.full(y.shape, 111, y.dtype), edge) for y in op.outputs)
        run(*(create_guarded_array(array, edge) for array in inputs), out=outputs if len(outputs) > 1 else outputs[0])
        check_results(outputs, expected)


def _draw_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def draw_convs(draw, layout, dtypes=("float32",), epilogue=False):
    window, stride, dilation = draw(_draw_pairs(1, 5)), draw(_draw_pairs(1, 3)), draw(_draw_pairs(1, 3))
    padding = draw(st.sampled_from(["SAME", "SAME_LOWER", "VALID"]) | st.tuples(_draw_pairs(0, 4), _draw_pairs(0, 4)))
    size = []
    for axis in (0, 1):
        span = (window[axis] - 1) * dilation[axis] + 1
        total_padding = sum(padding[axis]) if isinstance(padding, tuple) else span * (padding != "VALID")
        size.append(max(span - total_padding, 1) + draw(st.integers(0, (9, 35)[axis])))
    widths = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 16, 17, 24])
    depthwise = st.tuples(st.integers(1, 40), st.just(1), st.sampled_from([1, 1, 2, 3]))
    channels = draw(depthwise | st.tuples(st.integers(1, 7), widths, widths))
    options = {"batch": draw(st.integers(1, 3)), "dtype": draw(st.sampled_from(dtypes))}
    if epilogue:
        options["bias"] = draw(st.booleans())
        options["activation"] = draw(st.sampled_from([None, "relu", "relu6", "hardswish", "silu", "gelu"]))
    return create_conv(
        layout, *channels, size=size, window=window, stride=stride, dilation=dilation, padding=padding, **options
    )


@st.composite
def draw_pools(draw, layout, dtypes=FLOAT_DTYPES):
    window, stride, dilation = draw(_draw_pairs(1, 5)), draw(_draw_pairs(1, 3)), draw(_draw_pairs(1, 2))
    # An image at least as large as the window's span, with less padding than that, leaves no window empty.
    spans = [(taps - 1) * step + 1 for taps, step in zip(window, dilation, strict=True)]
    size = spans[0] + draw(st.integers(0, 9)), spans[1] + draw(st.integers(0, 35))
    explicit = st.tuples(*(_draw_pairs(0, span - 1) for span in spans))
    padding = draw(st.sampled_from(["SAME", "SAME_LOWER", "VALID"]) | explicit)
    return create_pool(
        layout,
        draw(st.integers(1, 40)),
        window,
        size=size,
        stride=stride,
        dilation=dilation,
        padding=padding,
        ceil_mode=draw(st.booleans()),
        return_indices=draw(st.booleans()),
        batch=draw(st.integers(1, 3)),
        dtype=draw(st.sampled_from(dtypes)),
    )
