from pathlib import Path

import numpy as np
import pytest
import tflite

from benchmarks.network_case import NetworkCase
from benchmarks.tflite_twin import create_twin
from tvmconv.graph.composites import leaky_relu
from tvmconv.graph.node import Graph, create_constant, create_input
from tvmconv.graph.operators import apply, conv2d, max_pool2d

X = create_input((1, 8, 8, 4), "float32")


def list_operators(y):
    twin = create_twin(Graph({"x": X}, {"y": y}))
    assert twin.tensors[twin.outputs[0]].shape == y.shape
    return [(operator.name, operator.options.get("padding")) for operator in twin.operators]


def test_twin_pads_explicitly_only_where_same_padding_differs():
    w = create_constant(np.ones((3, 3, 1, 4), "float32"))
    assert list_operators(conv2d(X, w, padding=1)) == [("DEPTHWISE_CONV_2D", tflite.Padding.SAME)]
    expected = [("PAD", None), ("DEPTHWISE_CONV_2D", tflite.Padding.VALID)]
    assert list_operators(conv2d(X, w, padding=1, stride=2)) == expected


def test_twin_pads_a_max_pool_with_zeros_only_after_a_rectifier():
    operators = list_operators(max_pool2d(apply("relu", X), window=3, stride=2, padding=1))
    assert [name for name, _ in operators] == ["RELU", "PAD", "MAX_POOL_2D"]
    with pytest.raises(NotImplementedError, match="padding"):
        list_operators(max_pool2d(X, window=3, stride=2, padding=1))


def test_twin_has_one_operator_for_a_leaky_rectifier():
    assert list_operators(leaky_relu(X, 0.1)) == [("PRELU", None)]


@pytest.mark.parametrize(
    ("result", "is_match"), [([3, 4.0004], True), ([3, 4.0006], False), ([3, np.nan], False), ([[3, 4]], False)]
)
def test_results_are_compared_in_relative_l2_norm(result, is_match):
    case = NetworkCase(Path("model.onnx"), [], 1e-4)
    assert case.matches_expected([np.array(result)], [np.array([3, 4])]) == is_match
