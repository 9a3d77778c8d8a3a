"""Matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from tvmconv.graph.node import Node
from tvmconv.graph.operators import apply, matmul, move_axis, reduce, reshape, transpose
from tvmconv.importers.onnx.operators.registry import register

register("MatMul")(matmul)


@register("Gemm")
def convert_gemm(
    a: Node, b: Node, c: Node | None = None, *, alpha: float = 1, beta: float = 1, trans_a: int = 0, trans_b: int = 0
) -> Node:
    a = move_axis(a, -1, -2) if trans_a and a.ndim > 1 else a
    product = _scale(matmul(a, transpose(b, (1, 0)) if trans_b else b), alpha)
    if c is None or beta == 0:
        return product
    if np.broadcast_shapes(c.shape, product.shape) != product.shape:
        raise ValueError(f"C has shape {c.shape}, which does not broadcast to the product's shape {product.shape}")
    return apply("add", product, _scale(c, beta))


def _scale(x: Node, factor: float) -> Node:
    if "float" not in x.dtype and factor != int(factor):
        raise ValueError(f"alpha and beta must be integers for operands of {x.dtype}, not {factor}")
    return x if factor == 1 else apply("multiply", x, factor)


@register("Einsum")
def convert_einsum(*operands: Node, equation: str) -> Node:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if "." in equation or any(len(set(term)) < len(term) for term in terms):
        raise ValueError(f"the equation {equation!r} has an ellipsis or a diagonal, which is not supported")
    if not arrow:
        output = "".join(sorted(label for label in inputs if label != "," and inputs.count(label) == 1))
    (x, labels), *others = zip(operands, terms, strict=True)
    for index, (y, y_labels) in enumerate(others):
        x, labels = _contract(x, labels, y, y_labels, output + "".join(terms[index + 2 :]))
    return _arrange_axes(x, labels, [*output])


def _contract(a: Node, a_labels: str, b: Node, b_labels: str, kept: str) -> tuple[Node, str]:
    """Multiply `a` and `b`, and sum over the labels that are not in `kept`."""
    batch = [label for label in a_labels if label in b_labels and label in kept]
    depth = "".join(label for label in a_labels if label in b_labels and label not in kept)
    rows = "".join(label for label in a_labels if label not in b_labels and label in kept)
    columns = "".join(label for label in b_labels if label not in a_labels and label in kept)
    product = matmul(
        _arrange_axes(a, a_labels, [*batch, rows, depth]), _arrange_axes(b, b_labels, [*batch, depth, columns])
    )
    sizes = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    return reshape(product, [*product.shape[:-2], *map(sizes.__getitem__, rows + columns)]), "".join(
        batch
    ) + rows + columns


def _arrange_axes(x: Node, labels: str, groups: Sequence[str]) -> Node:
    """Return `x` with one axis for each group of labels. Labels that are in no group are summed over."""
    kept, sizes = "".join(groups), dict(zip(labels, x.shape, strict=True))
    summed = [axis for axis, label in enumerate(labels) if label not in kept]
    ordered = transpose(reduce("sum", x, summed), [*map(labels.index, kept), *summed])
    return reshape(ordered, [math.prod(sizes[label] for label in group) for group in groups])
