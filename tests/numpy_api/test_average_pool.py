import numpy as np
import pytest
from harness import assert_correct, both_layouts, to_layout
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te

import tvmconv
from tvmconv import reference
from tvmconv.arguments import FLOAT_DTYPES
from tvmconv.schedules import Machine, Program
from tvmconv.toolchain.targets import resolve_target


@pytest.mark.parametrize(("count_include_pad", "expected"), [(True, [3, 9, 9]), (False, [4.5, 9, 18])])
def test_the_divisor_never_counts_the_overhang_of_ceil_mode(count_include_pad, expected):
    x = np.array([3, 6, 3, 18], "float32").reshape(1, 1, 4, 1)
    y = tvmconv.avg_pool2d(x, (1, 3), stride=2, padding=(0, 1), ceil_mode=True, count_include_pad=count_include_pad)
    assert_allclose(y.ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("window", "options"),
    [
        (2, {}),
        (3, {"stride": 2, "padding": 1, "ceil_mode": True}),
        ((3, 4), {"stride": (1, 3), "padding": (1, 2), "count_include_pad": False, "ceil_mode": True}),
        (3, {"stride": 2, "padding": 1, "divisor_override": -5, "ceil_mode": True}),
        ((11, 12), {"padding": 1, "count_include_pad": False}),
    ],
    ids=str,
)
def test_kernels_and_reference_agree_with_pytorch(window, options):
    torch = pytest.importorskip("torch")
    x = torch.randn(2, 3, 10, 12, dtype=torch.float64, requires_grad=True)
    y = torch.nn.functional.avg_pool2d(x, window, **options)
    dy = torch.randn_like(y)
    [dx] = torch.autograd.grad(y, x, dy)
    x, y, dy, dx = (tensor.detach().numpy() for tensor in (x, y, dy, dx))
    for module in tvmconv, reference:
        assert_allclose(module.avg_pool2d(x, window, layout="NCHW", **options), y, rtol=0, atol=1e-14)
        for x_or_shape in x, x.shape, list(x.shape), np.array(x.shape):
            actual = module.avg_pool2d_grad(dy, x_or_shape, window, layout="NCHW", **options)
            assert_allclose(actual, dx, rtol=0, atol=1e-14)


@both_layouts
@settings(max_examples=6)
@given(st.data())
def test_random_geometries(layout, data):
    window = data.draw(st.tuples(st.integers(1, 5), st.integers(1, 5)))
    height, width = (taps + data.draw(st.integers(0, 20)) for taps in window)
    explicit_padding = st.tuples(*(st.tuples(*[st.integers(0, taps - 1)] * 2) for taps in window))
    op = tvmconv.AvgPool2d(
        to_layout(layout, 2, height, width, data.draw(st.integers(1, 40))),
        window,
        stride=data.draw(st.tuples(st.integers(1, 3), st.integers(1, 3))),
        padding=data.draw(st.sampled_from(["SAME", "VALID"]) | explicit_padding),
        ceil_mode=data.draw(st.booleans()),
        count_include_pad=data.draw(st.booleans()),
        layout=layout,
        dtype=data.draw(st.sampled_from(FLOAT_DTYPES)),
    )
    assert_correct(op)
    assert_correct(op.grad_input())


def test_half_precision_is_rounded_after_the_division():
    # Each sum of nine terms overflows float16.
    x = np.full((1, 5, 5, 1), 60000, "float16")
    assert_array_equal(tvmconv.avg_pool2d(x, 3, stride=1), 60000)
    assert tvmconv.avg_pool2d_grad(x[:, :3, :3], x, 3, stride=1)[0, 2, 2, 0] == 60000


def get_templates(op):
    program = Program(*op.tensors(), Machine.from_target(resolve_target("host")))
    return [scheduler.template for scheduler in program.schedulers]


@both_layouts
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_division_is_fused_into_one_window_stage(layout, dtype):
    options = {"stride": 2, "padding": 1, "layout": layout, "dtype": dtype}
    constant = tvmconv.AvgPool2d((1, 16, 16, 16), 3, **options)
    varying = tvmconv.AvgPool2d((1, 16, 16, 16), 3, count_include_pad=False, **options)
    assert [get_templates(op) for op in (constant, constant.grad_input(), varying)] == [["window"]] * 3


def test_tensor_expression_and_empty_batch():
    x, placeholder = np.arange(16, dtype="float32").reshape(1, 4, 4, 1), te.placeholder((1, 4, 4, 1))
    assert tvmconv.build(tvmconv.te.avg_pool2d(placeholder, 2), [placeholder])(x).ravel().tolist() == [
        2.5,
        4.5,
        10.5,
        12.5,
    ]
    assert tvmconv.avg_pool2d_grad(tvmconv.avg_pool2d(x[:0], 2), x[:0], 2).shape == (0, 4, 4, 1)


def test_the_memo_distinguishes_ints_from_floats_and_bools():
    x = np.ones((1, 4, 4, 1), "float32")
    tvmconv.avg_pool2d(x, 2, stride=(1, 1), divisor_override=1)
    for options in {"stride": (1.0, 1)}, {"stride": (True, 1)}, {"divisor_override": 1.0}:
        with pytest.raises(TypeError, match=next(iter(options))):
            tvmconv.avg_pool2d(x, 2, **{"stride": (1, 1), "divisor_override": 1} | options)
