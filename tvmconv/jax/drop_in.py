"""`jax.lax.conv_general_dilated`, which runs grouped and depthwise convolutions on tvmconv's CPU kernels."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tvmconv import arguments
from tvmconv.jax import custom_calls
from tvmconv.jax.functions import conv2d
from tvmconv.jax.primitive import get_partitions, run_workload
from tvmconv.workloads import Conv2d

# A layout's axes as indices into lax's specs, which are (N, C, H, W) for images and (K, C/groups, KH, KW) for filters.
_IMAGE_ORDERS = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 2, 3, 1)}
_FILTER_ORDERS = {"NCHW": (0, 1, 2, 3), "NHWC": (2, 3, 1, 0)}


class _Options(NamedTuple):
    window_strides: Any
    padding: Any
    lhs_dilation: Any
    rhs_dilation: Any
    dimension_numbers: Any
    feature_group_count: int
    batch_group_count: int
    precision: Any
    preferred_element_type: Any
    out_sharding: Any


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> jax.Array:
    """A replacement for `jax.lax.conv_general_dilated`, which it falls back to for unsupported convolutions."""
    geometry = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    other_options = feature_group_count, batch_group_count, precision
    values = _to_hashable(geometry + other_options)
    return _dispatch(lhs, rhs, _Options._make([*values, preferred_element_type, out_sharding]), repr(values))


def _to_hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    if isinstance(value, lax.ConvDimensionNumbers):
        return lax.ConvDimensionNumbers(*map(_to_hashable, value))
    return tuple(map(_to_hashable, value)) if type(value) in (list, tuple) or isinstance(value, Iterator) else value


@partial(jax.jit, static_argnums=(2, 3))
def _dispatch(lhs: jax.Array, rhs: jax.Array, options: _Options, cache_key: str) -> jax.Array:
    """`cache_key` distinguishes 1 from 1.0 and True, which jit's cache compares as equal in `options`."""
    lax_function: Callable[..., jax.Array] = partial(lax.conv_general_dilated, **options._asdict())
    result = jax.eval_shape(lax_function, lhs, rhs)  # Bad arguments raise lax's own errors.
    kernel_function = partial(_convolve, options=options)
    if _is_supported(lhs, rhs, result, options) and _can_trace(kernel_function, lhs, rhs):
        return lax.platform_dependent(lhs, rhs, cpu=kernel_function, default=lax_function)
    return lax_function(lhs, rhs)


def _is_supported(lhs: jax.Array, rhs: jax.Array, result: jax.ShapeDtypeStruct, options: _Options) -> bool:
    """Return whether this is a grouped convolution in one or two dimensions, with at most its batch sharded."""
    batch_axis = lax.conv_dimension_numbers(lhs.shape, rhs.shape, options.dimension_numbers).lhs_spec[0]
    partitions = [axes for axis, axes in enumerate(get_partitions(lhs) + get_partitions(rhs)) if axis != batch_axis]
    return (
        custom_calls.is_available()
        and options.feature_group_count > 1
        and lhs.ndim in (3, 4)
        and (set(options.lhs_dilation or ()) <= {1} or set(options.window_strides) == {1})
        and result.dtype == lhs.dtype
        and options.out_sharding is None
        and not any(partitions)
    )


def _can_trace(function: Callable[..., jax.Array], *arrays: jax.Array) -> bool:
    """Return whether the workload accepts the dtypes, the padding and the sizes, which may be symbolic."""
    try:
        jax.eval_shape(function, *arrays)
    except TypeError, ValueError:
        return False
    return True


def _convolve(lhs: jax.Array, rhs: jax.Array, options: _Options) -> jax.Array:
    lhs_spec, rhs_spec, out_spec = specs = lax.conv_dimension_numbers(lhs.shape, rhs.shape, options.dimension_numbers)
    stride, padding = options.window_strides, options.padding
    dilation = options.rhs_dilation or (1,) * len(stride)
    input_dilation = options.lhs_dilation or (1,) * len(stride)
    if lhs.ndim == 3:
        # A sequence is an image of height 1.
        image_options = options._replace(
            window_strides=(1, *stride),
            padding=padding if isinstance(padding, str) else ((0, 0), *padding),
            lhs_dilation=(1, *input_dilation),
            rhs_dilation=(1, *dilation),
            dimension_numbers=lax.ConvDimensionNumbers(*map(_insert_height_axis, specs)),
        )
        y = _convolve(jnp.expand_dims(lhs, lhs_spec[2]), jnp.expand_dims(rhs, rhs_spec[2]), image_options)
        return y.squeeze(out_spec[2])
    layout = "NCHW" if lhs_spec[1] == 1 else "NHWC"
    x = lhs.transpose([lhs_spec[i] for i in _IMAGE_ORDERS[layout]])
    if set(arguments.parse_steps("lhs_dilation", input_dilation, layout)) == {1}:
        w = rhs.transpose([rhs_spec[i] for i in _FILTER_ORDERS[layout]])
        y = conv2d(
            x, w, stride=stride, padding=padding, dilation=dilation, groups=options.feature_group_count, layout=layout
        )
    else:
        y = _convolve_transposed(x, rhs.transpose(rhs_spec), layout, options._replace(rhs_dilation=dilation))
    return y.transpose(np.argsort([out_spec[i] for i in _IMAGE_ORDERS[layout]]).tolist())


def _convolve_transposed(x: jax.Array, w: jax.Array, layout: str, options: _Options) -> jax.Array:
    """Compute a convolution with `lhs_dilation` as the input gradient of a strided one. `w` is OIHW."""
    groups, window = options.feature_group_count, w.shape[2:]
    # The strided convolution has the flipped filter, with each group's inputs and outputs exchanged.
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2).reshape(groups * w.shape[1], -1, *window)[:, :, ::-1, ::-1]
    shape, padding, margins = list(x.shape), [], [(0, 0, 0)] * 4
    shape[layout.index("C")] = groups * w.shape[1]
    for name, taps, stride, dilation, (low, high) in zip(
        "HW", window, options.lhs_dilation, options.rhs_dilation, options.padding, strict=True
    ):
        # Padding beyond `full_padding` only adds zeros to the result, which the strided convolution never reads.
        axis, full_padding = layout.index(name), (taps - 1) * dilation
        margin_before, margin_after = max(low - full_padding, 0), max(high - full_padding - (stride - 1), 0)
        shape[axis] = (x.shape[axis] - 1) * stride + 1 + low + high - full_padding - margin_before - margin_after
        padding.append((max(full_padding - low, 0), max(full_padding - high, 0)))
        margins[axis] = margin_before, margin_after, 0
    w = w.transpose(_FILTER_ORDERS[layout])
    strided = Conv2d(
        shape,
        w.shape,
        stride=options.lhs_dilation,
        padding=padding,
        dilation=options.rhs_dilation,
        layout=layout,
        dtype=x.dtype,
    )
    strided.outputs[0].check(x.shape, w.dtype.name)
    [y] = run_workload(strided.grad_input(), x, w)
    return lax.pad(y, jnp.zeros((), y.dtype), margins) if np.any(margins) else y


def _insert_height_axis(spec: Sequence[int]) -> tuple[int, ...]:
    """Return the spec of a sequence, with a new axis inserted before its spatial axis."""
    first, second, width = (axis + (axis >= spec[2]) for axis in spec)
    return first, second, spec[2], width
