"""Every form of every argument, and the workloads that they describe. Nothing here compiles."""

import dataclasses
import itertools
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from tvm import te, tirx

import tvmconv
from tvmconv import Conv2d, MaxPool2d
from tvmconv.geometry import Slide
from tvmconv.verification.checking import create_sample_inputs
from tvmconv.workloads import from_description

X, W = (2, 9, 8, 6), (3, 3, 2, 12)


@pytest.fixture(autouse=True)
def forbid_compilation(monkeypatch):
    monkeypatch.setattr(
        tvmconv.numpy_api.functions, "build", lambda op: pytest.fail("the error must come before compiling")
    )


@pytest.mark.parametrize("stride", [2, np.int8(2), (2, 2), [2, np.int64(2)], np.array([2, 2]), (1, 2, 2, 1)])
@pytest.mark.parametrize(
    "padding", [1, [1, 1], ((1, 1), [1, 1]), np.ones((2, 2), int), [(0, 0), (1, 1), (1, 1), (0, 0)]]
)
def test_equivalent_arguments_make_one_workload(stride, padding):
    op = Conv2d(list(X), np.array(W), stride=stride, padding=padding, layout="nhwc", activation="ReLU", groups=3)
    canonical = Conv2d(X, W, stride=2, padding=1, activation="relu")
    assert (op, hash(op), repr(op)) == (canonical, hash(canonical), repr(canonical))


def test_four_values_follow_the_layout():
    op = Conv2d(
        (1, 6, 9, 8), (12, 2, 3, 3), stride=(1, 1, 2, 3), padding=[(0, 0), (0, 0), (1, 2), (3, 4)], layout="NCHW"
    )
    assert (op.stride, op.padding, op.output_shape) == ((2, 3), ((1, 2), (3, 4)), (1, 12, 5, 5))


@pytest.mark.parametrize(("padding", "pads"), [("same", (0, 1)), ("Same_Lower", (1, 0)), ("valid", (0, 0))])
def test_asymmetric_same_padding(padding, pads):
    assert Conv2d(X, W, stride=2, padding=padding).padding[1] == pads


@pytest.mark.parametrize("dtype", ["BFloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_dtype_aliases(dtype):
    assert Conv2d(X, W, dtype=dtype).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("keywords", "error", "pattern"),
    [
        ({"stride": 0}, ValueError, "stride must be a positive int.*not 0"),
        ({"stride": 1.0}, TypeError, "stride.*1.0"),
        ({"stride": (True, 1)}, TypeError, "stride.*True"),
        ({"stride": (1, 1, 1)}, ValueError, "stride"),
        ({"stride": (2, 1, 1, 1)}, ValueError, "stride.*batch"),
        ({"stride": (1, 1, 1, 2)}, ValueError, "stride.*channels"),
        ({"stride": 2**31}, ValueError, r"stride.*2\^31"),
        ({"stride": lambda: 1}, TypeError, "stride"),
        ({"dilation": "2"}, TypeError, "dilation"),
        ({"dilation": 5}, ValueError, "dilation 5.*spans 11 along the height"),
        ({"padding": "full"}, ValueError, "padding.*'SAME'.*'full'"),
        ({"padding": -1}, ValueError, "padding.*-1"),
        ({"padding": None}, TypeError, "padding"),
        ({"padding": (0, 1, 1, 0)}, ValueError, "four pairs"),
        ({"padding": [(0, 0), (0, 0), (1, 1), (1, 1)]}, ValueError, "padding.*channels"),
        ({"padding": 2**20}, ValueError, r"y has shape.*2\^31"),
        ({"groups": 2}, ValueError, "groups is 2.*imply 3"),
        ({"groups": 3.0}, TypeError, "groups"),
        ({"layout": "HWC"}, ValueError, "layout.*'NCHW'"),
        ({"activation": "mish"}, ValueError, "activation.*'gelu'.*'mish'"),
        ({"bias": np.zeros(6, "f")}, ValueError, r"bias has shape \(6,\).*\(12,\)"),
        ({"bias": np.zeros(12)}, TypeError, "bias has dtype float64.*float32"),
        ({"w": np.zeros(W, "e")}, TypeError, "w has dtype float16.*float32"),
        ({"w": np.zeros((3, 3, 4, 12), "f")}, ValueError, "4 channels per group do not divide 6"),
        ({"w": np.zeros((3, 3, 2, 10), "f")}, ValueError, "3 groups do not divide 10"),
        ({"w": np.zeros((0, 3, 2, 12), "f")}, ValueError, "no size 0"),
        ({"x": np.zeros(X[1:], "f")}, ValueError, "4 axes"),
        ({"x": np.zeros(X, "int8")}, TypeError, "float32.*not int8"),
        ({"x": np.broadcast_to(np.float32(0), (1, 2**15, 2**15, 6))}, ValueError, r"x has shape.*2\^31"),
        ({"out": np.zeros(X, "f")}, ValueError, "out has shape"),
    ],
)
def test_bad_convolution_arguments(keywords, error, pattern):
    with pytest.raises(error, match=pattern):
        tvmconv.conv2d(**{"x": np.zeros(X, "f"), "w": np.zeros(W, "f")} | keywords)


@pytest.mark.parametrize(
    ("keywords", "error", "pattern"),
    [
        ({"window": 10}, ValueError, "spans 10"),
        ({"window": (1, 2, 2, 2)}, ValueError, "act on both"),
        ({"padding": 2}, ValueError, "only padding"),
        ({"dilation": 10, "padding": 1}, ValueError, "only padding"),
        ({"ceil_mode": "no"}, TypeError, "ceil_mode"),
        ({"x": np.zeros(X, "int16")}, TypeError, "uint8.*not int16"),
    ],
)
def test_bad_pool_arguments(keywords, error, pattern):
    with pytest.raises(error, match=pattern):
        tvmconv.max_pool2d(**{"x": np.zeros(X, "f"), "window": 2} | keywords)


@pytest.mark.parametrize(
    ("keywords", "error", "pattern"),
    [
        ({"divisor_override": 0}, ValueError, "divisor_override must be a non-zero"),
        ({"divisor_override": 2.0}, TypeError, "divisor_override"),
        ({"count_include_pad": "no"}, TypeError, "count_include_pad"),
        ({"window": (1, 1, 1, 2)}, ValueError, "height and width only"),
        ({"padding": 2}, ValueError, "only padding"),
        ({"x": np.zeros(X, "int32")}, TypeError, "average pool.*not int32"),
    ],
)
def test_bad_average_pool_arguments(keywords, error, pattern):
    with pytest.raises(error, match=pattern):
        tvmconv.avg_pool2d(**{"x": np.zeros(X, "f"), "window": 2} | keywords)


def test_a_batch_that_exceeds_memory_is_refused_before_allocation():
    x = np.broadcast_to(np.float32(0), (10**12, 8, 8, 8))
    with pytest.raises(ValueError, match=r"batch of 1000000000000.*MiB of memory"):
        tvmconv.max_pool2d(x, 2)
    with pytest.raises(ValueError, match="batch of 1000000000000"):
        create_sample_inputs(MaxPool2d(x.shape, 2))
    with pytest.raises(ValueError, match=r"fewer than 2\^60 elements"):
        MaxPool2d((10**30, 8, 8, 8), 2)


def test_bad_gradient_arguments():
    x, w, pooled = np.zeros(X, "f"), np.zeros(W, "f"), np.zeros((2, 4, 4, 6), "f")
    with pytest.raises(ValueError, match=r"dy has shape.*\(2, 7, 6, 12\)"):
        tvmconv.conv2d_grad_input(x, w, X)
    with pytest.raises(ValueError, match="multiplier"):
        tvmconv.depthwise_conv2d_grad_filter(x, x, W)
    with pytest.raises(TypeError, match=r"indices has dtype float32.*int64"):
        tvmconv.max_pool2d_grad(pooled, x, 2, indices=pooled)
    with pytest.raises(TypeError, match="x has dtype float64"):
        tvmconv.max_pool2d_grad(pooled, x.astype("d"), 2, indices=pooled.astype("int64"))
    with pytest.raises(TypeError, match=r"gradient.*not int32"):
        tvmconv.max_pool2d_grad(pooled.astype("i"), x.astype("i"), 2)


def test_empty_windows_are_found_exactly():
    for size, taps, stride, dilation, before, after in itertools.product(
        (1, 2, 4), (1, 2, 3), (1, 2, 3), (1, 2, 3, 5), range(9), range(9)
    ):
        if before + size + after > (taps - 1) * dilation:
            slide = Slide.create("H", size, taps, stride, dilation, (before, after))
            reads = [[o * stride + t * dilation - before for t in range(taps)] for o in range(slide.outputs)]
            assert slide.has_empty_window() == any(all(p < 0 or p >= size for p in row) for row in reads), slide


def generate_workloads():
    conv = Conv2d(X, W, bias=True, activation="silu", stride=(2, 1), padding="SAME", dtype="float16")
    depthwise = Conv2d(X, (3, 3, 6, 2), depthwise=True, dilation=2)
    for op in conv, depthwise:
        yield from (op, op.grad_input(), op.grad_filter())
    average = tvmconv.AvgPool2d(X, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False)
    yield from (average, average.grad_input())
    for saved in {}, {"return_indices": True}, {"return_workspace": True}:
        for op in (
            MaxPool2d(X, 3, stride=2, ceil_mode=True, **saved),
            MaxPool2d(X, (1, 3, 1, 1), layout="NCHW", **saved),
        ):
            yield from (op, op.grad_input())


@pytest.mark.parametrize("op", list(generate_workloads()), ids=lambda op: op.task)
def test_common_interface(op):
    task, keywords = json.loads(json.dumps(op.describe()))
    assert from_description(task, keywords, batch=2) == pickle.loads(pickle.dumps(op)) == op
    assert op.with_batch(7).describe() == op.describe()
    assert op.with_batch(6).flops == 3 * op.flops
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(op, dataclasses.fields(op)[0].name, None)
    for operands, tensors in zip((op.inputs, op.outputs), op.tensors(), strict=True):
        for operand, tensor in zip(operands, tensors, strict=True):
            assert isinstance(tensor.shape[0], tirx.Var) == operand.batched
            assert (tuple(map(int, tensor.shape[1:])), str(tensor.dtype)) == (operand.shape[1:], operand.dtype)


def test_different_workloads_have_different_descriptions():
    ops = list(generate_workloads())
    assert len({json.dumps(op.describe()) for op in ops}) == len(set(ops)) == len(ops)


def test_flops_and_bytes():
    op = Conv2d((1, 4, 4, 6), (3, 3, 6, 2), depthwise=True, padding=1)
    assert (op.flops, op.bytes) == (2 * 16 * 12 * 9, 4 * (96 + 108 + 192))
    assert op.as_grouped() == Conv2d((1, 4, 4, 6), (3, 3, 1, 12), padding=1)


def test_the_workspace_is_one_byte_up_to_256_taps():
    ops = (MaxPool2d((1, 20, 20, 1), window, return_workspace=True) for window in (16, (16, 17)))
    assert [op.outputs[1].dtype for op in ops] == ["uint8", "int32"]


def test_only_the_batch_may_be_symbolic():
    with pytest.raises(ValueError, match="only the batch"):
        tvmconv.te.max_pool2d(te.placeholder((1, tirx.Var("h", "int64"), 4, 4)), 2)
    with pytest.raises(TypeError, match="w has dtype float64"):
        tvmconv.te.conv2d(te.placeholder(X), te.placeholder(W, "float64"))
