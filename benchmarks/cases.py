"""A benchmark case: a layer, a pass, a layout and a batch, with its operation count and memory traffic."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from benchmarks.layers import Layer

Arrays = dict[str, np.ndarray]
ITEM_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# Relative to the largest expected value. They detect a misconfigured library; the tests check accuracy.
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "float64": 1e-10}


@dataclass(frozen=True)
class Case:
    layer: Layer
    direction: str  # "forward", "input" or "filter"
    layout: str
    batch: int
    dtype: str = "float32"
    bias_relu: bool = False

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.permute_to_layout(self.batch, self.layer.cin, self.layer.h, self.layer.w)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.permute_to_layout(self.batch, self.layer.cout, *self.layer.output_size)

    def permute_to_layout(self, n: Any, c: Any, h: Any, w: Any) -> tuple[Any, ...]:
        return (n, h, w, c) if self.layout == "NHWC" else (n, c, h, w)

    def create_batch(self, image: np.ndarray) -> np.ndarray:
        """Return a C-contiguous batch, in the layout, of copies of one NCHW image."""
        return np.ascontiguousarray(np.repeat(image.transpose(self.permute_to_layout(0, 1, 2, 3)), self.batch, axis=0))

    def to_nchw(self, images: np.ndarray) -> np.ndarray:
        return images.transpose(0, 3, 1, 2) if self.layout == "NHWC" else images

    def _get_read_positions(self, axis: int) -> list[int]:
        size = (self.layer.h, self.layer.w)[axis]
        return [
            position for window in self.layer.get_window_positions(axis) for position in window if 0 <= position < size
        ]

    @property
    def flops(self) -> int:
        """Twice the multiply-adds that do not fall on padding."""
        layer = self.layer
        if layer.is_pool:
            return 0
        tap_count = prod(len(self._get_read_positions(axis)) for axis in (0, 1))
        return 2 * self.batch * tap_count * layer.cout * layer.cin // layer.groups

    @property
    def memory_traffic(self) -> tuple[int, int]:
        """The bytes that must be read, and those that must be written."""
        layer, item_size = self.layer, ITEM_SIZES[self.dtype]
        x = self.batch * layer.cin * prod(len(set(self._get_read_positions(axis))) for axis in (0, 1)) * item_size
        y = prod(self.output_shape) * item_size
        w = 0 if layer.is_pool else layer.kh * layer.kw * layer.cout * layer.cin // layer.groups * item_size
        indices = 8 * prod(self.output_shape) if layer.family == "maxpool" else 0
        return {
            "forward": (x + w, y),
            "input": (y + w + indices, prod(self.input_shape) * item_size),
            "filter": (x + y, w),
        }[self.direction]

    def matches_expected(self, result: np.ndarray, expected: np.ndarray) -> bool:
        """Check a result in the layout, or a filter gradient in PyTorch's order, against that of one NCHW image."""
        if self.direction == "filter":
            shape, expected = expected.shape, expected * self.batch
        else:
            shape, result = (self.batch, *expected.shape[1:]), self.to_nchw(result)
        bound = TOLERANCES[self.dtype] * np.abs(expected).max()
        return result.shape == shape and bool(np.abs(result - expected).max() <= bound)


def get_keywords(case: Case) -> dict[str, Any]:
    """Return the keywords of tvmconv's function for a case."""
    layer = case.layer
    if layer.channel_window > 1:
        return {"window": case.permute_to_layout(1, layer.channel_window, 1, 1), "layout": case.layout}
    options = {"stride": layer.stride, "padding": layer.padding, "layout": case.layout}
    if layer.family == "avgpool":
        options["count_include_pad"] = bool(layer.count_include_pad)
    else:
        options["dilation"] = layer.dilation
    if layer.is_pool:
        return options | {"window": layer.window, "ceil_mode": bool(layer.ceil_mode)}
    return options | ({"activation": "relu"} if case.bias_relu else {})
