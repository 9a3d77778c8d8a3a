"""Random tensor expressions, for every kind of machine, against the NumPy evaluator."""

import os
import random

import numpy as np
import pytest
from expression_checks import TARGETS, assert_computes, create_program
from random_expressions import ExpressionGenerator, get_concrete_shape

from tvmconv.verification.evaluation import evaluate_tensors

SEEDS = range(*map(int, os.environ.get("TVMCONV_TEST_SEEDS", "0:60").split(":")))


def check_random_expression(seed, create_outputs):
    rng, array_rng = random.Random(seed), np.random.default_rng(seed)
    generator = ExpressionGenerator(rng)
    outputs, inputs, target = create_outputs(generator), generator.inputs, rng.choice(TARGETS)
    arrays = []
    for tensor in inputs:
        low, high = {"bool": (0, 2), "uint8": (0, 5)}.get(str(tensor.dtype), (-3, 5))
        arrays.append(
            np.asarray(array_rng.integers(low, high, get_concrete_shape(tensor.shape))).astype(str(tensor.dtype))
        )
    results = evaluate_tensors(outputs, inputs, arrays)
    with np.errstate(over="ignore"):
        expected = [result.astype(str(output.dtype)) for result, output in zip(results, outputs, strict=True)]
    program = create_program(outputs, inputs, target)
    config = rng.choice(program.primary_scheduler.get_search_space()) if seed % 2 else None
    print(target, [scheduler.template for scheduler in program.schedulers], config)
    assert_computes(outputs, inputs, arrays, expected, target=target, config=config, rtol=0, atol=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_window_or_near_miss(seed):
    check_random_expression(seed, ExpressionGenerator.create_window)


@pytest.mark.parametrize("seed", SEEDS)
def test_graph_of_several_stages(seed):
    check_random_expression(seed, ExpressionGenerator.create_graph)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_convolution_gradient_or_near_miss(seed):
    check_random_expression(seed, ExpressionGenerator.create_convolution_gradient)


def test_generator_creates_both_windows_and_near_misses():
    generators = [ExpressionGenerator(random.Random(seed)) for seed in range(60)]
    programs = [create_program(generator.create_window(), generator.inputs, TARGETS[0]) for generator in generators]
    assert 15 <= sum(program.primary_scheduler.template == "window" for program in programs) <= 45
