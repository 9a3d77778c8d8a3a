"""The graph passes, in order. Each returns a graph that computes the same outputs, up to rounding."""

from collections.abc import Callable, Sequence

from tvmconv.graph.activations import recognize_activations
from tvmconv.graph.bands import split_into_bands
from tvmconv.graph.concatenations import distribute_over_concatenations, nest_concatenations
from tvmconv.graph.layout import propagate_layout
from tvmconv.graph.linear_layers import convert_linear_layers
from tvmconv.graph.node import Graph
from tvmconv.graph.pad_folding import fold_pads
from tvmconv.graph.scale_folding import fold_gates, fold_scales
from tvmconv.graph.simplification import simplify_arithmetic
from tvmconv.graph.subpixel_layers import convert_subpixel_layers

# These give a graph that any engine runs well.
CANONICAL_PASSES = (
    convert_subpixel_layers,
    propagate_layout,
    convert_linear_layers,
    simplify_arithmetic,
    recognize_activations,
    distribute_over_concatenations,
    fold_scales,
    fold_pads,
)
PASSES = (*CANONICAL_PASSES, nest_concatenations, fold_gates, split_into_bands)


def optimize_graph(graph: Graph, passes: Sequence[Callable[[Graph], Graph]] = PASSES) -> Graph:
    for apply_pass in passes:
        graph = apply_pass(graph)
    return graph
