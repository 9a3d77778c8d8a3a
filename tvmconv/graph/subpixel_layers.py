"""Runs a transposed convolution with few output channels as a convolution that computes each phase as a channel.

The output channels alone would leave most vector lanes unused, as in the last layer of an audio or mask decoder.
"""

from tvmconv.graph import operators
from tvmconv.graph.node import Graph, Node, create_constant
from tvmconv.workloads.convolution import Conv2d

_MAX_OUTPUT_CHANNELS = 4


def convert_subpixel_layers(graph: Graph) -> Graph:
    return graph.rewrite(_convert_layer)


def _convert_layer(node: Node, inputs: list[Node]) -> Node | None:
    """With padding + index = position * stride + phase, tap t * stride + phase reads the input at position - t."""
    if node.op != "conv_transpose" or node.shape[3] > _MAX_OUTPUT_CHANNELS or not inputs[1].is_constant:
        return None
    (x, w), (batch, *size, channels) = inputs, node.shape
    layer = Conv2d(node.shape, w.shape, **{name: value for name, value in node.attributes.items() if name != "size"})
    if layer.groups > 1 or layer.dilation != (1, 1) or layer.stride == (1, 1):
        return None
    taps, padding, crops = [], [], []
    for axis, (stride, (before, _)) in enumerate(zip(layer.stride, layer.padding, strict=True)):
        tap_count, remainder = divmod(w.shape[axis], stride)
        if remainder:  # The phases would need zero taps, which turn an infinite input into NaN.
            return None
        first, last = before // stride, (before + size[axis] - 1) // stride
        taps.append(tap_count)
        padding.append((tap_count - 1 - first, last + 1 - x.shape[axis + 1]))
        crops.append(slice(before % stride, before % stride + size[axis]))
    phases = w.value.reshape(taps[0], layer.stride[0], taps[1], layer.stride[1], channels, -1)[::-1, :, ::-1]
    weights = create_constant(phases.transpose(0, 2, 5, 1, 3, 4).reshape(*taps, x.shape[3], -1))
    y = operators.conv2d(operators.pad(x, [(0, 0), *padding, (0, 0)]), weights)
    pixels = operators.move_axis(operators.reshape(y, (*y.shape[:3], layer.stride[0], -1)), 3, 2)
    image = operators.reshape(pixels, (batch, y.shape[1] * layer.stride[0], -1, channels))
    return operators.slice_axes(image, [slice(None), *crops])
