import os
from collections import Counter

import numpy as np
import pytest
from graph_checks import (
    apply_channels_first,
    assert_outputs_agree,
    create_inputs,
    create_random_graph,
    create_weights,
    run_graph,
)

from tvmconv.graph import operators
from tvmconv.graph.evaluation import evaluate_graph
from tvmconv.graph.node import Graph, create_constant, create_input
from tvmconv.graph.operators import apply
from tvmconv.graph.passes import PASSES, optimize_graph
from tvmconv.graph.placement import place_tensors

SEEDS = range(*map(int, os.environ.get("TVMCONV_TEST_SEEDS", "0:60").split(":")))
X = create_input((1, 6, 6, 4), "float32")
W, BIAS = create_weights(3, 3, 4, 8), create_weights(8)


def count_optimized_operators(*outputs, x=X):
    """Check the optimised graph's outputs against the original's, and return its operators."""
    graph = Graph({"x": x}, dict(enumerate(outputs)))
    optimized, arrays = optimize_graph(graph), create_inputs(graph)
    assert_outputs_agree(evaluate_graph(optimized, arrays), evaluate_graph(graph, arrays))
    return Counter(node.op for node in optimized.nodes if node.inputs and node.op != "reshape")


@pytest.mark.parametrize("seed", SEEDS)
def test_each_pass_keeps_the_outputs_of_a_random_graph(seed):
    graph = create_random_graph(seed)
    arrays = create_inputs(graph)
    expected = evaluate_graph(graph, arrays)
    for apply_pass in PASSES:
        graph = apply_pass(graph)
        assert_outputs_agree(evaluate_graph(graph, arrays), expected)


def test_a_batch_norm_scales_the_bias_too():
    y = apply("add", apply("multiply", operators.conv2d(X, W, BIAS), BIAS), create_weights(1, 1, 8))
    assert count_optimized_operators(y) == {"conv": 1}


def test_weights_with_two_readers_and_a_convolution_that_is_an_output_are_kept():
    first, second = operators.conv2d(X, W), operators.conv2d(X, W, padding=1)
    outputs = apply("multiply", first, BIAS), second, apply("multiply", second, 3)
    assert count_optimized_operators(*outputs) == {"conv": 2, "multiply": 1}


def test_only_zero_padding_before_a_convolution_folds():
    sides = [(0, 0), (1, 2), (0, 1), (0, 0)]
    assert count_optimized_operators(operators.conv2d(operators.pad(X, sides), W, padding="SAME", stride=2)) == {
        "conv": 1
    }
    assert count_optimized_operators(operators.conv2d(operators.pad(X, sides, value=1), W))["pad"] == 1
    assert count_optimized_operators(operators.max_pool2d(operators.pad(X, sides), window=2))["pad"] == 1
    cropped = operators.pad(X, [(0, 0), (-1, 2), (0, 0), (0, 0)])
    assert count_optimized_operators(operators.conv2d(cropped, W)) == {"conv": 1, "slice": 1}


def test_the_padding_of_a_1d_convolution_folds():
    padded = operators.pad(operators.reshape(X, (2, 18, 4)), [(0, 0), (4, 0), (0, 0)])
    w = create_weights(1, 3, 4, 8)
    assert count_optimized_operators(operators.conv2d(operators.reshape(padded, (2, 1, 22, 4)), w)) == {"conv": 1}
    assert count_optimized_operators(operators.conv2d(operators.reshape(padded, (2, 2, 11, 4)), w))["pad"] == 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("taps", "stride", "padding", "size", "expected"),
    [
        ((2, 2), 2, 0, (12, 13), "conv"),
        ((4, 4), 2, 1, (12, 12), "conv"),
        ((1, 32), (1, 16), 0, (6, 112), "conv"),
        ((6, 2), (3, 2), [(7, 2), (3, 1)], (14, 8), "conv"),
        ((4, 3), (2, 1), "SAME", (11, 6), "conv"),
        ((3, 3), 2, 1, (12, 12), "conv_transpose"),
    ],
)
def test_a_narrow_transposed_convolution_computes_its_phases_as_channels(
    taps, stride, padding, size, expected, channels
):
    y = operators.conv2d_transpose(X, create_weights(*taps, channels, 4), size, stride=stride, padding=padding)
    assert count_optimized_operators(y).keys() - {"transpose", "slice"} == {expected}


SHIFTED = apply("clip", apply("add", X, 3), 0, 6)
ERF_PLUS_ONE = apply("add", apply("erf", apply("divide", X, 1.4142135)), 1)


@pytest.mark.parametrize(
    ("name", "y"),
    [
        ("relu", apply("maximum", 0, X)),
        ("relu6", apply("maximum", apply("minimum", X, 6), 0)),
        ("silu", apply("multiply", apply("sigmoid", X), X)),
        ("hardswish", apply("divide", apply("multiply", X, SHIFTED), 6)),
        ("hardswish", apply("multiply", apply("divide", SHIFTED, 6), X)),
        ("hardswish", apply("multiply", X, apply("clip", apply("add", apply("multiply", X, 1 / 6), 0.5), 0, 1))),
        ("gelu", apply("multiply", apply("multiply", X, ERF_PLUS_ONE), 0.5)),
        ("gelu", apply("multiply", apply("multiply", X, 0.5), ERF_PLUS_ONE)),
    ],
)
def test_an_activation_spelt_as_arithmetic(name, y):
    assert count_optimized_operators(y) == {name: 1}


def test_a_channels_first_network_is_transposed_at_its_ends_only():
    x = create_input((1, 4, 6, 6), "float32")
    y = apply_channels_first(operators.conv2d, x, W, padding=1)
    y = apply("multiply", y, apply("sigmoid", operators.reduce("mean", y, (2, 3))))
    y = operators.pad(operators.concatenate([x, operators.slice_axis(y, 1, 4, 8)], 1), [(0, 0), (0, 0), (1, 1), (0, 0)])
    y = apply_channels_first(operators.max_pool2d, y, window=2)
    assert count_optimized_operators(y, x=x)["transpose"] == 2


def test_a_linear_layer_becomes_a_convolution_with_its_bias():
    rows = operators.reshape(X, (9, 16))
    assert count_optimized_operators(apply("add", operators.matmul(rows, create_weights(16, 8)), BIAS)) == {"conv": 1}


@pytest.mark.parametrize("exponent", [2, 3, 0.5, 0.75, -0.5, -1])
def test_a_common_exponent_needs_no_power_function(exponent):
    assert "power" not in count_optimized_operators(apply("power", apply("add", X, 3), exponent))


def test_division_by_a_constant_without_a_reciprocal_stays():
    assert count_optimized_operators(apply("divide", X, create_constant(np.float32(3e38)))) == {"divide": 1}


def test_a_batch_norm_and_an_activation_after_a_concatenation_join_its_layers():
    parts = [operators.conv2d(X, W), operators.conv2d(X, create_weights(3, 3, 4, 5))]
    y = apply("relu", apply("multiply", operators.concatenate(parts, -1), create_weights(13)))
    assert count_optimized_operators(y) == {"conv": 2, "relu": 2, "concatenate": 1}
    # A part with another reader would be stored twice.
    assert count_optimized_operators(y, parts[0]) == {"conv": 2, "multiply": 1, "relu": 1, "concatenate": 1}


def test_a_concatenation_that_extends_another_needs_no_copy():
    parts = [apply(name, X) for name in ("abs", "exp", "tanh", "relu")]
    prefixes = [operators.concatenate(parts[:count], -1) for count in (2, 3, 4)]
    outputs = [operators.reduce("sum", prefix, -1) for prefix in prefixes]
    graph = Graph({"x": X}, dict(zip("abc", outputs, strict=True)))
    assert "copy" not in {node.op for node in place_tensors(optimize_graph(graph)).graph.nodes}
    arrays = create_inputs(graph)
    assert_outputs_agree(run_graph(graph, arrays), evaluate_graph(graph, arrays))


@pytest.mark.parametrize(("batch", "outputs", "scaled_size"), [(1, 3, 12), (1, 40, 144), (2, 3, 288)])
def test_a_gate_scales_the_weights_if_they_are_fewer_than_the_inputs(batch, outputs, scaled_size):
    x = create_input((batch, 6, 6, 4), "float32")
    gate = apply("sigmoid", operators.reduce("sum", x, (1, 2)))
    graph = Graph({"x": x}, {"y": operators.conv2d(apply("multiply", gate, x), create_weights(1, 1, 4, outputs))})
    assert [node.size for node in optimize_graph(graph).nodes if node.op == "multiply"] == [scaled_size]
    arrays = create_inputs(graph)
    assert_outputs_agree(run_graph(graph, arrays), evaluate_graph(graph, arrays))


def test_the_transpose_of_an_upsampled_output_precedes_the_upsampling():
    image = apply_channels_first(operators.conv2d, operators.move_axis(X, -1, 1), W)
    y = apply("tanh", operators.take(image, np.arange(16) // 4, 2))
    assert count_optimized_operators(y) == {"conv": 1, "transpose": 1, "gather": 1, "tanh": 1}
    assert [node.size for node in optimize_graph(Graph({"x": X}, {"y": y})).nodes if node.op == "transpose"] == [128]
