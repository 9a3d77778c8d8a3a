import re

import numpy as np
import pytest
from guard_pages import create_guarded_array
from harness import both_layouts, create_conv, create_pool, to_layout
from schedule_checks import MACHINES, TARGETS, assert_config_correct, create_program, get_scheduler
from tvm import te

import tvmconv
from tvmconv import reference
from tvmconv.schedules import Program
from tvmconv.schedules.microkernels.prefetch import CACHED_BATCH_BYTES
from tvmconv.verification.checking import create_sample_inputs
from tvmconv.verification.evaluation import evaluate_tensors

both_argmax_formats = pytest.mark.parametrize("saved", ["return_indices", "return_workspace"])
TENTH = np.float32(0.1)


def get_template(x, y):
    return Program([x], [y], MACHINES["x86-64-v3"]).primary_scheduler.template


@both_layouts
@both_argmax_formats
@pytest.mark.parametrize("channels", [1, 19])
def test_scatter_agrees_with_the_tile_for_any_argmax(layout, saved, channels):
    options = {"size": (17, 13), "stride": (1, 2), "dilation": (2, 1), "padding": (5, 4), saved: True}
    op = create_pool(layout, channels, (7, 9), **options).grad_input()
    dy, valid_argmax = create_sample_inputs(op)
    rng = np.random.default_rng(0)
    dy = rng.integers(-9, 9, dy.shape).astype(dy.dtype)  # Sums of integers are exact in any order.
    invalid_argmax = rng.integers(-30, 260, valid_argmax.shape).astype(valid_argmax.dtype)
    scatter = {"scatter": True, "band": 5, "strip": 6, "rows": 1, "columns": 1}
    scatter |= dict.fromkeys(("transpose", "stage"), layout == "NCHW")
    tile = next(config for config in op.space() if not config["scatter"] and "in_place" not in config)
    # A kernel of the tensors does not validate the argmax, as one of the workload does.
    inputs, [dx] = op.tensors()
    kernels = [tvmconv.build(dx, inputs, config=config) for config in (scatter, tile)]
    for argmax in (valid_argmax, invalid_argmax):
        actual, expected = (kernel(create_guarded_array(dy), create_guarded_array(argmax)) for kernel in kernels)
        np.testing.assert_array_equal(actual, expected)
        assert actual.any()


@both_argmax_formats
def test_staged_values_and_keys_have_equal_strides_if_only_the_wider_dtype_needs_padding(saved):
    op = create_pool("NHWC", 32, (3, 3), size=(9, 11), stride=1, dtype="float64", **{saved: True}).grad_input()
    config = {"stage": True, "scatter": False, "chunk": 32}
    assert_config_correct(create_program(op), config, op, f"equal_strides_{saved}")


@both_layouts
def test_a_user_defined_window_and_its_gradient_get_the_template(layout):
    spatial = [layout.index(axis) for axis in "HW"]
    shape, pooled = (to_layout(layout, 2, size, size, 19) for size in (11, 5))
    x, dy, taps = te.placeholder(shape), te.placeholder(pooled), [te.reduce_axis((0, 3)) for _ in spatial]

    def compute_mean(*index):
        source = dict(enumerate(index)) | {axis: 2 * index[axis] + tap for axis, tap in zip(spatial, taps, strict=True)}
        return te.sum(x(*source.values()) / 9, taps)

    y = te.compute(pooled, compute_mean)
    [dx] = tvmconv.gradient(y, [x], head=dy)
    assert get_template(x, y) == get_template(dy, dx) == "window"
    rng = np.random.default_rng(0)
    image, head = rng.random(shape, "float32"), rng.random(pooled, "float32")
    weights = np.full((3, 3, 19, 1) if layout == "NHWC" else (19, 1, 3, 3), 1 / 9)
    expected = reference.depthwise_conv2d(image, weights, stride=2, layout=layout)
    np.testing.assert_allclose(tvmconv.build(y, [x])(image), expected, rtol=1e-6)
    expected = reference.depthwise_conv2d_grad_input(head, weights, shape, stride=2, layout=layout)
    np.testing.assert_allclose(tvmconv.build(dx, [dy])(head), expected, rtol=1e-6)


@pytest.mark.parametrize("is_padding", [True, False])
def test_only_a_guard_at_the_image_bounds_is_padding(is_padding):
    x, tap = te.placeholder((1, 1, 40, 8)), te.reduce_axis((0, 3))

    def sum_window(n, h, w, c):
        is_inside = te.all(w + tap >= 1, w + tap < (41 if is_padding else 30))
        return te.sum(te.if_then_else(is_inside, x[n, h, w + tap - 1, c], 0.0), tap)

    y = te.compute(x.shape, sum_window)
    assert get_template(x, y) == ("window" if is_padding else "reduction")
    expected = np.convolve(np.arange(40) < (40 if is_padding else 29), np.ones(3), "same")
    np.testing.assert_array_equal(tvmconv.build(y, [x])(np.ones((1, 1, 40, 8), "float32"))[0, 0, :, 0], expected)


@both_layouts
@pytest.mark.parametrize(
    ("input_dtype", "sum_dtype", "output_dtype"),
    [
        ("int8", "int8", "int8"),
        ("uint8", "int32", "uint8"),
        ("int16", "float32", "bool"),
        ("bool", "int32", "int32"),
        ("float32", "int16", "int64"),
    ],
)
def test_window_sums_of_bools_and_small_integers(layout, input_dtype, sum_dtype, output_dtype):
    x, taps = te.placeholder(to_layout(layout, 2, 6, 21, 19), input_dtype), [te.reduce_axis((0, 2)) for _ in "hw"]
    shape, offsets = to_layout(layout, 2, 5, 20, 19), to_layout(layout, 0, *taps, 0)
    sums = te.compute(
        shape, lambda *i: te.sum(x(*(a + b for a, b in zip(i, offsets, strict=True))).astype(sum_dtype), taps)
    )
    y = te.compute(shape, lambda *i: sums(*i) > 3 if output_dtype == "bool" else sums(*i).astype(output_dtype))
    image = np.random.default_rng(0).integers(0, 3, tuple(map(int, x.shape))).astype(input_dtype)
    np.testing.assert_array_equal(tvmconv.build(y, [x])(image), evaluate_tensors([y], [x], [image])[0])


@both_layouts
@pytest.mark.parametrize(
    ("channels", "options"),
    [
        ((1, 1, 1), {"size": (1, 100_020), "window": (1, 100_000)}),
        ((1, 100_000, 9), {"size": (1, 3), "window": (1, 1)}),
        ((8, 1, 1), {"size": (301, 302), "window": (300, 300)}),
    ],
)
def test_a_long_convolution_keeps_its_digits(layout, channels, options):
    op = create_conv(layout, *channels, batch=1, padding="VALID", **options)
    x, w = np.full(op.inputs[0].shape, TENTH), np.ones(op.inputs[1].shape, "float32")
    term_count = channels[1] * np.prod(options["window"])
    np.testing.assert_allclose(tvmconv.build(op)(x, w), float(TENTH) * term_count, rtol=5e-6)


@both_layouts
@pytest.mark.parametrize(("size", "window"), [(512, 512), (512, 256), (130, 120)])
def test_a_large_average_pool_keeps_its_digits(layout, size, window):
    op = tvmconv.AvgPool2d(to_layout(layout, 1, size, size, 8), window, stride=window // 16, layout=layout)
    np.testing.assert_allclose(tvmconv.build(op)(np.full(op.input_shape, TENTH)), TENTH, rtol=5e-6)


@pytest.mark.parametrize("scatter", [False, True])
def test_the_gradient_of_a_long_max_pool_keeps_its_digits(scatter):
    window = 10_000
    op = create_pool("NHWC", 1, (1, window), size=(1, 2 * window - 1), stride=1, batch=1, return_indices=True)
    kernel = tvmconv.build(op.grad_input(), config={"scatter": scatter, "transpose": False, "stage": False})
    dx = kernel(np.full(op.outputs[0].shape, TENTH), np.full(op.outputs[0].shape, window - 1, "int64"))
    np.testing.assert_allclose(dx.ravel(), (np.arange(dx.size) == window - 1) * float(TENTH) * window, rtol=5e-6)


@both_layouts
@pytest.mark.parametrize(("window", "stride"), [(2, 2), (3, 1), (3, 2), (7, 7)])
def test_an_average_pool_and_its_gradient_use_vector_arithmetic(layout, window, stride):
    op = tvmconv.AvgPool2d(to_layout(layout, 1, 28, 28, 32), window, stride=stride, layout=layout)
    for workload in op, op.grad_input():
        plan = get_scheduler(workload).create_plan({})
        assert (plan.stage.kind, plan.stage.geometry.channels_last) == ("sum", layout == "NHWC")
        assert not re.search(r"v(add|mul)ss", tvmconv.build(workload, target="x86-64-v3").source("asm"))


def test_overlapping_window_sums_share_additions():
    op = tvmconv.AvgPool2d((1, 6, 6, 8), 3, stride=1)
    config = {"rows": 4, "columns": 4, "channels": 8, "lanes": 8, "unroll": "both", "separate": False}
    llvm_ir = tvmconv.build(op, target="x86-64-v3", config=config).source("ll")
    assert 0 < llvm_ir.count("fadd <8 x float>") < 16 * 8


@pytest.mark.parametrize("target", TARGETS)
@both_layouts
@pytest.mark.parametrize("group_width", [1, 3, 4])
def test_partial_vectors_need_no_scalar_multiply_add(target, layout, group_width):
    op = create_conv(layout, 29, group_width, group_width, size=(29, 30))
    assembly = tvmconv.build(op, target=target).source("asm")
    assert re.search(r"vfmadd\d+ps|fmla\s+v|v(fma|mla|mul)\.f32\s+q", assembly)
    assert not re.search(r"vfmadd\d+ss|fmadd\s+s|v(fma|mla|mul)\.f32\s+s", assembly)


@pytest.mark.parametrize("columns", [4, 8, 12, 15])
@pytest.mark.parametrize(("taps", "padding", "width"), [(2, 0, 31), (3, 0, 33), (3, 1, 29), (5, 2, 30), (7, 9, 16)])
def test_deinterleaving_loads_stay_inside_the_input(columns, taps, padding, width):
    op = create_conv("NCHW", 2, size=(5, width), window=(2, taps), stride=2, padding=(1, padding), bias=True)
    output_width = op.outputs[0].shape[3]
    config = {"transpose": False, "stage": False, "unroll": "both", "share": "all", "rows": 2}
    config |= {"columns": min(columns, output_width), "strip": output_width, "channels": 1, "lanes": 4}
    assert_config_correct(create_program(op, "cortex-a72"), config, op, f"deinterleave_{columns}_{taps}_{padding}")


def test_neon_depthwise_at_stride_2_needs_fewer_other_vector_instructions_than_multiply_adds():
    op = create_conv("NCHW", 8, size=(64, 64), stride=2, padding=1)
    assembly = tvmconv.build(op, target="cortex-a72").source("asm")
    mnemonics = re.findall(r"^\s+(\w+)\s+(?:\{ )?[vq]\d", assembly, re.MULTILINE)
    assert len(mnemonics) < 2 * (mnemonics.count("fmla") + mnemonics.count("fmul"))


@pytest.mark.parametrize("is_filter_gradient", [False, True])
def test_prefetching_does_not_change_the_result(is_filter_gradient):
    op = create_conv("NCHW", 9, 2, 2, size=(90, 101), padding=1, batch=7)
    op = op.grad_filter() if is_filter_gradient else op
    assert op.bytes > CACHED_BATCH_BYTES
    inputs = list(map(create_guarded_array, create_sample_inputs(op)))
    results = [tvmconv.build(op, config={"prefetch": prefetch})(*inputs) for prefetch in (False, True)]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_window_much_larger_than_the_image_skips_its_padding(layout):
    shape = (1, 7, 7, 24) if layout == "NHWC" else (1, 24, 7, 7)
    kernel = tvmconv.build(tvmconv.AvgPool2d(shape, 40_000, ceil_mode=True, layout=layout))
    x = np.random.default_rng(0).random(shape, "float32")
    assert kernel.config.template == "window"
    np.testing.assert_allclose(kernel(x), x.mean((layout.index("H"), layout.index("W")), keepdims=True), rtol=1e-5)


def test_both_separate_passes_round_their_columns_to_the_period():
    op = tvmconv.AvgPool2d((1, 2, 11, 40), 3, stride=(1, 3), layout="NCHW").grad_input()
    config = {"separate": True, "transpose": False, "unroll": "both", "rows": 2, "columns": 8, "strip": 9}
    assert_config_correct(create_program(op), config, op, "separate_period")
