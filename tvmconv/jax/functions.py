"""The equivalents of the NumPy functions, on JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tvmconv import arguments
from tvmconv.arguments import Ints, Padding
from tvmconv.jax.primitive import run_workload
from tvmconv.workloads import AvgPool2d, Conv2d, MaxPool2d


def _as_array(name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, but reading this {type(value).__name__} failed: {error}") from error


def _convolve(x: ArrayLike, w: ArrayLike, bias: ArrayLike | None, **keywords: Any) -> jax.Array:
    arrays = [_as_array("x", x), _as_array("w", w), *([] if bias is None else [_as_array("bias", bias)])]
    op = Conv2d(arrays[0].shape, arrays[1].shape, bias=bias is not None, dtype=arrays[0].dtype, **keywords)
    for operand, array in zip(op.inputs, arrays, strict=True):
        operand.check(array.shape, array.dtype.name)
    return run_workload(op, *arrays)[0]


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    groups: int | None = None,
    layout: str = "NHWC",
    activation: str | None = None,
) -> jax.Array:
    """A convolution with any number of groups, inferred from the shapes, then the bias and the activation.

    `w` is (KH, KW, C/groups, K) in NHWC and (K, C/groups, KH, KW) in NCHW.
    """
    return _convolve(
        x,
        w,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        layout=layout,
        activation=activation,
    )


def depthwise_conv2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    layout: str = "NHWC",
    activation: str | None = None,
) -> jax.Array:
    """A convolution of each channel with its own filters, then the bias and the activation.

    `w` is (KH, KW, C, multiplier) in NHWC and (C*multiplier, 1, KH, KW) in NCHW.
    """
    return _convolve(
        x,
        w,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        layout=layout,
        activation=activation,
        depthwise=True,
    )


def max_pool2d(
    x: ArrayLike,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = "VALID",
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    return_indices: bool = False,
) -> Any:
    """The maximum of each window; with `return_indices`, also each maximum's h * W + w in JAX's default integer type.

    `stride` defaults to the window. Ties, NaN and `ceil_mode` follow PyTorch.
    """
    x = _as_array("x", x)
    pool = MaxPool2d(
        x.shape,
        window,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        layout=layout,
        return_workspace=arguments.parse_flag("return_indices", return_indices),
        dtype=x.dtype,
    )
    results = run_workload(pool, x)
    return (results[0], _compute_indices(pool, results[1])) if return_indices else results[0]


def _compute_indices(pool: MaxPool2d, workspace: jax.Array) -> jax.Array:
    """Convert the workspace to indices. The kernel's indices are int64, which JAX has only in its 64-bit mode."""
    taps = jnp.unravel_index(workspace.astype(int), [slide.taps for slide in pool.slides.values()])
    indices = jnp.zeros((), int)
    for (axis, slide), tap in zip(pool.slides.items(), taps, strict=True):
        output = jnp.arange(slide.outputs).reshape([-1 if name == axis else 1 for name in pool.layout])
        indices = indices * slide.size + slide.get_coordinate(output, tap)
    return indices


def avg_pool2d(
    x: ArrayLike,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = "VALID",
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    layout: str = "NHWC",
) -> jax.Array:
    """The mean of each window. `stride` defaults to the window. The divisor and `ceil_mode` follow PyTorch."""
    x = _as_array("x", x)
    pool = AvgPool2d(
        x.shape,
        window,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor_override=divisor_override,
        layout=layout,
        dtype=x.dtype,
    )
    return run_workload(pool, x)[0]
