"""Folds zero padding into the convolution that reads it. A max-pool's own padding is not zero, so it keeps its pad."""

from tvmconv.graph import operators
from tvmconv.graph.node import Graph, Node, replace_inputs
from tvmconv.workloads.convolution import Conv2d


def fold_pads(graph: Graph) -> Graph:
    return graph.rewrite(_fold_pad)


def _fold_pad(node: Node, inputs: list[Node]) -> Node | None:
    if node.op != "conv":
        return None
    image = _sink_pad(inputs[0])
    if image.op != "pad" or image.inputs[1].scalar != 0 or not image.inputs[0].size:
        return None
    batch, *spatial, channels = image.attributes["padding"]
    if any((*batch, *channels)):
        return None
    conv_padding = Conv2d(image.shape, inputs[1].shape, **node.attributes).padding
    padding = [(a[0] + b[0], a[1] + b[1]) for a, b in zip(conv_padding, spatial, strict=True)]
    return replace_inputs(node, [image.inputs[0], *inputs[1:]], padding=padding)


def _sink_pad(node: Node) -> Node:
    """Move a pad after a reshape that only adds or removes axes of size 1, such as that before a 1-D layer."""
    if node.op != "reshape" or (pad := node.inputs[0]).op != "pad" or not pad.inputs[0].size:
        return node
    axes = [(size, sides) for size, sides in zip(pad.shape, pad.attributes["padding"], strict=True) if size > 1]
    if [size for size, _ in axes] != [size for size in node.shape if size > 1]:
        return node
    padding = [axes.pop(0)[1] if size > 1 else (0, 0) for size in node.shape]
    shape = [size - sum(sides) for size, sides in zip(node.shape, padding, strict=True)]
    return operators.pad(operators.reshape(pad.inputs[0], shape), padding, value=pad.inputs[1])
