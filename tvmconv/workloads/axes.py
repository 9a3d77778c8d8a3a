"""Shapes and options that hold one value for each axis of a layout."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvmconv import arguments
from tvmconv.arguments import Pair, Shape
from tvmconv.geometry import Slide


def parse_image_shape(value: object, layout: str) -> Shape:
    shape = arguments.parse_shape("the input (x, input_shape)", value, ", ".join(layout))
    if shape[layout.index("C")] == 0:
        raise ValueError(f"the input must have at least one channel, but its {layout} shape is {shape}")
    return shape


def get_spatial_values(values: Sequence[Any], layout: str) -> tuple[Any, Any]:
    """Return the values for the height and the width, from four in layout order."""
    return values[layout.index("H")], values[layout.index("W")]


def affects_axis(axis: str, layout: str, values: Sequence[Any]) -> bool:
    """Return whether a parsed stride, dilation, window or padding has a non-default value along `axis`."""
    return values[layout.index(axis)] not in (1, (0, 0), *arguments.PADDING_MODES)


def create_spatial_slides(
    size: Pair, window: Any, stride: Any, dilation: Any, padding: Any, ceil_mode: bool = False
) -> dict[str, Slide]:
    """Return the slides along "H" and "W", from validated (height, width) values."""
    return {
        axis: Slide.create(axis, size[i], window[i], stride[i], dilation[i], padding[i], ceil_mode)
        for i, axis in enumerate("HW")
    }


def compute_output_shape(shape: Sequence[Any], layout: str, slides: Mapping[str, Slide]) -> tuple[Any, ...]:
    """Return `shape` with the window count along each axis that has a slide."""
    return tuple(slides[axis].outputs if axis in slides else size for axis, size in zip(layout, shape, strict=True))
