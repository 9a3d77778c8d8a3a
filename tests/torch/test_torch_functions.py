"""tvmconv.torch's functions against torch.nn.functional's."""

import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import tvmconv
import tvmconv.torch as tvmconv_torch
from tvmconv.records import history
from tvmconv.torch import functional

NCHW, NHWC = torch.contiguous_format, torch.channels_last
both_formats = pytest.mark.parametrize("memory_format", [NCHW, NHWC], ids=["nchw", "channels_last"])


def create_tensor(*shape, memory_format=NCHW, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, memory_format=memory_format).uniform_(-1, 1).requires_grad_()


def create_operands(memory_format=NCHW, dtype=torch.float32):
    """Most tests share these shapes, and so their kernels."""
    return (
        create_tensor(2, 4, 5, 6, memory_format=memory_format, dtype=dtype),
        create_tensor(4, 2, 3, 3, dtype=dtype),
        create_tensor(4, dtype=dtype),
    )


def run_conv(x, w, bias, library=tvmconv_torch):
    return library.conv2d(x, w, bias, 1, 1, 1, 2)


def run_pool(x, library=tvmconv_torch):
    return library.max_pool2d(x, 3, 2, 1)


def assert_matches(name, tensors, *args, **kwargs):
    """Values, strides and gradients equal PyTorch's, and come from tvmconv's kernels."""
    actual, expected = (getattr(library, name)(*tensors, *args, **kwargs) for library in (tvmconv_torch, F))
    assert functional.shared_functions.fallback_reason is None
    torch.testing.assert_close(actual, expected, check_stride=True)
    if isinstance(actual, tuple):
        actual, expected = actual[0], expected[0]
    dy = torch.rand_like(expected)
    torch.testing.assert_close(torch.autograd.grad(actual, tensors, dy), torch.autograd.grad(expected, tensors, dy))


@pytest.mark.parametrize(("x_format", "w_format"), [(NCHW, NCHW), (NHWC, NCHW), (NHWC, NHWC), (NCHW, NHWC)])
def test_convolution_in_each_memory_format(x_format, w_format):
    x, w = create_tensor(2, 4, 5, 6, memory_format=x_format), create_tensor(4, 2, 3, 3, memory_format=w_format)
    assert_matches("conv2d", (x, w, create_tensor(4)), padding=1, groups=2)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options", [{"padding": "same", "dilation": (1, 3)}, {"stride": [2], "padding": "valid"}], ids=["same", "valid"]
)
def test_convolution_arguments(options):
    assert_matches("conv2d", (create_tensor(2, 3, 7, 8), create_tensor(6, 1, 2, 4)), groups=3, **options)


@pytest.mark.parametrize("shape", [(1, 4, 5, 1), (2, 4, 1, 5)])
def test_axes_of_size_one_in_channels_last(shape):
    x = create_tensor(*shape, memory_format=NHWC)
    assert_matches("conv2d", (x, create_tensor(4, 1, 3, 3, memory_format=NHWC)), padding=1, groups=4)
    assert_matches("max_pool2d", (x,), 3, 1, 1)


def test_unbatched_and_sliced_inputs():
    _, w, bias = create_operands()
    for x in create_tensor(4, 5, 6), create_tensor(2, 4, 5, 12)[..., ::2]:
        assert_matches("conv2d", (x, w, bias), padding=1, groups=2)
        assert_matches("max_pool2d", (x,), 3, 2, 1)


@both_formats
def test_pool(memory_format):
    x = create_operands(memory_format)[0]
    assert_matches("max_pool2d", (x,), 3, 2, 1)
    assert_matches("max_pool2d", (x,), [2, 3], dilation=(2, 1), ceil_mode=True, return_indices=True)


@both_formats
def test_tensors_are_not_copied(memory_format, kernel_calls):
    x, w, bias = create_operands(memory_format)
    y = run_conv(x, w, bias)
    dy = torch.ones_like(y)
    dx, dw = torch.autograd.grad(y, (x, w), dy)
    addresses = [[tensor.data_ptr() for tensor in arguments] for _, arguments in kernel_calls]
    assert addresses == [[tensor.data_ptr() for tensor in call] for call in [(x, w, bias, y), (dy, w, dx), (x, dy, dw)]]
    assert dx.stride() == x.stride()


@pytest.mark.parametrize(
    ("input_index", "tasks", "saved"), [(0, ["conv2d_grad_input"], [1]), (1, ["conv2d_grad_filter"], [0]), (2, [], [])]
)
def test_only_the_needed_gradient_is_computed(input_index, tasks, saved, kernel_calls):
    tensors = [tensor.requires_grad_(i == input_index) for i, tensor in enumerate(create_operands())]
    y = run_conv(*tensors)
    assert [id(tensor) for tensor in y.grad_fn.saved_tensors if tensor is not None] == [id(tensors[i]) for i in saved]
    y.sum().backward()  # The gradient of a sum is expanded from one element.
    assert [call.op.task for call in kernel_calls[1:]] == tasks
    torch.testing.assert_close(
        tensors[input_index].grad, torch.autograd.grad(run_conv(*tensors, F).sum(), tensors[input_index])[0]
    )


def test_pool_saves_one_byte_an_output():
    y = run_pool(create_operands()[0])
    assert [(tensor.dtype, tensor.shape) for tensor in y.grad_fn.saved_tensors if tensor is not None] == [
        (torch.uint8, y.shape)
    ]


def test_saved_tensors_are_released_after_backward():
    x, w, bias = create_operands()
    activation = x * 2
    y = run_conv(activation, w, bias)
    run_pool(y).sum().backward()
    references = [weakref.ref(tensor.untyped_storage()) for tensor in (activation, y)]
    assert all(reference() is not None for reference in references)
    del activation, y
    assert all(reference() is None for reference in references)


def test_zero_tensor_cotangent():
    x, w, bias = create_operands()
    run_conv(x, w, bias).sgn().sum().backward()
    assert not x.grad.any()


@both_formats
def test_gradcheck_to_second_order(memory_format):
    x, w, bias = create_operands(memory_format, torch.float64)
    for function, inputs in (run_conv, (x, w, bias)), (run_pool, (x,)):
        assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
        assert functional.shared_functions.fallback_reason is None


@both_formats
def test_opcheck(memory_format, kernel_calls):
    x, w, bias = create_operands(memory_format)
    torch.autograd.grad(run_conv(x, w, bias).sum() + run_pool(x).sum(), (x, w))
    assert len(kernel_calls) == 5
    for op, arguments in list(kernel_calls):
        tensors = [
            a.permute(0, 3, 1, 2) if memory_format is NHWC and operand.batched else a
            for operand, a in zip(op.inputs, arguments, strict=False)
        ]
        operator = torch.ops.tvmconv.run if len(op.outputs) == 1 else torch.ops.tvmconv.pool_with_winners
        torch.library.opcheck(
            operator.default,
            (json.dumps(op.describe()), *(t.detach().requires_grad_(t.is_floating_point()) for t in tensors)),
        )


def test_compile_takes_any_batch_and_leaves_symbolic_sizes_to_pytorch(kernel_calls):
    def run_layers(x, w, bias, library=tvmconv_torch):
        return run_pool(run_conv(x, w, bias, library), library)

    compiled = torch.compile(run_layers, fullgraph=True, backend="aot_eager")
    _, w, bias = create_operands()
    for shape, call_count in ((2, 4, 5, 6), 5), ((3, 4, 5, 6), 5), ((3, 4, 7, 9), 0):
        kernel_calls.clear()
        inputs = create_tensor(*shape), w, bias
        actual, expected = compiled(*inputs), run_layers(*inputs, F)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs)
        )
        assert len(kernel_calls) == call_count


def test_inference_mode(kernel_calls):
    x, w, bias = create_operands()
    with torch.inference_mode():
        torch.testing.assert_close(run_pool(run_conv(x + 1, w, bias)), run_pool(run_conv(x + 1, w, bias, F), F))
    assert len(kernel_calls) == 2


def test_autocast(kernel_calls):
    # Sums of these small integers are exact in bfloat16.
    x, w, bias = tensors = [tensor.detach().round().requires_grad_() for tensor in create_operands()]
    with torch.autocast("cpu"):
        actual, expected = (run_pool(run_conv(x, w, bias, library), library) for library in (tvmconv_torch, F))
        assert run_pool(x).dtype == run_pool(x, F).dtype
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), tensors), torch.autograd.grad(expected.sum(), tensors))
    assert len(kernel_calls) == 6


def test_flops_are_counted():
    counts = []
    for library in tvmconv_torch, F:
        y = run_pool(run_conv(*create_operands(), library), library)
        with FlopCounterMode(display=False) as counter:
            run_pool(run_conv(*create_operands(), library), library)
        with FlopCounterMode(display=False) as backward_counter:
            y.sum().backward()
        assert backward_counter.get_total_flops() > 0
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_unsupported_calls_fall_back_to_pytorch(kernel_calls):
    x, w, bias = create_operands()
    for image, dense in (
        (create_tensor(1, 128, 2, 2), create_tensor(128, 128, 1, 1)),
        (x.to(memory_format=NHWC), create_tensor(3, 4, 1, 1)),
    ):
        assert torch.equal(tvmconv_torch.conv2d(image, dense), F.conv2d(image, dense))
    for image, weight in ((2, 4, 1, 1), (4, 2, 3, 3)), ((1, 64, 3, 3), (4, 32, 3, 3)):
        inputs = create_tensor(*image, memory_format=NHWC), create_tensor(*weight, memory_format=NHWC), bias
        torch.testing.assert_close(run_conv(*inputs), run_conv(*inputs, F), check_stride=True)
    assert run_conv(x[:0], w, bias).shape == (0, 4, 5, 6)
    assert run_conv(x.to("meta"), w.to("meta"), None).is_meta
    assert run_conv(x.cfloat(), w.cfloat(), None).is_complex()
    torch.testing.assert_close(torch.func.vmap(lambda image: run_conv(image, w, bias))(x), run_conv(x, w, bias, F))
    torch.testing.assert_close(torch.func.jvp(run_pool, (x,), (x,))[1], run_pool(x, F))
    assert not kernel_calls


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda f, x, w: f.conv2d(x, w, groups=4),
        lambda f, x, w: f.conv2d(x, w.double(), groups=2),
        lambda f, x, w: f.conv2d(x, w, torch.ones(3), groups=2),
        lambda f, x, w: f.conv2d(x, w, padding="same", stride=2, groups=2),
        lambda f, x, w: f.conv2d(x, w, padding="SAME", groups=2),
        lambda f, x, w: f.conv2d(x, w, stride=(1, 1, 1, 1), groups=2),
        lambda f, x, w: f.conv2d(x, w, dilation=9, groups=2),
        lambda f, x, w: f.conv2d(x[0, 0], w, groups=2),
        lambda f, x, w: f.max_pool2d(x, 3, padding=2),
        lambda f, x, w: f.max_pool2d(x, 3, padding="same"),
        lambda f, x, w: f.max_pool2d(x, 0),
        lambda f, x, w: f.conv2d(x, None, None, 1, 0, 1, 1),
        lambda f, x, w: f.conv1d(x[0], w, groups=2),
        lambda f, x, w: f.conv1d(x[..., 0], w[..., 0], stride=(1, 1), groups=2),
        lambda f, x, w: f.max_pool1d(x, 2),
        lambda f, x, w: f.conv_transpose2d(x, w, stride=2, output_padding=2, groups=2),
        lambda f, x, w: f.conv_transpose2d(x, w, None, 1, "same", 0, 2),
        lambda f, x, w: f.conv_transpose2d(x, w, padding=4, groups=2),
        lambda f, x, w: f.conv_transpose2d(x, w[:2], groups=2),
        lambda f, x, w: f.conv_transpose2d(x, w, groups=3),
        lambda f, x, w: f.conv_transpose2d(x, w, torch.ones(1), groups=2),
        lambda f, x, w: f.avg_pool2d(x, 2, divisor_override=0),
        lambda f, x, w: f.avg_pool2d(x, 3, padding=2),
    ],
)
def test_invalid_arguments_raise_pytorchs_errors(invalid_call):
    x, w, _ = create_operands()
    errors = []
    for library in tvmconv_torch, F:
        with pytest.raises((RuntimeError, TypeError)) as error:
            invalid_call(library, x, w)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_clearing_the_caches_chooses_configs_again(monkeypatch):
    tensors, built_ops, build = create_operands(), [], tvmconv.compiler.kernel.build
    run_conv(*tensors)
    monkeypatch.setattr(tvmconv.compiler.kernel, "build", lambda op: built_ops.append(op) or build(op))
    run_conv(*tensors)
    assert not built_ops
    tvmconv.compiler.kernel.clear_caches()
    run_conv(*tensors)
    assert len(built_ops) == 1


@pytest.mark.parametrize(
    ("name", "keyword", "valid", "equal_values"),
    [
        ("conv2d", "stride", 1, [1.0, True, (1.0, 1)]),
        ("conv2d", "dilation", (1, 1), [(1, 1.0), [1.0, 1.0]]),
        ("conv2d", "groups", 2, [2.0]),
        ("max_pool2d", "padding", 0, [0.0, False]),
        ("max_pool2d", "ceil_mode", False, [0, 0.0]),
    ],
)
def test_the_cache_distinguishes_equal_values_of_different_types(name, keyword, valid, equal_values, kernel_calls):
    x, w, bias = create_operands()
    defaults = {"weight": w, "bias": bias, "padding": 1, "groups": 2} if name == "conv2d" else {"kernel_size": 2}

    def get_outcome(library, value):
        try:
            return getattr(library, name)(x, **defaults | {keyword: value}).shape
        except (TypeError, RuntimeError) as error:
            return type(error)

    for value in valid, *equal_values:
        assert get_outcome(tvmconv_torch, value) == get_outcome(F, value)
    assert len(kernel_calls) == 1


@both_formats
def test_lazily_negated_tensors(memory_format, kernel_calls):
    leaves = create_operands(memory_format)
    results = []
    for library in tvmconv_torch, F:
        x, w, bias = map(torch._neg_view, leaves)
        outputs = run_conv(x, w, bias, library), run_pool(x, library)
        cotangents = [torch._neg_view(torch.ones_like(y)) for y in outputs]
        results.append((outputs, torch.autograd.grad(outputs, leaves, cotangents)))
    torch.testing.assert_close(*results)
    assert len(kernel_calls) == 5


@pytest.mark.parametrize("compiled", [False, True])
def test_tuning_records_are_looked_up_at_the_actual_batch_size(compiled, monkeypatch):
    batches, find_matches = [], history.find_matches
    monkeypatch.setattr(history, "find_matches", lambda op, *rest: batches.append(op.batch) or find_matches(op, *rest))
    tvmconv.compiler.kernel.clear_caches()
    function = torch.compile(run_conv, fullgraph=True, backend="aot_eager") if compiled else run_conv
    _, w, bias = create_operands()
    for batch in 2, 8, 2:
        function(create_tensor(batch, 4, 5, 6), w, bias).sum().backward()
    assert batches == [2, 2, 2, 8, 8, 8]


def test_the_registered_operators_validate_their_arguments():
    op = tvmconv.MaxPool2d((2, 4, 5, 6), 3, stride=2, padding=1, layout="NCHW", return_indices=True)
    forward_job, backward_job = json.dumps(op.describe()), json.dumps(op.grad_input().describe())
    x = create_operands()[0].detach()
    y, indices = torch.ops.tvmconv.pool_with_winners(forward_job, x)
    assert torch.ops.tvmconv.run(backward_job, torch.ones_like(y), indices).sum() == y.numel()
    for invalid in indices + 9, torch.zeros_like(indices), indices - 100:
        with pytest.raises(ValueError, match="window"):
            torch.ops.tvmconv.run(backward_job, y, invalid)
    with pytest.raises(TypeError, match=r"x has dtype torch\.float64"):
        torch.ops.tvmconv.pool_with_winners(forward_job, x.double())
    with pytest.raises(ValueError, match="x has shape"):
        torch.ops.tvmconv.pool_with_winners(forward_job, x[:, :2])
    with pytest.raises(TypeError, match="2 outputs"):
        torch.ops.tvmconv.run(forward_job, x)


def test_1d_functions():
    w, bias = create_tensor(4, 1, 3), create_tensor(4)
    for x in create_tensor(2, 4, 11), create_tensor(4, 11):
        assert_matches("conv1d", (x, w, bias), 2, 1, 2, 4)
        assert_matches("max_pool1d", (x,), 3, 2, 1, ceil_mode=True, return_indices=True)
        assert_matches("conv_transpose1d", (x, w, bias), 2, 1, 1, 4)
    assert_matches("conv1d", (create_tensor(2, 11, 4).mT, w, bias), padding="same", groups=4)
    assert_matches("max_pool1d", (create_tensor(2, 4, 11),), [2])


@pytest.mark.parametrize(
    ("memory_format", "options"),
    [
        (NCHW, {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": 2}),
        (NHWC, {"stride": (2, 3), "output_padding": (0, 2), "groups": 4}),
        (NCHW, {"padding": 2, "dilation": 3, "output_padding": (2, 1)}),
    ],
)
def test_transposed_convolution(memory_format, options):
    x, w, _ = create_operands(memory_format)
    assert_matches("conv_transpose2d", (x, w, create_tensor(2 * options.get("groups", 1))), **options)


@both_formats
def test_average_pool(memory_format):
    x = create_operands(memory_format)[0]
    assert_matches("avg_pool2d", (x,), 3, 2, 1, True, False)
    assert_matches("avg_pool2d", (x,), (2, 3), 2, divisor_override=5)


def test_transposed_convolution_and_average_pool_to_second_order():
    def run_layers(x, w, bias):
        return tvmconv_torch.avg_pool2d(tvmconv_torch.conv_transpose2d(x, w, bias, 1, 1, 0, 2), 2)

    inputs = create_operands(dtype=torch.float64)
    assert torch.autograd.gradgradcheck(run_layers, inputs, fast_mode=True)
    assert functional.shared_functions.fallback_reason is None
