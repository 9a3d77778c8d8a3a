"""Reference implementations of the public functions, in NumPy and float64.

They share no code with the rest of the package, not even the padding rules. They do not validate their arguments,
and take no `out`. Internally, images are NHWC and filters are (KH, KW, groups, group inputs, group outputs).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "hardswish": lambda y: y * np.clip(y + 3, 0, 6) / 6,
    "silu": lambda y: y * np.exp(-np.logaddexp(0, -y)),
    "gelu": lambda y: y * np.vectorize(math.erfc, [float])(-y / math.sqrt(2)) / 2,
}


class _Windows:
    """The positions of a sliding window over the height, width and channels of an NHWC image."""

    def __init__(
        self,
        shape: Sequence[int],
        window: Any,
        stride: Any = 1,
        padding: Any = "VALID",
        dilation: Any = 1,
        layout: str = "NHWC",
        ceil_mode: bool = False,
    ) -> None:
        self.size = np.array(shape[1:])
        self.window, self.stride, self.dilation = (_expand_to_axes(v, layout, 1) for v in (window, stride, dilation))
        span = (self.window - 1) * self.dilation + 1
        if isinstance(padding, str):
            total = np.maximum((-(-self.size // self.stride) - 1) * self.stride + span - self.size, 0)
            total *= padding.upper() != "VALID"
            self.before = (total + (padding.upper() == "SAME_LOWER")) // 2
        else:
            sides = _expand_to_axes(padding, layout, 0)
            self.before, total = sides[:, 0], sides.sum(axis=1)
        self.padded_size = self.size + total
        self.count = (self.size + total - span + ceil_mode * (self.stride - 1)) // self.stride + 1
        if ceil_mode:
            self.count -= (self.count - 1) * self.stride >= self.size + self.before
        self.over_channels = max(self.window[2], self.stride[2], self.dilation[2]) > 1

    def iterate_taps(self) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...], tuple[slice, ...]]]:
        """Yield each tap in row-major order, the outputs for which it is in bounds, and the inputs that they read."""
        for tap in np.ndindex(*self.window):
            offset = np.array(tap) * self.dilation - self.before
            first = np.maximum(-(offset // self.stride), 0)
            end = np.minimum(-((offset - self.size) // self.stride), self.count)
            if (first < end).all():
                inputs = map(
                    slice, first * self.stride + offset, (end - 1) * self.stride + offset + 1, self.stride, strict=True
                )
                yield tap, (slice(None), *map(slice, first, end, strict=True)), (slice(None), *inputs)


def _expand_to_axes(value: Any, layout: str, neutral: int) -> np.ndarray:
    """Return the values for height, width and channels. Padding, whose neutral value is 0, has a pair per axis."""
    values: list[Any] = [value] * 2 if np.isscalar(value) else list(value)
    values = [*values, neutral] if len(values) == 2 else [values[layout.upper().index(axis)] for axis in "HWC"]
    return np.array([np.broadcast_to(v, 2) for v in values] if neutral == 0 else values, np.int64)


def _to_nhwc(image: ArrayLike, layout: str, dtype: Any = np.float64) -> np.ndarray:
    return np.asarray(image).transpose([layout.upper().index(axis) for axis in "NHWC"]).astype(dtype, order="C")


def _from_nhwc(image: np.ndarray, layout: str) -> np.ndarray:
    return np.ascontiguousarray(image.transpose(["NHWC".index(axis) for axis in layout.upper()]))


def _to_groups(w: np.ndarray, channels: int, layout: str) -> np.ndarray:
    """View a filter as (KH, KW, groups, group inputs, group outputs)."""
    w = w if layout.upper() == "NHWC" else w.transpose(2, 3, 1, 0)
    return w.reshape(*w.shape[:3], channels // w.shape[2], -1).swapaxes(2, 3)


def _split_groups(image: np.ndarray, groups: int) -> np.ndarray:
    """Return an image as one (pixels, channels) matrix per group."""
    return image.reshape(-1, groups, image.shape[3] // groups).swapaxes(0, 1)


def _multiply_groups(image: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Multiply each pixel's groups of channels by one matrix per group."""
    groups, inputs, outputs = matrices.shape
    if inputs == 1:
        return (image[..., None] * matrices[:, 0]).reshape(*image.shape[:3], groups * outputs)
    return (_split_groups(image, groups) @ matrices).swapaxes(0, 1).reshape(*image.shape[:3], groups * outputs)


def _to_grouped_shape(filter_shape: Sequence[int], layout: str) -> Sequence[int]:
    """Return the shape of a depthwise filter as a convolution with one input channel per group."""
    return (*filter_shape[:2], 1, filter_shape[2] * filter_shape[3]) if layout.upper() == "NHWC" else filter_shape


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    groups: int | None = None,
    layout: str = "NHWC",
    activation: str | None = None,
    **geometry: Any,
) -> np.ndarray:
    x = _to_nhwc(x, layout)
    w = _to_groups(np.asarray(w).astype(np.float64), x.shape[3], layout)
    windows = _Windows(x.shape, w.shape[:2], layout=layout, **geometry)
    y = np.zeros((len(x), *windows.count[:2], w.shape[2] * w.shape[4]))
    for tap, outputs, inputs in windows.iterate_taps():
        y[outputs[:3]] += _multiply_groups(x[inputs], w[tap[:2]])
    if bias is not None:
        y += np.asarray(bias).astype(np.float64)
    return _from_nhwc(ACTIVATIONS[activation.lower()](y) if activation else y, layout)


def conv2d_grad_input(
    dy: ArrayLike,
    w: ArrayLike,
    input_shape: Sequence[int],
    *,
    groups: int | None = None,
    layout: str = "NHWC",
    **geometry: Any,
) -> np.ndarray:
    dy, dx = _to_nhwc(dy, layout), _to_nhwc(np.zeros(input_shape), layout)
    w = _to_groups(np.asarray(w).astype(np.float64), dx.shape[3], layout)
    for tap, outputs, inputs in _Windows(dx.shape, w.shape[:2], layout=layout, **geometry).iterate_taps():
        dx[inputs] += _multiply_groups(dy[outputs[:3]], w[tap[:2]].swapaxes(1, 2))
    return _from_nhwc(dx, layout)


def conv2d_grad_filter(
    x: ArrayLike,
    dy: ArrayLike,
    filter_shape: Sequence[int],
    *,
    groups: int | None = None,
    layout: str = "NHWC",
    **geometry: Any,
) -> np.ndarray:
    x, dy, dw = _to_nhwc(x, layout), _to_nhwc(dy, layout), np.zeros(filter_shape)
    view = _to_groups(dw, x.shape[3], layout)
    groups = view.shape[2]
    for tap, outputs, inputs in _Windows(x.shape, view.shape[:2], layout=layout, **geometry).iterate_taps():
        view[tap[:2]] = _split_groups(x[inputs], groups).swapaxes(1, 2) @ _split_groups(dy[outputs[:3]], groups)
    return dw


def depthwise_conv2d(
    x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, *, layout: str = "NHWC", **options: Any
) -> np.ndarray:
    return conv2d(x, np.reshape(w, _to_grouped_shape(np.shape(w), layout)), bias, layout=layout, **options)


def depthwise_conv2d_grad_input(
    dy: ArrayLike, w: ArrayLike, input_shape: Sequence[int], *, layout: str = "NHWC", **options: Any
) -> np.ndarray:
    return conv2d_grad_input(
        dy, np.reshape(w, _to_grouped_shape(np.shape(w), layout)), input_shape, layout=layout, **options
    )


def depthwise_conv2d_grad_filter(
    x: ArrayLike, dy: ArrayLike, filter_shape: Sequence[int], *, layout: str = "NHWC", **options: Any
) -> np.ndarray:
    return conv2d_grad_filter(x, dy, _to_grouped_shape(filter_shape, layout), layout=layout, **options).reshape(
        filter_shape
    )


def _create_pool_windows(x: np.ndarray, window: Any, stride: Any, layout: str, geometry: dict[str, Any]) -> _Windows:
    return _Windows(x.shape, window, window if stride is None else stride, layout=layout, **geometry)


def _compute_indices(windows: _Windows, tap: tuple[int, ...], inputs: tuple[slice, ...], by_tap: bool) -> Any:
    """Return the index of each element that one tap reads: the tap's index, the channel, or `h * W + w`."""
    if by_tap:
        return np.ravel_multi_index(tap, tuple(windows.window))
    h, w, c = np.ogrid[inputs[1:]]
    return c if windows.over_channels else h * windows.size[1] + w


def max_pool2d(
    x: ArrayLike,
    window: Any,
    *,
    stride: Any = None,
    layout: str = "NHWC",
    return_indices: bool = False,
    return_workspace: bool = False,
    **geometry: Any,
) -> Any:
    """Integers keep their dtype, because float64 cannot hold every int64."""
    x = np.asarray(x)
    x = _to_nhwc(x, layout, x.dtype if x.dtype.kind in "iu" else np.float64)
    windows = _create_pool_windows(x, window, stride, layout, geometry)
    y = np.zeros((len(x), *windows.count), x.dtype)
    argmax = np.full(y.shape, -1, np.int64)
    for tap, outputs, inputs in windows.iterate_taps():
        is_new_maximum = (x[inputs] > y[outputs]) | np.isnan(x[inputs]) | (argmax[outputs] < 0)
        np.copyto(y[outputs], x[inputs], where=is_new_maximum)
        np.copyto(argmax[outputs], _compute_indices(windows, tap, inputs, return_workspace), where=is_new_maximum)
    y = _from_nhwc(y, layout)
    return (y, _from_nhwc(argmax, layout)) if return_indices or return_workspace else y


def max_pool2d_grad(
    dy: ArrayLike,
    x: ArrayLike,
    window: Any,
    *,
    stride: Any = None,
    layout: str = "NHWC",
    indices: ArrayLike | None = None,
    workspace: ArrayLike | None = None,
    **geometry: Any,
) -> np.ndarray:
    """An index outside its window contributes no gradient."""
    saved = indices if workspace is None else workspace
    if saved is None:
        saved = max_pool2d(x, window, stride=stride, layout=layout, return_indices=True, **geometry)[1]
    dy, dx = _to_nhwc(dy, layout), _to_nhwc(np.zeros(np.shape(x)), layout)
    argmax = _to_nhwc(saved, layout, np.int64)
    windows = _create_pool_windows(dx, window, stride, layout, geometry)
    for tap, outputs, inputs in windows.iterate_taps():
        dx[inputs] += np.where(
            argmax[outputs] == _compute_indices(windows, tap, inputs, workspace is not None), dy[outputs], 0
        )
    return _from_nhwc(dx, layout)


def _count_divisors(windows: _Windows, count_include_pad: bool, divisor_override: int | None) -> Any:
    """Return each window's divisor, broadcastable to the NHWC output."""
    if divisor_override is not None:
        return divisor_override
    counts = []
    for axis in (0, 1):
        # Coordinates in the padded input.
        taps = np.arange(windows.count[axis])[:, None] * windows.stride[axis] + np.arange(windows.window[axis])
        is_input = (taps >= windows.before[axis]) & (taps < windows.before[axis] + windows.size[axis])
        counts.append((taps < windows.padded_size[axis] if count_include_pad else is_input).sum(axis=1))
    return np.outer(*counts)[..., None]


def avg_pool2d(
    x: ArrayLike,
    window: Any,
    *,
    stride: Any = None,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    layout: str = "NHWC",
    **geometry: Any,
) -> np.ndarray:
    x = _to_nhwc(x, layout)
    windows = _create_pool_windows(x, window, stride, layout, geometry)
    y = np.zeros((len(x), *windows.count))
    for _, outputs, inputs in windows.iterate_taps():
        y[outputs] += x[inputs]
    return _from_nhwc(y / _count_divisors(windows, count_include_pad, divisor_override), layout)


def avg_pool2d_grad(
    dy: ArrayLike,
    x: ArrayLike,
    window: Any,
    *,
    stride: Any = None,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    layout: str = "NHWC",
    **geometry: Any,
) -> np.ndarray:
    """`x` is the input or its shape."""
    x = np.asarray(x)
    dx = _to_nhwc(np.zeros(x.tolist() if x.ndim == 1 else x.shape), layout)
    windows = _create_pool_windows(dx, window, stride, layout, geometry)
    scaled = _to_nhwc(dy, layout) / _count_divisors(windows, count_include_pad, divisor_override)
    for _, outputs, inputs in windows.iterate_taps():
        dx[inputs] += scaled[outputs]
    return _from_nhwc(dx, layout)
