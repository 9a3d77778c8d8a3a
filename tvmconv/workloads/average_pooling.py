"""The average pool. Its shapes, gradient, tuning and export follow from this definition."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from tvm import te, tirx

from tvmconv import arguments
from tvmconv.arguments import FLOAT_DTYPES, Ints, Padding
from tvmconv.geometry import Slide
from tvmconv.workloads import axes, definitions
from tvmconv.workloads.base import Tensors, Workload
from tvmconv.workloads.definitions import Expr
from tvmconv.workloads.pooling import parse_pool_geometry


@dataclass(frozen=True)
class AvgPool2d(Workload):
    """The mean of each window over the height and width, with PyTorch's rules.

    The divisor is `divisor_override` if given. Otherwise it counts the window's input elements and, with
    `count_include_pad`, its padding. It never counts the overhang of a `ceil_mode` window past the padding.
    """

    input_shape: Sequence[int]
    window: Ints
    _: KW_ONLY
    stride: Ints | None = None
    padding: Padding = "VALID"
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None
    layout: str = "NHWC"
    dtype: Any = "float32"

    is_linear = True

    def __post_init__(self) -> None:
        fields = parse_pool_geometry(
            self.input_shape, self.window, self.stride, self.padding, 1, self.ceil_mode, self.layout
        )
        if len(fields.pop("dilation")) != 2:
            raise ValueError("an average pool's window, stride and padding must act on the height and width only")
        fields["count_include_pad"] = arguments.parse_flag("count_include_pad", self.count_include_pad)
        fields["dtype"] = arguments.parse_dtype("an average pool's dtype", self.dtype, FLOAT_DTYPES)
        if self.divisor_override is not None:
            fields["divisor_override"] = arguments.parse_divisor("divisor_override", self.divisor_override)
        vars(self).update(fields)
        self._check_operand_sizes(self.inputs)
        self._check_operand_sizes(self.outputs)

    @cached_property
    def slides(self) -> dict[str, Slide]:
        size = axes.get_spatial_values(self.input_shape, self.layout)
        return axes.create_spatial_slides(size, self.window, self.stride, (1, 1), self.padding, self.ceil_mode)

    def apply(self, *inputs: te.Tensor) -> Tensors:
        [x] = inputs
        dtype, taps = definitions.get_accumulator_dtype(x), definitions.create_tap_axes(self.slides)
        shape = axes.compute_output_shape(x.shape, self.layout, self.slides)

        def sum_window(*index: Expr) -> Expr:
            position = dict(zip(self.layout, index, strict=True))
            zero = tirx.const(0, dtype)
            return te.sum(definitions.read_window(x, self.layout, self.slides, position, taps, zero), taps)

        def scale_sum(*index: Expr) -> Expr:
            counts = (self._count_taps(slide, index[self.layout.index(axis)]) for axis, slide in self.slides.items())
            divisor = self.divisor_override or math.prod(counts)
            reciprocal = tirx.const(1 / divisor, dtype) if isinstance(divisor, int) else 1 / divisor.astype(dtype)
            return (sums(*index) * reciprocal).astype(self.dtype)

        sums = te.compute(shape, sum_window, name="avg_pool2d", varargs_names=list(self.layout.lower()))
        return (te.compute(shape, scale_sum, name="y", varargs_names=list(self.layout.lower())),)

    def _count_taps(self, slide: Slide, output: Expr) -> Expr:
        """Return the divisor along one axis: an int if it is the same for every window."""
        low, high = (-slide.before, slide.size + slide.after) if self.count_include_pad else (0, slide.size)
        if slide.outputs == 1:
            return min(slide.taps - slide.before, high) - max(-slide.before, low)
        if slide.get_coordinate(0, 0) >= low and slide.get_coordinate(slide.outputs - 1, slide.taps) <= high:
            return slide.taps
        start = slide.get_coordinate(output, 0)
        return te.min(start + slide.taps, high) - te.max(start, low)
