"""Computes a block of layers in bands of rows, so that its large intermediate tensors stay in the last-level cache.

A block is a layer and the pointwise, depthwise and pooling layers after it, with their epilogues. Adjacent bands both
compute the rows that their windows share.
"""

import functools
import itertools

import numpy as np

from tvmconv.geometry import Slide
from tvmconv.graph import operators
from tvmconv.graph.node import SOURCE_NAME, Graph, Node, replace_inputs
from tvmconv.schedules.ir.integers import ceil_div
from tvmconv.workloads import Conv2d, MaxPool2d
from tvmconv.workloads.primitives import ELEMENTWISE_PRIMITIVES, LAYER_FACTORIES

# A block is split if an intermediate tensor exceeds the first size, into bands of about the second.
MAX_TENSOR_BYTES, BAND_BYTES = 8 << 20, 3 << 20
# Each band has stages of its own, so their number bounds the compile time.
MAX_BANDS = 64
# The rows that a band computes, for each one that the next band computes again.
MIN_ROWS_PER_SHARED_ROW = 8
_LAYERS = "conv", "max_pool"


def split_into_bands(graph: Graph) -> Graph:
    blocks, members = {}, set[Node]()
    for node in graph.nodes:
        if node.op == "conv" and node not in members and _can_split(node) and (block := _find_block(graph, node)):
            blocks[block[-1]] = block
            members.update(block)
    replaced: dict[Node, Node] = {}

    def rewrite(node: Node, inputs: list[Node]) -> Node:
        replaced.update(zip(node.inputs, inputs, strict=True))
        return _split_block(blocks[node], replaced) if node in blocks else replace_inputs(node, inputs)

    return graph.rewrite(rewrite)


def _get_bytes(node: Node) -> int:
    return node.size * np.dtype(node.dtype).itemsize


def _get_slides(layer: Node) -> dict[str, Slide]:
    shapes = (operand.shape for operand in layer.inputs)
    workload = LAYER_FACTORIES[layer.op](*shapes, dtype=layer.dtype, **layer.attributes)
    assert isinstance(workload, Conv2d | MaxPool2d)
    return workload.slides


def _can_split(layer: Node) -> bool:
    """Return whether each output row reads some input rows, and the batch is within the limit."""
    rows = _get_slides(layer).get("H")
    return rows is not None and not rows.has_empty_window() and layer.shape[0] <= MAX_BANDS


def _find_block(graph: Graph, first: Node) -> list[Node]:
    """Return the chain of nodes from `first`, or [] if it has no large intermediate tensor."""
    block, has_window = [first], False
    while len(readers := graph.consumers[last := block[-1]]) == 1 and (reader := readers[0]):
        if reader.op in _LAYERS:
            is_window = reader.op != "conv" or reader.inputs[1].shape[:2] != (1, 1)
            is_compute_bound = reader.op == "conv" and is_window and reader.inputs[1].shape[2] > 1
            is_large = _get_bytes(last) > max(MAX_TENSOR_BYTES, last.shape[0] * BAND_BYTES // 2)
            is_shrunk, is_weights = last.size < first.size, last in reader.inputs[1:]
            if not is_large or is_shrunk or is_weights or is_compute_bound or (is_window and has_window):
                break
            if not _can_split(reader):
                break
            has_window |= is_window
        elif reader.op not in ELEMENTWISE_PRIMITIVES or reader.shape != last.shape:
            break
        block.append(reader)
    return block if sum(node.op in _LAYERS for node in block) > 1 else []


def _split_block(block: list[Node], replaced: dict[Node, Node]) -> Node:
    """`replaced` maps the operands of `block` to their rewritten nodes."""
    batch, height, *_ = block[-1].shape
    slides = {node: _get_slides(node) for node in block if node.op in _LAYERS}

    @functools.cache
    def compute_rows(node: Node, image: int, start: int, stop: int) -> Node:
        if node not in block:
            operand = operators.expand_rank(replaced[node], 4)
            pairs = zip(operand.shape, (slice(image, image + 1), slice(start, stop)), strict=False)
            part = operators.slice_axes(operand, [indices if size > 1 else slice(None) for size, indices in pairs])
            return replaced[node] if part is operand else part
        if node not in slides:
            inputs, attributes = [compute_rows(operand, image, start, stop) for operand in node.inputs], {}
        else:
            rows, columns = slides[node]["H"], slides[node]["W"]
            first, last = rows.get_coordinate(start, 0), rows.get_coordinate(stop - 1, rows.taps - 1)
            x = compute_rows(node.inputs[0], image, max(first, 0), min(last + 1, rows.size))
            inputs = [x, *(replaced[operand] for operand in node.inputs[1:])]
            attributes = {"padding": ((max(-first, 0), max(last + 1 - rows.size, 0)), (columns.before, columns.after))}
        with SOURCE_NAME.set(node.source):
            return replace_inputs(node, inputs, **attributes)

    shared_rows = max(
        (s["H"].taps - 1) * s["H"].dilation / s["H"].stride for n, s in slides.items() if n is not block[0]
    )
    band_count = min(ceil_div(max(map(_get_bytes, block[:-1])), batch * BAND_BYTES), MAX_BANDS // batch)
    size = max(ceil_div(height, band_count), int(MIN_ROWS_PER_SHARED_ROW * shared_rows))
    bounds = itertools.product(range(batch), itertools.pairwise([*range(0, height, size), height]))
    parts = [compute_rows(block[-1], image, *rows) for image, rows in bounds]
    return operators.reshape(operators.concatenate(parts, 1), block[-1].shape)
