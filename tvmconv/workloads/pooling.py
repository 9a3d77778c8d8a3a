"""The workloads of a max-pool, of its gradient, and of that gradient's transpose."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from tvm import te

from tvmconv import arguments, autodiff
from tvmconv.arguments import FLOAT_DTYPES, INDEX_LIMIT, LAYOUTS, POOL_DTYPES, Ints, Padding, Pair, Shape
from tvmconv.geometry import AXIS_NAMES, Slide
from tvmconv.schedules import Relaxation
from tvmconv.workloads import definitions
from tvmconv.workloads.axes import (
    affects_axis,
    compute_output_shape,
    get_spatial_values,
    parse_image_shape,
)
from tvmconv.workloads.base import Gradient, InputCheck, Operand, Tensors, Workload
from tvmconv.workloads.index_check import define_index_check


def parse_pool_geometry(
    input_shape: Sequence[int],
    window: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool,
    layout: str,
) -> dict[str, Any]:
    """Validate a pool's arguments, and return their canonical values by name."""
    layout = arguments.parse_choice("layout", layout, LAYOUTS)
    input_shape = parse_image_shape(input_shape, layout)
    ceil_mode = arguments.parse_flag("ceil_mode", ceil_mode)
    options = {"window": window, "stride": window if stride is None else stride, "dilation": dilation}
    parsed: list[Sequence[Any]] = [arguments.parse_steps(name, value, layout) for name, value in options.items()]
    parsed.append(arguments.parse_padding(padding, layout))
    settings = ", ".join(f"{name} {value!r}" for name, value in (options | {"padding": padding}).items())
    pooled_axes = {axis for axis in "HWC" for values in parsed if affects_axis(axis, layout, values)}
    if "C" in pooled_axes and len(pooled_axes) > 1:
        raise ValueError(
            f"a pool acts on the channels or on the height and width, but in {layout} {settings} act on both"
        )
    pads = [(0, 0)]  # The batch comes first in both layouts.
    for axis, size, taps, axis_stride, axis_dilation, pad in list(zip(layout, input_shape, *parsed, strict=True))[1:]:
        slide = Slide.create(axis, size, taps, axis_stride, axis_dilation, pad, ceil_mode)
        if slide.has_empty_window():
            raise ValueError(
                f"with {settings}, a window contains only padding along the {AXIS_NAMES[axis]} ({size}); "
                "every window must contain an input element"
            )
        pads.append((slide.before, slide.after))
    fields = {
        name: tuple(values) if "C" in pooled_axes else get_spatial_values(values, layout)
        for name, values in zip((*options, "padding"), (*parsed[:3], pads), strict=True)
    }
    if math.prod(fields["window"]) >= INDEX_LIMIT:
        raise ValueError(f"window must have fewer than 2^31 taps, not {window!r}")
    return {"input_shape": input_shape, **fields, "ceil_mode": ceil_mode, "layout": layout}


@dataclass(frozen=True, init=False)
class MaxPool2d(Workload):
    """A max-pool over the height and width, or over the channels.

    `return_indices` or `return_workspace` adds a second output that `grad_input()` then reads. The workspace holds
    each maximum's row-major index in its window: uint8 for windows of up to 256 taps, else int32.
    `window`, `stride`, `dilation` and `padding` hold (h, w) values, or four in layout order for a pool over channels.
    """

    input_shape: Shape
    window: Shape
    stride: Shape
    padding: tuple[Pair, ...]
    dilation: Shape
    ceil_mode: bool
    layout: str
    return_indices: bool
    return_workspace: bool
    dtype: str

    def __init__(
        self,
        input_shape: Sequence[int],
        window: Ints,
        *,
        stride: Ints | None = None,
        padding: Padding = "VALID",
        dilation: Ints = 1,
        ceil_mode: bool = False,
        layout: str = "NHWC",
        return_indices: bool = False,
        return_workspace: bool = False,
        dtype: Any = "float32",
    ) -> None:
        vars(self).update(
            parse_pool_geometry(input_shape, window, stride, padding, dilation, ceil_mode, layout),
            return_indices=arguments.parse_flag("return_indices", return_indices),
            return_workspace=arguments.parse_flag("return_workspace", return_workspace),
            dtype=arguments.parse_dtype("a max-pool's dtype", dtype, POOL_DTYPES),
        )
        if self.return_indices and self.return_workspace:
            raise ValueError("return_indices and return_workspace are both True; choose one")
        self._check_operand_sizes()

    @property
    def over_channels(self) -> bool:
        return len(self.window) == 4

    @cached_property
    def slides(self) -> dict[str, Slide]:
        axis_indices = {"C": self.layout.index("C")} if self.over_channels else {"H": 0, "W": 1}
        sizes = dict(zip(self.layout, self.input_shape, strict=True))
        return {
            axis: Slide.create(
                axis, sizes[axis], self.window[i], self.stride[i], self.dilation[i], self.padding[i], self.ceil_mode
            )
            for axis, i in axis_indices.items()
        }

    @cached_property
    def output_shape(self) -> Shape:
        return compute_output_shape(self.input_shape, self.layout, self.slides)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        y = Operand("y", self.output_shape, self.dtype)
        if self.return_indices:
            return y, Operand("indices", y.shape, "int64")
        if self.return_workspace:
            return y, Operand("workspace", y.shape, "uint8" if math.prod(self.window) <= 256 else "int32")
        return (y,)

    @property
    def flops(self) -> int:
        return math.prod(self.output_shape) * math.prod(self.window)

    def grad_input(self) -> MaxPool2dGrad:
        """(dy, indices) -> dx or (dy, workspace) -> dx if this pool returns one of those, else (dy, x) -> dx."""
        arguments.parse_dtype("the dtype of a max-pool's gradient", self.dtype, FLOAT_DTYPES)
        return MaxPool2dGrad(self)

    def define_maxima(self, x: te.Tensor) -> te.Tensor:
        """Return the reduction stage, without the epilogue."""
        return definitions.define_maxima(x, (x.shape[0], *self.output_shape[1:]), self.layout, self.slides)

    def apply(self, *inputs: te.Tensor) -> Tensors:
        maxima = self.define_maxima(*inputs)
        if len(self.outputs) == 1:
            return (definitions.define_epilogue(maxima, self.dtype, self.layout),)
        argmax = autodiff.winner(maxima)
        y = definitions.define_epilogue(argmax.op.output(0), self.dtype, self.layout)
        if self.return_indices:
            return y, definitions.define_indices(argmax, self.layout, self.slides)
        return y, definitions.define_epilogue(argmax, self.outputs[1].dtype, self.layout, name="workspace")


class OnnxMaxPool2d(MaxPool2d):
    """A max-pool whose indices are ONNX's: `((n * C + c) * H + h) * W + w`."""

    def grad_input(self) -> MaxPool2dGrad:
        """(dy, x) -> dx."""
        return replace(MaxPool2d(**asdict(self)), return_indices=False).grad_input()

    def apply(self, *inputs: te.Tensor) -> Tensors:
        outputs, sizes = super().apply(*inputs), dict(zip(self.layout, self.input_shape, strict=True))
        if not self.return_indices:
            return outputs

        def add_plane_offset(*index: Any) -> Any:
            image, channel = (index[self.layout.index(axis)].astype("int64") for axis in "NC")
            return outputs[1](*index) + (image * sizes["C"] + channel) * (sizes["H"] * sizes["W"])

        return outputs[0], te.compute(outputs[1].shape, add_plane_offset, name="indices")


class MaxPool2dGrad(Gradient):
    forward: MaxPool2d

    @property
    def task(self) -> str:
        return "max_pool2d_grad"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.dy, *(self.forward.outputs[1:] or self.forward.inputs)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self.forward.inputs[0]._replace(name="dx"),)

    def get_input_check(self) -> InputCheck | None:
        return MaxPool2dIndexCheck(self) if self.forward.return_indices else None

    def apply(self, *inputs: te.Tensor) -> Tensors:
        dy, saved = inputs
        pool = self.forward

        def is_argmax(index: Sequence[Any], taps: Sequence[Any]) -> Any:
            if pool.return_indices:
                index_of_tap = definitions.compute_input_index(pool.layout, pool.slides, index, taps)
                return saved(*index).astype("int32") == index_of_tap
            return saved(*index).astype("int32") == definitions.compute_tap_index(pool.slides, taps)

        if len(pool.outputs) == 1:
            # Recompute the argmax from the input, in the compact workspace format.
            saved = replace(pool, return_workspace=True).apply(saved)[1]
        x = pool.inputs[0].create_placeholder(dy.shape[0])
        y = autodiff.selection(pool.define_maxima(x), is_argmax)
        return tuple(autodiff.gradient(definitions.define_epilogue(y, pool.dtype, pool.layout), [x], head=dy))


class MaxPool2dIndexCheck(InputCheck):
    """Checks that each of a gradient's indices is an input element of its own window."""

    forward: MaxPool2dGrad
    relaxations = Relaxation.VALID_KEYS

    def apply(self, *inputs: te.Tensor) -> Tensors:
        pool = self.forward.forward
        return (define_index_check(inputs[0], pool.layout, pool.slides),)

    def format_error(self, values: np.ndarray) -> str:
        pool = self.forward.forward
        expected = "a channel" if pool.over_channels else f"h * {pool.slides['W'].size} + w"
        return (
            f"indices has a value outside its window (the values range from {values.min()} to {values.max()}); each "
            f"must be {expected}, as from max_pool2d with return_indices=True. TensorFlow's argmax has another format"
        )


class MaxPool2dSelection(Gradient):
    """(x, indices or workspace) -> y: each window's element at its saved argmax: the gradient's transpose."""

    forward: MaxPool2d

    @property
    def task(self) -> str:
        return "max_pool2d_selection"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.forward.inputs[0], self.forward.outputs[1]

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.forward.outputs[:1]

    def apply(self, *inputs: te.Tensor) -> Tensors:
        x, saved = inputs
        dy = self.dy.create_placeholder(x.shape[0])
        return tuple(autodiff.gradient(self.forward.grad_input().apply(dy, saved)[0], [dy], head=x))
