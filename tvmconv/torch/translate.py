"""Translates the arguments of a `torch.nn.functional` function to a workload, or to the reason for a fallback.

Invalid arguments also fall back to PyTorch, so that the caller gets PyTorch's error.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tvmconv.arguments import FLOAT_DTYPES, POOL_DTYPES, Pair, Shape
from tvmconv.workloads import AvgPool2d, Conv2d, MaxPool2d, Workload

DENSE_REASON = "a dense convolution that PyTorch runs as fast"
# With fewer input or output channels than this, oneDNN spends much of a dense NCHW layer on reordering its images.
DENSE_CHANNEL_LIMIT = 128
# From this many input channels on, a group is a dense convolution that oneDNN runs near the CPU's peak.
# In NCHW it also reorders the images, so the limit is higher.
GROUP_CHANNEL_LIMITS = {"NHWC": 32, "NCHW": 128}


class TensorMetadata(NamedTuple):
    """The properties of a tensor that determine the kernel."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @property
    def channels_last(self) -> bool:
        """PyTorch's `suggest_memory_format`. It reads strides, since axes of size 1 make both formats contiguous."""
        extent = 0
        for axis in 1, 3, 2:
            if self.strides[axis] < extent:
                return False
            extent = self.strides[axis] * self.shape[axis]
        return self.strides[1] != 0 and self.strides[1] != extent <= self.strides[0]

    def permute_shape(self, layout: str, axes: str = "NCHW") -> Shape:
        return tuple(self.shape[axes.index(axis)] for axis in layout)


class Call(NamedTuple):
    """A call's properties other than its non-tensor arguments. `x` and `weight` have been unsqueezed to 4 axes."""

    spatial_rank: int
    batched: bool
    requires_grad: bool
    x: TensorMetadata
    weight: Any = None
    bias: TensorMetadata | None = None

    def parse_pair(self, name: str, value: Any, height: int = 1) -> Pair:
        """Return `value` as (h, w). A 1-D function's h is `height`."""
        values = value if isinstance(value, tuple | list) else (value,)
        if len(values) not in (1, self.spatial_rank) or not all(map(_is_integer, values)):
            raise ValueError(f"{name} is {value!r}, not an int or a sequence of {self.spatial_rank}")
        return int(values[0]) if self.spatial_rank == 2 else height, int(values[-1])

    def parse_dtype(self, choices: tuple[str, ...]) -> str:
        name = str(self.x.dtype).removeprefix("torch.")
        if name not in choices:
            raise TypeError(f"there is no kernel for {name}")
        return name


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, not a bool")


def _create_convolution(call: Call, input_shape: Shape, groups: Any, **keywords: Any) -> Conv2d:
    """Return the convolution of an image with the NCHW shape `input_shape`, unless PyTorch is as fast."""
    x, weight = call.x, call.weight
    if weight.dtype != x.dtype:
        raise TypeError(f"weight has dtype {weight.dtype}, but input has {x.dtype}")
    if not _is_integer(groups):
        raise TypeError(f"groups is {groups!r}, not an int")
    # PyTorch's 1-D convolutions make their input contiguous, which changes no stride if an axis has size 1.
    keeps_strides = call.spatial_rank == 2 or 1 in (x.shape[1], x.shape[3])
    layout = "NHWC" if (keeps_strides and x.channels_last) or weight.channels_last else "NCHW"
    if groups == 1 and (layout != "NCHW" or x.dtype != torch.float32 or min(weight.shape[:2]) >= DENSE_CHANNEL_LIMIT):
        raise ValueError(DENSE_REASON)
    if groups != 1 and weight.shape[1] >= GROUP_CHANNEL_LIMITS[layout]:
        raise ValueError(f"PyTorch is as fast on groups of {weight.shape[1]} channels in {layout}")
    if layout == "NHWC" and x.shape[2:] == (1, 1):
        raise ValueError("a 1x1 image in channels_last, for which PyTorch's memory format depends on its backend")
    # With one input channel a group, or one tap, OIHW and OHWI are the same memory, and share a kernel.
    ambiguous = weight.shape[1] == 1 or weight.shape[2:] == (1, 1)
    filter_layout = "OHWI" if weight.channels_last and not ambiguous else "OIHW"
    return Conv2d(
        x._replace(shape=input_shape).permute_shape(layout),
        weight.permute_shape(filter_layout, "OIHW"),
        groups=groups,
        layout=layout,
        filter_layout=filter_layout,
        dtype=call.parse_dtype(FLOAT_DTYPES),
        **keywords,
    )


def _check_bias(call: Call, channel_count: int) -> None:
    if call.bias and (call.bias.dtype, call.bias.shape) != (call.x.dtype, (channel_count,)):
        raise ValueError(f"bias must have dtype {call.x.dtype} and shape ({channel_count},)")


def translate_convolution(call: Call, stride: Any, padding: Any, dilation: Any, groups: Any) -> Workload:
    _check_bias(call, call.weight.shape[0])
    stride, dilation = call.parse_pair("stride", stride), call.parse_pair("dilation", dilation)
    if not isinstance(padding, str) or (padding != "valid" and (padding, stride) != ("same", (1, 1))):
        padding = call.parse_pair("padding", padding, height=0)
    return _create_convolution(
        call, call.x.shape, groups, bias=call.bias is not None, stride=stride, padding=padding, dilation=dilation
    )


def translate_transposed_convolution(
    call: Call, stride: Any, padding: Any, output_padding: Any, groups: Any, dilation: Any
) -> Workload:
    """Return the input gradient of the convolution whose output has the shape of `call.x`. It has no bias."""
    batch, input_channels, *input_sizes = call.x.shape
    if input_channels != call.weight.shape[0] or not _is_integer(groups):
        raise ValueError(f"weight.shape[0] must be {input_channels}, and groups an int")
    output_channels = call.weight.shape[1] * groups
    _check_bias(call, output_channels)
    stride, dilation = call.parse_pair("stride", stride), call.parse_pair("dilation", dilation)
    padding = call.parse_pair("padding", padding, height=0)
    output_padding = call.parse_pair("output_padding", output_padding, height=0)
    output_sizes, forward_padding = [], []
    for axis, tap_count in enumerate(call.weight.shape[2:]):
        if not 0 <= output_padding[axis] < max(stride[axis], dilation[axis]):
            raise ValueError(f"output_padding is {output_padding}, but must be less than stride or dilation")
        input_extent = (input_sizes[axis] - 1) * stride[axis] + (tap_count - 1) * dilation[axis] + 1
        output_sizes.append(input_extent - 2 * padding[axis] + output_padding[axis])
        # An output_padding of a whole stride or more would add a window, so it replaces trailing padding.
        excess = max(output_padding[axis] - stride[axis] + 1, 0)
        if excess > padding[axis]:
            raise ValueError(f"there is no kernel for output_padding {output_padding} of at least stride + padding")
        forward_padding.append((padding[axis], padding[axis] - excess))
    if min(output_sizes) < 1:
        raise ValueError(f"the output size, {output_sizes}, is not positive")
    output_shape = batch, output_channels, *output_sizes
    forward = _create_convolution(call, output_shape, groups, stride=stride, padding=forward_padding, dilation=dilation)
    return forward.grad_input()


def _parse_pool_arguments(call: Call, kernel_size: Any, stride: Any, padding: Any, ceil_mode: Any) -> dict[str, Any]:
    """Return the keywords that all pool workloads take."""
    _check_flags(ceil_mode=ceil_mode)
    window, padding = call.parse_pair("kernel_size", kernel_size), call.parse_pair("padding", padding, height=0)
    if any(size > tap_count // 2 for size, tap_count in zip(padding, window, strict=True)):
        raise ValueError(f"padding {padding} is more than half of kernel_size {window}")
    layout = "NHWC" if call.x.channels_last and (call.batched or call.spatial_rank == 1) else "NCHW"
    if layout == "NHWC" and call.spatial_rank == 1:
        raise ValueError("a transposed 1-D input, for which PyTorch's memory format depends on its backend")
    default_stride = stride is None or (isinstance(stride, tuple | list) and not stride)
    return {
        "input_shape": call.x.permute_shape(layout),
        "window": window,
        "stride": window if default_stride else call.parse_pair("stride", stride),
        "padding": padding,
        "ceil_mode": ceil_mode,
        "layout": layout,
    }


def translate_max_pool(
    call: Call, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any, return_indices: Any
) -> Workload:
    _check_flags(return_indices=return_indices)
    return MaxPool2d(
        **_parse_pool_arguments(call, kernel_size, stride, padding, ceil_mode),
        dilation=call.parse_pair("dilation", dilation),
        return_indices=return_indices,
        return_workspace=call.requires_grad and not return_indices,
        dtype=call.parse_dtype(POOL_DTYPES if call.spatial_rank == 2 else FLOAT_DTYPES),
    )


def translate_avg_pool(
    call: Call, kernel_size: Any, stride: Any, padding: Any, ceil_mode: Any, count_include_pad: Any, divisor: Any
) -> Workload:
    _check_flags(count_include_pad=count_include_pad)
    pool = AvgPool2d(
        **_parse_pool_arguments(call, kernel_size, stride, padding, ceil_mode),
        count_include_pad=count_include_pad,
        divisor_override=divisor,
        dtype=call.parse_dtype(FLOAT_DTYPES),
    )
    slides = pool.slides.values()
    if all(slide.outputs == 1 for slide in slides):
        raise ValueError("PyTorch is as fast on a global average pool")
    if pool.layout == "NHWC" and all(slide.taps <= slide.stride for slide in slides):
        raise ValueError("PyTorch is as fast on an average pool in channels_last whose windows do not overlap")
    return pool


class Translator(NamedTuple):
    """`create_workload` takes a `Call`, then the function's non-tensor arguments in PyTorch's order."""

    spatial_rank: int
    create_workload: Callable[..., Workload]


# By the function's name in torch.nn.functional.
TRANSLATORS = {
    "avg_pool2d": Translator(2, translate_avg_pool),
    "conv1d": Translator(1, translate_convolution),
    "conv2d": Translator(2, translate_convolution),
    "conv_transpose1d": Translator(1, translate_transposed_convolution),
    "conv_transpose2d": Translator(2, translate_transposed_convolution),
    "max_pool1d": Translator(1, translate_max_pool),
    "max_pool2d": Translator(2, translate_max_pool),
}


def translate_call(
    name: str, metadata: tuple[Any, ...], settings: tuple[Any, ...], batched: bool, requires_grad: bool
) -> Workload | str:
    """Return a call's workload, or the reason why it has none. `metadata` has each tensor's fields, or None."""
    spatial_rank, create_workload = TRANSLATORS[name]
    tensors = [fields and TensorMetadata(*fields) for fields in metadata]
    if any(len(tensor.shape) != 4 or 0 in tensor.shape for tensor in tensors[:2]):
        return "input or weight is empty, or has the wrong number of axes"
    try:
        return create_workload(Call(spatial_rank, batched, requires_grad, *tensors), *settings)
    except (ValueError, TypeError) as error:
        return str(error)
