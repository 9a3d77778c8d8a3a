"""Winograd's algorithm in the window and filter gradient templates."""

import os
import random

import numpy as np
import pytest
from graph_checks import assert_outputs_agree, create_weights, run_graph
from harness import both_layouts, create_conv
from schedule_checks import MACHINES, TARGETS, assert_config_correct, create_program

import tvmconv
from tvmconv import reference
from tvmconv.compiler.network_plan import NetworkPlan
from tvmconv.graph import operators
from tvmconv.graph.node import Graph, create_input
from tvmconv.graph.operators import apply
from tvmconv.verification.checking import check_results, compute_expected_outputs, create_sample_inputs

SEEDS = range(*map(int, os.environ.get("TVMCONV_TEST_SEEDS", "0:36").split(":")))
WINOGRAD = {"winograd": 2}
all_passes = pytest.mark.parametrize("index", range(3), ids=["forward", "input", "filter"])


def list_passes(op):
    return op, op.grad_input(), op.grad_filter()


@pytest.mark.parametrize("seed", SEEDS)
def test_any_region_and_block_is_correct(seed):
    rng = random.Random(seed)
    widths = rng.choices([2, 3, 8, 9, 16, 17, 24, 40], k=2)
    op = create_conv(
        rng.choice(["NHWC", "NCHW"]),
        rng.randint(1, 5),
        *widths,
        size=(rng.randint(3, 11), rng.randint(3, 16)),
        padding=[[rng.randrange(4) for _ in range(2)] for _ in "hw"],
        batch=rng.randint(1, 3),
        bias=rng.random() < 0.5,
        activation=rng.choice([None, "relu", "silu"]),
        dtype=rng.choice(["float32"] * 4 + ["float64", "float16", "bfloat16"]),
    )
    op = list_passes(op)[seed % 3]
    program = create_program(op, rng.choice(TARGETS))
    geometry = program.primary_scheduler.geometry
    limits = {"band": geometry.rows.outputs, "strip": geometry.columns.outputs, "chunk": geometry.output_channels}
    limits |= {"channels": min(geometry.output_channels, 24), "columns": min(geometry.columns.outputs, 5)}
    limits["inputs"] = min(geometry.group_inputs, 4)
    config = {name: rng.randint(1, limit) for name, limit in limits.items() if rng.random() < 0.6}
    assert_config_correct(program, config | WINOGRAD, op, f"winograd{seed}")


@both_layouts
@all_passes
def test_values_that_are_not_finite_and_huge_values_give_the_direct_sum(layout, index):
    op = list_passes(create_conv(layout, 2, 16, 16, size=(7, 10)))[index]
    kernel, rng = tvmconv.build(op, config=WINOGRAD), np.random.default_rng(0)
    for argument in (0, 1):
        for value in (np.inf, -np.inf, np.nan):
            inputs = create_sample_inputs(op)
            inputs[argument].flat[rng.integers(inputs[argument].size)] = value
            result = kernel(*inputs)
            assert 0 < np.isfinite(result).mean() < 1
            check_results(result, compute_expected_outputs(op, inputs))
    # The sum of two adjacent inputs overflows, but no sum of products does.
    inputs = create_sample_inputs(op)
    inputs = [np.full_like(inputs[0], 3e38), inputs[1] * np.float32(1e-30)]
    check_results(kernel(*inputs), compute_expected_outputs(op, inputs))


@all_passes
def test_integers_are_exact(index):
    op = list_passes(create_conv("NHWC", 2, 16, 24, size=(9, 8)))[index]
    inputs = [np.round(array * 50) for array in create_sample_inputs(op)]
    np.testing.assert_array_equal(
        tvmconv.build(op, config=WINOGRAD)(*inputs), compute_expected_outputs(op, inputs)[0].values
    )


def test_an_outlier_changes_only_the_outputs_whose_windows_contain_it():
    op = create_conv("NHWC", 1, 32, 32, size=(12, 12), batch=1)
    kernel, (x, w) = tvmconv.build(op), create_sample_inputs(op)
    assert kernel.config["winograd"] == 2
    expected = kernel(x, w)
    x[0, 5, 6, 7] = 1e20
    rows, columns = np.nonzero((kernel(x, w) != expected).any(axis=(0, 3)))
    assert (set(rows), set(columns)) == ({4, 5, 6}, {5, 6, 7})


@both_layouts
@pytest.mark.parametrize("weight", [1, np.inf])
def test_bound_weights_are_transformed_once(layout, weight):
    for op in list_passes(create_conv(layout, 3, 9, 20, size=(7, 9)))[:2]:
        inputs = create_sample_inputs(op)
        inputs[1].flat[100] = weight
        result = tvmconv.build(op, config=WINOGRAD).bind(inputs[1])(inputs[0])
        check_results(result, compute_expected_outputs(op, inputs))


@pytest.mark.parametrize("size", [(16, 16), (27, 30)])
def test_a_network_uses_larger_tiles_with_an_epilogue_and_a_concatenation(size):
    x, w = create_input((2, *size, 40), "float32"), create_weights(3, 3, 40, 40)
    y = apply("relu", apply("add", operators.conv2d(x, w, padding="SAME"), x))
    graph = Graph({"x": x}, {"y": operators.concatenate([y, apply("abs", x)], -1)})
    plan = NetworkPlan.create(graph)
    scheduler = plan.get_workload(plan.stages[0]).create_program(MACHINES["x86-64-v3"]).primary_scheduler
    assert scheduler.get_default_config()["winograd"] == 4
    image = np.random.default_rng(0).standard_normal(x.shape, "float32")
    expected = np.maximum(reference.conv2d(image, w.value, padding="SAME") + image, 0)
    assert_outputs_agree(run_graph(graph, [image]), [np.concatenate([expected, abs(image)], -1, dtype="float32")])


def test_a_config_without_the_knob_selects_the_direct_sum():
    op = create_conv("NHWC", 2, 32, 32, size=(16, 16))
    assert tvmconv.build(op).config["winograd"] == 2
    assert "winograd" not in tvmconv.build(op, config={"rows": 2}).config


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ({}, {"winograd": 4}, "winograd=4"),
        ({"stride": 2}, WINOGRAD, "winograd=2"),
        ({}, WINOGRAD | {"pack": False}, "winograd needs pack"),
        ({}, WINOGRAD | {"transpose": True}, "winograd needs its inputs and outputs with channels last"),
    ],
)
def test_an_invalid_config_is_rejected(options, config, message):
    with pytest.raises(ValueError, match=message):
        tvmconv.build(create_conv("NHWC", 2, 8, 8, **options), config=config)
