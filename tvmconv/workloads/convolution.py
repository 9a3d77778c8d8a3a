"""The workloads of a grouped or depthwise convolution and of its two gradients."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from tvm import te

from tvmconv import arguments, autodiff
from tvmconv.arguments import FLOAT_DTYPES, LAYOUTS, Ints, Padding, Pair, Shape
from tvmconv.geometry import Slide
from tvmconv.workloads import definitions
from tvmconv.workloads.axes import (
    affects_axis,
    compute_output_shape,
    create_spatial_slides,
    get_spatial_values,
    parse_image_shape,
)
from tvmconv.workloads.base import Gradient, Operand, Tensors, Workload

# A filter's axes in messages and C headers, by (filter_layout, depthwise).
FILTER_AXES = {
    ("HWIO", False): "KH, KW, C/groups, K",
    ("HWIO", True): "KH, KW, C, multiplier",
    ("OIHW", False): "K, C/groups, KH, KW",
    ("OIHW", True): "C*multiplier, 1, KH, KW",
    ("OHWI", False): "K, KH, KW, C/groups",
    ("OHWI", True): "C*multiplier, KH, KW, 1",
}


class _Filter(NamedTuple):
    shape: Shape
    window: Pair
    output_channels: int
    groups: int


def _parse_filter(value: object, channels: int, layout: str, filter_layout: str, depthwise: bool) -> _Filter:
    axes = FILTER_AXES[filter_layout, depthwise]
    shape = arguments.parse_shape("the filter (w, filter_shape)", value, axes)
    message = f"the filter (w, filter_shape) has shape {shape}, but in {layout} it must be ({axes}) with C = {channels}"
    if 0 in shape:
        raise ValueError(f"{message} and no size 0")
    height, width, inputs, outputs = (shape[filter_layout.index(axis)] for axis in "HWIO")
    if depthwise:
        if inputs != (channels if filter_layout == "HWIO" else 1):
            raise ValueError(message)
        inputs, outputs = 1, inputs * outputs
    if channels % inputs:
        raise ValueError(f"{message}: {inputs} channels per group do not divide {channels}")
    groups = channels // inputs
    if outputs % groups:
        raise ValueError(f"{message}: {groups} groups do not divide {outputs} output channels")
    return _Filter(shape, (height, width), outputs, groups)


@dataclass(frozen=True, init=False)
class Conv2d(Workload):
    """A convolution with any number of groups, then an optional bias and activation.

    With `depthwise=True`, `filter_shape` is that of `depthwise_conv2d`. The fields hold canonical
    values: `stride` and `dilation` are (h, w), and `padding` is ((top, bottom), (left, right)).
    `filter_layout` orders the filter's axes: "HWIO" (the default in NHWC), "OIHW" (in NCHW) or "OHWI".
    """

    input_shape: Shape
    filter_shape: Shape
    bias: bool
    stride: Pair
    padding: tuple[Pair, Pair]
    dilation: Pair
    groups: int
    layout: str
    activation: str | None
    dtype: str
    depthwise: bool
    filter_layout: str

    task_variants = MappingProxyType({"conv2d": {"depthwise": False}, "depthwise_conv2d": {"depthwise": True}})
    gradient_methods = MappingProxyType({"_grad_input": "grad_input", "_grad_filter": "grad_filter"})

    def __init__(
        self,
        input_shape: Sequence[int],
        filter_shape: Sequence[int],
        *,
        bias: bool = False,
        stride: Ints = 1,
        padding: Padding = "VALID",
        dilation: Ints = 1,
        groups: int | None = None,
        layout: str = "NHWC",
        activation: str | None = None,
        dtype: Any = "float32",
        depthwise: bool = False,
        filter_layout: str | None = None,
    ) -> None:
        layout = arguments.parse_choice("layout", layout, LAYOUTS)
        if filter_layout is None:
            filter_layout = arguments.DEFAULT_FILTER_LAYOUT[layout]
        filter_layout = arguments.parse_choice("filter_layout", filter_layout, arguments.FILTER_LAYOUTS)
        depthwise = arguments.parse_flag("depthwise", depthwise)
        input_shape = parse_image_shape(input_shape, layout)
        channels = input_shape[layout.index("C")]
        filter_shape, taps, _, inferred = _parse_filter(filter_shape, channels, layout, filter_layout, depthwise)
        if groups is not None and arguments.parse_count("groups", groups) != inferred:
            raise ValueError(
                f"groups is {groups}, but the {layout} input {input_shape} and filter {filter_shape} imply {inferred}"
            )
        strides, dilations = (
            arguments.parse_steps("stride", stride, layout),
            arguments.parse_steps("dilation", dilation, layout),
        )
        pads = arguments.parse_padding(padding, layout)
        options = ("stride", stride, strides), ("dilation", dilation, dilations), ("padding", padding, pads)
        for name, value, parsed in options:
            if affects_axis("C", layout, parsed):
                raise ValueError(f"{name} must act on the height and width only, not on {layout}'s channels: {value!r}")
        image, stride, dilation = (get_spatial_values(values, layout) for values in (input_shape, strides, dilations))
        slides = create_spatial_slides(image, taps, stride, dilation, get_spatial_values(pads, layout))
        if activation is not None:
            activation = arguments.parse_choice("activation", activation, definitions.ACTIVATIONS)
        vars(self).update(
            input_shape=input_shape,
            filter_shape=filter_shape,
            bias=arguments.parse_flag("bias", bias),
            stride=stride,
            padding=tuple((slide.before, slide.after) for slide in slides.values()),
            dilation=dilation,
            groups=inferred,
            layout=layout,
            activation=activation,
            dtype=arguments.parse_dtype("a convolution's dtype", dtype, FLOAT_DTYPES),
            depthwise=depthwise,
            filter_layout=filter_layout,
        )
        self._check_operand_sizes()

    @property
    def input_channels(self) -> int:
        return self.input_shape[self.layout.index("C")]

    @cached_property
    def _filter(self) -> _Filter:
        return _parse_filter(self.filter_shape, self.input_channels, self.layout, self.filter_layout, self.depthwise)

    @property
    def output_channels(self) -> int:
        return self._filter.output_channels

    @property
    def window(self) -> Pair:
        return self._filter.window

    @cached_property
    def slides(self) -> dict[str, Slide]:
        return create_spatial_slides(
            get_spatial_values(self.input_shape, self.layout), self.window, self.stride, self.dilation, self.padding
        )

    @cached_property
    def output_shape(self) -> Shape:
        shape = list(self.input_shape)
        shape[self.layout.index("C")] = self.output_channels
        return compute_output_shape(shape, self.layout, self.slides)

    @property
    def task(self) -> str:
        return "depthwise_conv2d" if self.depthwise else "conv2d"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        x, w = Operand("x", self.input_shape, self.dtype), Operand("w", self.filter_shape, self.dtype, batched=False)
        return (x, w, Operand("bias", (self.output_channels,), self.dtype, batched=False)) if self.bias else (x, w)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", self.output_shape, self.dtype),)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output_shape) * math.prod(self.window) * (self.input_channels // self.groups)

    def as_grouped(self) -> Self:
        """Return the same computation on the same memory, with a depthwise filter in `conv2d`'s shape."""
        if self.depthwise and self.filter_layout == "HWIO":
            return replace(self, filter_shape=(*self.window, 1, self.output_channels), depthwise=False)
        return replace(self, depthwise=False)

    def grad_input(self) -> Conv2dGradInput:
        """(dy, w) -> dx, for the convolution itself: dy is the gradient before the bias and the activation."""
        return Conv2dGradInput(replace(self, bias=False, activation=None))

    def grad_filter(self) -> Conv2dGradFilter:
        """(x, dy) -> dw, for the convolution itself: dy is the gradient before the bias and the activation."""
        return Conv2dGradFilter(replace(self, bias=False, activation=None))

    def apply(self, *inputs: te.Tensor) -> Tensors:
        x, w = inputs[:2]
        bias = inputs[2] if self.bias else None
        shape = (x.shape[0], *self.output_shape[1:])
        sums = definitions.define_convolution(
            x, w, shape, self.layout, self.filter_layout, self.slides, self.groups, self.depthwise
        )
        return (definitions.define_epilogue(sums, self.dtype, self.layout, bias, self.activation),)

    def get_axis_names(self, operand: Operand) -> str:
        if operand.batched:
            return super().get_axis_names(operand)
        return "K" if operand.name == "bias" else FILTER_AXES[self.filter_layout, self.depthwise]

    def _keywords(self) -> dict[str, Any]:
        keywords = asdict(self)
        del keywords["depthwise"]  # The task name implies it.
        if self.filter_layout == arguments.DEFAULT_FILTER_LAYOUT[self.layout]:
            del keywords["filter_layout"]
        return keywords


class Conv2dGradInput(Gradient):
    forward: Conv2d

    @property
    def task(self) -> str:
        return f"{self.forward.task}_grad_input"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.dy, self.forward.inputs[1]

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self.forward.inputs[0]._replace(name="dx"),)

    def apply(self, *inputs: te.Tensor) -> Tensors:
        dy, w = inputs
        x = self.forward.inputs[0].create_placeholder(dy.shape[0])
        return tuple(autodiff.gradient(self.forward.apply(x, w)[0], [x], head=dy))


class Conv2dGradFilter(Gradient):
    forward: Conv2d

    @property
    def task(self) -> str:
        return f"{self.forward.task}_grad_filter"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.forward.inputs[0], self.dy

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self.forward.inputs[1]._replace(name="dw"),)

    def apply(self, *inputs: te.Tensor) -> Tensors:
        x, dy = inputs
        w = self.forward.inputs[1].create_placeholder(x.shape[0])
        return tuple(autodiff.gradient(self.forward.apply(x, w)[0], [w], head=dy))
