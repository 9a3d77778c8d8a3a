"""The NumPy functions. The first call with given arguments creates the workload; later calls use a memo."""

import marshal
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from tvmconv import arguments
from tvmconv.arguments import Ints, Padding
from tvmconv.calling import calls
from tvmconv.calling.arrays import as_array, resolve_outputs
from tvmconv.compiler.kernel import build, resolved_calls
from tvmconv.workloads import AvgPool2d, Conv2d, MaxPool2d, Operand, Workload

Arrays = tuple[ndarray, ...]

# Later versions encode which objects are shared, so equal options could get different keys.
_MARSHAL_VERSION = 2
_SCALAR_TYPES = int, bool, str, type(None)


def _run_workload(
    describe: Callable[..., Workload], names: Sequence[str], arrays: Arrays, out: Any, options: tuple[Any, ...]
) -> Any:
    """Run the workload `describe(arrays, *options)`. This is the hot path, so it avoids function calls."""
    try:
        # Unlike `options`, this is hashable even for lists, and distinguishes 1 from 1.0 and True at any depth.
        key: tuple[Any, ...] = describe, marshal.dumps(options, _MARSHAL_VERSION)
    except ValueError:
        key = describe, None
    for array in arrays:
        if type(array) is not ndarray:
            return _run_workload(describe, names, tuple(map(as_array, names, arrays, strict=False)), out, options)
        key += array.shape, array.dtype
    return (resolved_calls.get(key) or _resolve_call(key, arrays, out, options))(arrays, out)


def _resolve_call(key: tuple[Any, ...], arrays: Arrays, out: Any, options: tuple[Any, ...]) -> calls.Call:
    """`marshal` omits the type of a NumPy scalar, and rejects most other objects. Those are keyed by a pickle."""
    describe, _, *signature = key
    if not _has_builtin_types(options):
        try:
            key = describe, (pickle.dumps(options),), *signature
        except pickle.PicklingError, TypeError, AttributeError:
            return _create_call(describe(arrays, *options), arrays, out)
    if (call := resolved_calls.get(key)) is None:
        calls.store_call(resolved_calls, key, call := _create_call(describe(arrays, *options), arrays, out))
    return call


def _has_builtin_types(value: Any) -> bool:
    return all(map(_has_builtin_types, value)) if type(value) in (tuple, list) else type(value) in _SCALAR_TYPES


def _create_call(op: Workload, arrays: Arrays, out: Any) -> calls.Call:
    calls.check_arguments(op.inputs, op.outputs, arrays, out)
    names = [operand.name for operand in op.inputs]
    op.check_fits_in_memory()
    function: Callable[..., Any] = build(op).function()
    if check := op.get_input_check():
        function = check.wrap_function(function, build(check).function())
    return calls.bind_function(function, op.outputs, names, arrays, len(op.outputs) == 1)


def _create_conv(
    input_shape: Any,
    filter_shape: Any,
    dtype: Any,
    depthwise: bool,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int | None,
    layout: str,
    activation: str | None = None,
    bias: bool = False,
) -> Conv2d:
    return Conv2d(
        input_shape,
        filter_shape,
        bias=bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        layout=layout,
        activation=activation,
        dtype=dtype,
        depthwise=depthwise,
    )


def _describe_conv(arrays: Arrays, *options: Any) -> Workload:
    x, w, *bias = arrays
    return _create_conv(x.shape, w.shape, x.dtype, *options, bias=bool(bias))  # type: ignore[misc]


def _describe_conv_grad_input(arrays: Arrays, input_shape: Sequence[int], *options: Any) -> Workload:
    dy, w = arrays
    return _create_conv(input_shape, w.shape, dy.dtype, *options).grad_input()


def _describe_conv_grad_filter(arrays: Arrays, filter_shape: Sequence[int], *options: Any) -> Workload:
    x, _ = arrays
    return _create_conv(x.shape, filter_shape, x.dtype, *options).grad_filter()


def _create_max_pool(
    input_shape: Any,
    dtype: Any,
    window: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool,
    layout: str,
    return_indices: bool,
) -> MaxPool2d:
    return MaxPool2d(
        input_shape,
        window,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        layout=layout,
        return_indices=return_indices,
        dtype=dtype,
    )


def _describe_max_pool(arrays: Arrays, *options: Any) -> Workload:
    return _create_max_pool(arrays[0].shape, arrays[0].dtype, *options)


def _describe_max_pool_grad(arrays: Arrays, input_shape: Sequence[int], *options: Any) -> Workload:
    return _create_max_pool(input_shape, arrays[0].dtype, *options).grad_input()


def _describe_avg_pool(arrays: Arrays, input_shape: Sequence[int] | None, *options: Any) -> Workload:
    """Return the forward workload, or the gradient's if `input_shape` is given."""
    names = "window", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override", "layout"
    keywords: dict[str, Any] = dict(zip(names, options, strict=True), dtype=arrays[0].dtype)
    if input_shape is None:
        return AvgPool2d(arrays[0].shape, **keywords)
    return AvgPool2d(input_shape, **keywords).grad_input()


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Ints = 1,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    groups: int | None = None,
    layout: str = "NHWC",
    activation: str | None = None,
    out: Any = None,
) -> ndarray:
    """A convolution with any number of groups, inferred from the shapes, then the bias and the activation.

    `w` is (KH, KW, C/groups, K) in NHWC and (K, C/groups, KH, KW) in NCHW.
    """
    arrays = (x, w) if bias is None else (x, w, bias)
    return _run_workload(
        _describe_conv, ("x", "w", "bias"), arrays, out, (False, stride, padding, dilation, groups, layout, activation)
    )


def conv2d_grad_input(
    dy: Any,
    w: Any,
    input_shape: Sequence[int],
    *,
    stride: Ints = 1,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    groups: int | None = None,
    layout: str = "NHWC",
    out: Any = None,
) -> ndarray:
    """The gradient of `conv2d` with respect to x, given the gradient `dy` of its result."""
    return _run_workload(
        _describe_conv_grad_input,
        ("dy", "w"),
        (dy, w),
        out,
        (input_shape, False, stride, padding, dilation, groups, layout),
    )


def conv2d_grad_filter(
    x: Any,
    dy: Any,
    filter_shape: Sequence[int],
    *,
    stride: Ints = 1,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    groups: int | None = None,
    layout: str = "NHWC",
    out: Any = None,
) -> ndarray:
    """The gradient of `conv2d` with respect to w, summed over the batch."""
    return _run_workload(
        _describe_conv_grad_filter,
        ("x", "dy"),
        (x, dy),
        out,
        (filter_shape, False, stride, padding, dilation, groups, layout),
    )


def depthwise_conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Ints = 1,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    layout: str = "NHWC",
    activation: str | None = None,
    out: Any = None,
) -> ndarray:
    """A convolution of each channel with its own filters, then the bias and the activation.

    `w` is (KH, KW, C, multiplier) in NHWC and (C*multiplier, 1, KH, KW) in NCHW.
    """
    arrays = (x, w) if bias is None else (x, w, bias)
    return _run_workload(
        _describe_conv, ("x", "w", "bias"), arrays, out, (True, stride, padding, dilation, None, layout, activation)
    )


def depthwise_conv2d_grad_input(
    dy: Any,
    w: Any,
    input_shape: Sequence[int],
    *,
    stride: Ints = 1,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    layout: str = "NHWC",
    out: Any = None,
) -> ndarray:
    """The gradient of `depthwise_conv2d` with respect to x, given the gradient `dy` of its result."""
    return _run_workload(
        _describe_conv_grad_input,
        ("dy", "w"),
        (dy, w),
        out,
        (input_shape, True, stride, padding, dilation, None, layout),
    )


def depthwise_conv2d_grad_filter(
    x: Any,
    dy: Any,
    filter_shape: Sequence[int],
    *,
    stride: Ints = 1,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    layout: str = "NHWC",
    out: Any = None,
) -> ndarray:
    """The gradient of `depthwise_conv2d` with respect to w, summed over the batch."""
    return _run_workload(
        _describe_conv_grad_filter,
        ("x", "dy"),
        (x, dy),
        out,
        (filter_shape, True, stride, padding, dilation, None, layout),
    )


def max_pool2d(
    x: Any,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    return_indices: bool = False,
    out: Any = None,
) -> Any:
    """The maximum of each window; with `return_indices`, also each maximum's h * W + w as int64.

    `stride` defaults to the window. Ties, NaN and `ceil_mode` follow PyTorch.
    """
    return _run_workload(
        _describe_max_pool, ("x",), (x,), out, (window, stride, padding, dilation, ceil_mode, layout, return_indices)
    )


def max_pool2d_grad(
    dy: Any,
    x: Any,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    indices: Any = None,
    out: Any = None,
) -> ndarray:
    """The gradient of `max_pool2d` with respect to x. Without `indices`, it recomputes the maxima.

    An index outside its window raises `ValueError`.
    """
    dy, x = as_array("dy", dy), as_array("x", x)
    options = x.shape, window, stride, padding, dilation, ceil_mode, layout, indices is not None
    if indices is None:
        return _run_workload(_describe_max_pool_grad, ("dy", "x"), (dy, x), out, options)
    if x.dtype != dy.dtype or out is not None:
        # The kernel does not take x, so its argument checks do not cover x.
        _check_unread_input(x, dy, out)
    return _run_workload(_describe_max_pool_grad, ("dy", "indices"), (dy, indices), out, options)


def avg_pool2d(
    x: Any,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = "VALID",
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    layout: str = "NHWC",
    out: Any = None,
) -> ndarray:
    """The mean of each window. `stride` defaults to the window. The divisor and `ceil_mode` follow PyTorch."""
    options = None, window, stride, padding, ceil_mode, count_include_pad, divisor_override, layout
    return _run_workload(_describe_avg_pool, ("x",), (x,), out, options)


def avg_pool2d_grad(
    dy: Any,
    x: Any,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = "VALID",
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    layout: str = "NHWC",
    out: Any = None,
) -> ndarray:
    """The gradient of `avg_pool2d` with respect to x. `x` is the input or its shape."""
    if not arguments.is_shape(x):
        dy, x = as_array("dy", dy), as_array("x", x)
        if x.dtype != dy.dtype or out is not None:
            _check_unread_input(x, dy, out)
        x = x.shape
    options = x, window, stride, padding, ceil_mode, count_include_pad, divisor_override, layout
    return _run_workload(_describe_avg_pool, ("dy",), (dy,), out, options)


def _check_unread_input(x: ndarray, dy: ndarray, out: Any) -> None:
    operand = Operand("x", x.shape, dy.dtype.name)
    operand.check(x.shape, x.dtype.name)
    resolve_outputs(out, [operand], [("x", x)])
