import os

import numpy as np
import pytest
from graph_checks import (
    assert_outputs_agree,
    create_inputs,
    create_random_graph,
    create_weights,
    run_graph,
)

from tvmconv.compiler.network_plan import NetworkPlan
from tvmconv.graph import operators
from tvmconv.graph.evaluation import evaluate_graph
from tvmconv.graph.node import Graph, create_input
from tvmconv.graph.operators import apply
from tvmconv.schedules.analysis.fusion import build_stages
from tvmconv.schedules.ir.expressions import collect_reads

SEEDS = range(*map(int, os.environ.get("TVMCONV_TEST_SEEDS", "0:16").split(":")))
X = create_input((1, 5, 7, 24), "float32")


def convolve(x, outputs, size=1):
    return operators.conv2d(x, create_weights(size, size, x.shape[-1], outputs), padding="SAME")


def list_stage_operators(*outputs):
    """Check the compiled network's outputs, and return the operators of each of its stages."""
    graph = Graph({"x": X}, {f"y{index}": node for index, node in enumerate(outputs)})
    arrays = create_inputs(graph)
    assert_outputs_agree(run_graph(graph, arrays), evaluate_graph(graph, arrays))
    stages = NetworkPlan.create(graph).stages
    return [[name for name, *_ in stage.workload.instructions if name != "scalar"] for stage in stages]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network_computes_its_graph(seed):
    graph = create_random_graph(seed)
    arrays = create_inputs(graph)
    assert_outputs_agree(run_graph(graph, arrays), evaluate_graph(graph, arrays))


def test_the_activation_and_the_residual_are_an_epilogue_that_also_stores_an_output():
    convolved = convolve(X, 24)
    assert list_stage_operators(apply("relu", apply("add", convolved, X)), convolved) == [["conv", "add", "relu"]]


@pytest.mark.parametrize("widths", [(16, 9), (2, 3)])
def test_splitting_and_concatenating_channels_copies_nothing(widths):
    first, second = operators.slice_axis(X, 3, 0, 24 - widths[0]), operators.slice_axis(X, 3, 24 - widths[0], 24)
    inner = operators.concatenate([apply("add", convolve(first, widths[0], 3), second), convolve(second, widths[1])], 3)
    y = operators.concatenate([operators.max_pool2d(inner, window=3, stride=1, padding=1), inner], 3)
    assert list_stage_operators(y) == [["conv", "add"], ["conv"], ["max_pool"]]


def test_the_heads_of_a_detector_write_directly_into_its_output():
    heads = [operators.reshape(convolve(X, outputs), (1, -1, 4)) for outputs in (8, 12)]
    assert list_stage_operators(operators.concatenate(heads, 1)) == [["conv"], ["conv"]]


def test_a_concatenation_of_many_parts_has_few_branches_in_each_loop():
    y = operators.concatenate([operators.slice_axis(X, 2, index % 7, index % 7 + 1) for index in range(49)], 2)
    graph = Graph({"x": X}, {"y": y})
    (stage,) = NetworkPlan.create(graph).stages
    stages, _ = build_stages(*stage.workload.tensors())
    assert max(len(collect_reads(each.expressions)) for each in stages) < 25
    (x,) = create_inputs(graph)
    assert_outputs_agree(run_graph(graph, [x]), [np.tile(x, (1, 1, 7, 1))])


def test_outputs_that_are_inputs_constants_or_repeated_are_copied():
    y = apply("relu", X)
    stages = list_stage_operators(X, create_weights(3), y, y)
    assert sorted(name for names in stages for name in names) == ["copy", "copy", "copy", "relu"]


def test_the_arena_of_a_chain_holds_two_tensors():
    y = X
    for _ in range(6):
        y = convolve(y, 32)
    plan = NetworkPlan.create(Graph({"x": X}, {"y": y}))
    assert plan.arena_bytes == plan.peak_live_bytes == 2 * y.size * 4
