"""The operators on `te.Tensor`, to compose with other tensor expressions. Only the batch may be symbolic."""

from tvm import te, tirx

from tvmconv.arguments import Ints, Padding, Shape
from tvmconv.workloads import AvgPool2d, Conv2d, MaxPool2d, Tensors, Workload

__all__ = ["avg_pool2d", "conv2d", "depthwise_conv2d", "max_pool2d"]


def _get_static_shape(name: str, tensor: te.Tensor) -> Shape:
    """Return the shape to validate; a symbolic batch counts as 1."""
    if not isinstance(tensor, te.Tensor):
        raise TypeError(f"{name} must be a te.Tensor, not {type(tensor).__name__}")
    is_static = [isinstance(size, tirx.IntImm) for size in tensor.shape]
    if not all(is_static[1:] if name == "x" else is_static):
        raise ValueError(f"{name} has shape {tensor.shape}, but only the batch of x may be symbolic")
    return tuple(int(size) if static else 1 for size, static in zip(tensor.shape, is_static, strict=True))


def _apply_workload(op: Workload, *tensors: te.Tensor | None) -> Tensors:
    inputs = [tensor for tensor in tensors if tensor is not None]
    for operand, tensor in zip(op.inputs, inputs, strict=True):
        operand.check(_get_static_shape(operand.name, tensor), str(tensor.dtype))
    return op.apply(*inputs)


def conv2d(
    x: te.Tensor,
    w: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    groups: int | None = None,
    layout: str = "NHWC",
    activation: str | None = None,
) -> te.Tensor:
    """`tvmconv.conv2d` as a tensor expression."""
    op = Conv2d(
        _get_static_shape("x", x),
        _get_static_shape("w", w),
        bias=bias is not None,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        layout=layout,
        activation=activation,
        dtype=x.dtype,
    )
    return _apply_workload(op, x, w, bias)[0]


def depthwise_conv2d(
    x: te.Tensor,
    w: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    layout: str = "NHWC",
    activation: str | None = None,
) -> te.Tensor:
    """`tvmconv.depthwise_conv2d` as a tensor expression."""
    op = Conv2d(
        _get_static_shape("x", x),
        _get_static_shape("w", w),
        bias=bias is not None,
        stride=stride,
        padding=padding,
        dilation=dilation,
        layout=layout,
        activation=activation,
        dtype=x.dtype,
        depthwise=True,
    )
    return _apply_workload(op, x, w, bias)[0]


def max_pool2d(
    x: te.Tensor,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    return_indices: bool = False,
) -> te.Tensor | Tensors:
    """`tvmconv.max_pool2d` as a tensor expression, or two with `return_indices`."""
    op = MaxPool2d(
        _get_static_shape("x", x),
        window,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        layout=layout,
        return_indices=return_indices,
        dtype=x.dtype,
    )
    outputs = _apply_workload(op, x)
    return outputs if op.return_indices else outputs[0]


def avg_pool2d(
    x: te.Tensor,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = "VALID",
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    layout: str = "NHWC",
) -> te.Tensor:
    """`tvmconv.avg_pool2d` as a tensor expression."""
    op = AvgPool2d(
        _get_static_shape("x", x),
        window,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor_override=divisor_override,
        layout=layout,
        dtype=x.dtype,
    )
    return _apply_workload(op, x)[0]
