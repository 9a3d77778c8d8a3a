"""Recognises activations that a model spells as arithmetic. It follows `simplify_arithmetic`."""

import math

from tvmconv.graph.node import Graph, Node, replace_inputs
from tvmconv.graph.operators import apply
from tvmconv.workloads.definitions import ACTIVATIONS

# Exporters round an activation's constants to float32, or to five or six digits.
_TOLERANCE = 2e-6


def recognize_activations(graph: Graph) -> Graph:
    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if "float" not in node.dtype or node.op not in ("clip", "maximum", "minimum", "multiply"):
            return None
        node = replace_inputs(node, inputs)
        result = _match_gated(node) if node.op == "multiply" else _match_rectifier(node)
        return result if result is not None and result.shape == node.shape else node

    return graph.rewrite(rewrite)


def _get_bounds(node: Node) -> tuple[Node, float, float]:
    """Return (x, low, high) such that `node` clips x to that range."""
    x, bounds = node.inputs[0] if node.inputs else node, [bound.scalar for bound in node.inputs[1:]]
    if node.op in ("relu", "relu6"):
        return x, 0, 6 if node.op == "relu6" else math.inf
    if node.op not in ("clip", "maximum", "minimum") or None in bounds:
        return node, -math.inf, math.inf
    low = -math.inf if node.op == "minimum" else bounds[0]
    high = math.inf if node.op == "maximum" else bounds[-1]
    if node.op == "minimum" and x.op == "relu":
        return x.inputs[0], 0, high
    if node.op == "maximum" and x.op == "minimum" and (inner := x.inputs[1].scalar) is not None and inner >= low:
        return x.inputs[0], low, inner
    return x, low, high


def _match_rectifier(node: Node) -> Node | None:
    x, low, high = _get_bounds(node)
    return apply("relu6" if high == 6 else "relu", x) if low == 0 and high in (6, math.inf) else None


def _split_affine(node: Node, root: Node | None = None) -> tuple[Node, float, float]:
    """Return (x, scale, shift) such that `node` is x * scale + shift. The search stops at `root`."""
    scale, shift = 1.0, 0.0
    while node is not root and node.op in ("add", "multiply") and (constant := node.inputs[1].scalar) is not None:
        scale, shift = (scale, shift + scale * constant) if node.op == "add" else (scale * constant, shift)
        node = node.inputs[0]
    return node, scale, shift


def _match_gated(node: Node) -> Node | None:
    """Match a constant times x times a function of x."""
    product, outer_scale, outer_shift = _split_affine(node)
    if not outer_shift and _is_close(outer_scale, 1) and product.op in ACTIVATIONS:
        return product
    if outer_shift or product.op != "multiply":
        return None
    for factor, gate in product.inputs, reversed(product.inputs):
        function, gate_scale, gate_shift = _split_affine(gate)
        for x, scale, shift in (factor, 1, 0), _split_affine(factor):
            if not shift and gate_scale and (match := _match_gate(x, function, gate_shift / gate_scale)):
                # Any remaining scale is kept, since the rest of the activation's constants may follow this node.
                scale *= outer_scale * gate_scale * match[1]
                return apply(match[0], x) if _is_close(scale, 1) else apply("multiply", apply(match[0], x), scale)
    return None


def _match_gate(x: Node, function: Node, shift: float) -> tuple[str, float] | None:
    """Return (activation, factor) such that x * (function + shift) is factor * activation(x)."""
    if function.op in ("sigmoid", "erf"):
        root, inner_scale, inner_shift = _split_affine(function.inputs[0], x)
        name, expected_scale, expected_shift = ("silu", 1, 0) if function.op == "sigmoid" else ("gelu", 0.5**0.5, 1)
        is_match = root is x and not inner_shift and _is_close(inner_scale, expected_scale) and shift == expected_shift
        return (name, 1 + shift) if is_match else None
    argument, low, high = _get_bounds(function)
    root, inner_scale, inner_shift = _split_affine(argument, x)
    is_match = root is x and not shift and low == 0 < high and _is_close(6 * inner_scale, high)
    return ("hardswish", high) if is_match and _is_close(2 * inner_shift, high) else None


def _is_close(actual: float, expected: float) -> bool:
    return math.isclose(actual, expected, rel_tol=_TOLERANCE)
