"""TFLite's convolutions, pools, matrix products and resizes. A converter takes the options, then the operands."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tflite

from tvmconv.geometry import Slide
from tvmconv.graph import operators
from tvmconv.graph.node import Node
from tvmconv.graph.operators import apply, matmul, move_axis, reshape, transpose
from tvmconv.graph.resize import resize_axis
from tvmconv.importers.tflite.arithmetic import Converter
from tvmconv.importers.tflite.constants import get_values
from tvmconv.importers.tflite.decoding import Options, list_enum_names

_PADDING_NAMES = list_enum_names(tflite.Padding)
# MediaPipe's custom options are a C struct, whose enumeration differs from the schema's.
_CUSTOM_PADDING_NAMES = {1: "SAME", 2: "VALID"}


def _get_window_options(options: Options) -> dict[str, Any]:
    return {"stride": (options["StrideH"], options["StrideW"]), "padding": _PADDING_NAMES[options["Padding"]]}


def _add_bias(x: Node, bias: Node | None) -> Node:
    return x if bias is None else apply("add", x, bias)


def _convolve(order: Sequence[int], options: Options, x: Node, w: Node, bias: Node | None = None) -> Node:
    """`order` transposes `w` to (KH, KW, C/groups, K)."""
    dilation = options["DilationHFactor"], options["DilationWFactor"]
    bias = bias and reshape(bias, [-1])
    return operators.conv2d(x, transpose(w, order), bias, dilation=dilation, **_get_window_options(options))


def _convolve_transposed(x: Node, w: Node, size: Sequence[int], stride: Sequence[int], padding: str) -> Node:
    sides = []
    for axis, input_size, output_size, taps, step in zip("HW", x.shape[1:3], size, w.shape[1:3], stride, strict=True):
        before = Slide.create(axis, output_size, taps, step, 1, "SAME").before if padding == "SAME" else 0
        sides.append((before, max((input_size - 1) * step + taps - output_size - before, 0)))
    return operators.conv2d_transpose(x, transpose(w, (1, 2, 0, 3)), (size[0], size[1]), stride=stride, padding=sides)


def _convert_transpose_conv(options: Options, shape: Node, w: Node, x: Node, bias: Node | None = None) -> Node:
    size = get_values(shape, "output_shape")[1:3]
    return _add_bias(_convolve_transposed(x, w, size, **_get_window_options(options)), bias)


def _convert_mediapipe_transpose_conv(options: Options, x: Node, w: Node, bias: Node) -> Node:
    code, stride_w, stride_h = struct.unpack_from("<3i", options["CustomOptions"].ljust(12, b"\0"))
    padding, stride = _CUSTOM_PADDING_NAMES[code], (stride_h, stride_w)
    axes = zip(x.shape[1:3], w.shape[1:3], stride, strict=True)
    size = [count * step + (taps - step) * (padding == "VALID") for count, taps, step in axes]
    return _add_bias(_convolve_transposed(x, w, size, stride, padding), bias)


def _get_pool_options(options: Options) -> dict[str, Any]:
    return {"window": (options["FilterHeight"], options["FilterWidth"]), **_get_window_options(options)}


def _convert_average_pool(options: Options, x: Node) -> Node:
    return operators.avg_pool2d(x, count_include_pad=False, **_get_pool_options(options))


def _convert_fully_connected(options: Options, x: Node, w: Node, bias: Node | None = None) -> Node:
    output_channels, input_channels = w.shape
    product = matmul(reshape(x, (-1, input_channels)), transpose(w, (1, 0)))
    return _add_bias(reshape(product, (*x.shape[:-1], output_channels)) if options["KeepNumDims"] else product, bias)


def _convert_batch_matmul(options: Options, a: Node, b: Node) -> Node:
    return matmul(move_axis(a, -1, -2) if options["AdjX"] else a, move_axis(b, -1, -2) if options["AdjY"] else b)


def _convert_resize(mode: str, options: Options, x: Node, size: Node) -> Node:
    rounding = "round_prefer_ceil" if options["AlignCorners"] else "floor"
    offset = 0.5 if options["HalfPixelCenters"] else 0
    # The width is first, so that the larger, second pass reads whole rows.
    for axis, output_size in zip((2, 1), reversed(get_values(size, "size")), strict=True):
        if output_size < 1:
            raise ValueError(f"the output size {output_size} is not positive")
        margin = int(options["AlignCorners"] and output_size > 1)
        # TFLite computes coordinates in float32, whose rounding decides the nearest neighbour at a tie.
        scale = np.float32(x.shape[axis] - margin) / np.float32(output_size - margin)
        coordinates = (np.arange(output_size, dtype="float32") + offset) * scale
        x = resize_axis(x, axis, coordinates - offset * (mode == "linear"), mode, rounding=rounding)
    return x


CONVERTERS: dict[str, Converter] = {
    "AVERAGE_POOL_2D": _convert_average_pool,
    "BATCH_MATMUL": _convert_batch_matmul,
    "CONV_2D": partial(_convolve, (1, 2, 3, 0)),
    "CUSTOM:Convolution2DTransposeBias": _convert_mediapipe_transpose_conv,
    "DEPTHWISE_CONV_2D": partial(_convolve, (1, 2, 0, 3)),
    "FULLY_CONNECTED": _convert_fully_connected,
    "L2_POOL_2D": lambda options, x: apply("sqrt", _convert_average_pool(options, apply("multiply", x, x))),
    "MAX_POOL_2D": lambda options, x: operators.max_pool2d(x, **_get_pool_options(options)),
    "RESIZE_BILINEAR": partial(_convert_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_convert_resize, "nearest"),
    "TRANSPOSE_CONV": _convert_transpose_conv,
}
