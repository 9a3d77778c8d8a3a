import random

import pytest
from graph_checks import assert_outputs_agree, create_inputs, create_random_graph, create_weights, run_graph

from tvmconv.compiler.network_plan import NetworkPlan
from tvmconv.graph import bands, operators
from tvmconv.graph.evaluation import evaluate_graph
from tvmconv.graph.node import Graph, create_input
from tvmconv.graph.operators import apply
from tvmconv.graph.passes import optimize_graph


@pytest.fixture
def small_bands(monkeypatch):
    for name, value in {"MAX_TENSOR_BYTES": 0, "BAND_BYTES": 512, "MIN_ROWS_PER_SHARED_ROW": 1}.items():
        monkeypatch.setattr(bands, name, value)


def create_block(shape, window, stride, padding, dilation=1, is_pool=False):
    x, channels = create_input(shape, "float32"), shape[-1]
    y = apply("relu", operators.conv2d(x, create_weights(1, 1, channels, 4 * channels), create_weights(4 * channels)))
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    if is_pool:
        y = operators.max_pool2d(y, window=window, ceil_mode=True, **options)
    else:
        y = operators.conv2d(y, create_weights(window, window, 1, 4 * channels), **options)
    y = operators.conv2d(
        apply("multiply", y, create_weights(y.shape[1], 1, 1)), create_weights(1, 1, 4 * channels, channels)
    )
    return Graph({"x": x}, {"y": apply("add", y, x) if y.shape == x.shape else y})


@pytest.mark.usefixtures("small_bands")
@pytest.mark.parametrize("seed", range(30))
def test_bands_give_the_outputs_of_the_whole_block(seed):
    rng = random.Random(seed)
    window, is_pool = rng.choice([2, 3, 5]), rng.random() < 0.3
    padding = rng.choice(["SAME", "VALID", [[rng.randrange(window + 2 * (not is_pool)) for _ in "ab"] for _ in "hw"]])
    shape = rng.randint(1, 3), rng.randint(12, 17), 11, 3
    graph = create_block(shape, window, rng.randint(1, 3), padding, 1 if is_pool else rng.randint(1, 2), is_pool)
    for original in graph, create_random_graph(seed):
        arrays = create_inputs(original)
        assert_outputs_agree(evaluate_graph(optimize_graph(original), arrays), evaluate_graph(original, arrays))


@pytest.mark.usefixtures("small_bands")
def test_a_compiled_block_writes_its_bands_in_place():
    graph = create_block((2, 7, 5, 3), 3, 1, "SAME")
    plan, arrays = NetworkPlan.create(graph), create_inputs(graph)
    assert len(plan.stages) == 2 * 4 * 3
    assert_outputs_agree(run_graph(graph, arrays), evaluate_graph(graph, arrays))


def test_the_arena_of_a_large_block_is_smaller_than_its_expanded_tensor():
    expanded_bytes = 320 * 320 * 64 * 4
    assert NetworkPlan.create(create_block((1, 320, 320, 16), 3, 1, "SAME")).arena_bytes < expanded_bytes / 3
