"""Operators defined outside the package."""

import subprocess
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tvm import te

import tvmconv
from tvmconv.layers import parse_layers
from tvmconv.verification.checking import check_results, compute_expected_outputs, create_sample_inputs
from tvmconv.workloads import DerivedGradient, Operand, from_description
from tvmconv.workloads.derivatives import get_cotangent_rules


@dataclass(frozen=True)
class WeightedSquares(tvmconv.Workload):
    input_shape: tuple[int, int]
    features: int = 5

    @property
    def inputs(self):
        w = Operand("w", (self.input_shape[1], self.features), "float32", batched=False)
        return Operand("x", self.input_shape, "float32"), w

    def apply(self, x, w):
        k = te.reduce_axis((0, x.shape[1]))
        return (te.compute((x.shape[0], self.features), lambda n, f: te.sum(x[n, k] * x[n, k] * w[k, f], k)),)


@dataclass(frozen=True)
class ExplicitOperator(tvmconv.Workload):
    """Implements every member itself, with a task name unrelated to its class name."""

    input_shape: tuple[int, int]

    task = property(lambda self: "negate")
    inputs = property(lambda self: (Operand("x", self.input_shape, "float32"),))
    outputs = property(lambda self: (Operand("negated", self.input_shape, "float32"),))
    flops = property(lambda self: self.input_shape[0] * self.input_shape[1])

    def with_batch(self, batch):
        return replace(self, input_shape=(batch, self.input_shape[1]))

    def apply(self, x):
        return (te.compute(x.shape, lambda n, c: -x[n, c]),)

    def _keywords(self):
        return {"input_shape": self.input_shape}


OP = WeightedSquares((3, 7))


def test_members_follow_from_the_definition():
    assert (OP.task, OP.outputs, OP.flops) == ("weighted_squares", (Operand("y", (3, 5), "float32"),), 2 * 3 * 5 * 7)
    assert OP.with_batch(9).outputs[0].shape == (9, 5)
    assert [operand.name for operand in DerivedGradient(OP, 1).inputs] == ["dy", "x"]


@pytest.mark.parametrize(
    "op",
    [OP, OP.grad_input(), DerivedGradient(OP, 1), DerivedGradient(OP.grad_input(), 1), ExplicitOperator((3, 7))],
    ids=lambda op: op.task,
)
def test_descriptions_and_kernels(op):
    assert from_description(*op.describe(), batch=3) == op
    inputs = create_sample_inputs(op)
    check_results(tvmconv.build(op)(*inputs), compute_expected_outputs(op, inputs))


def test_cotangent_rules():
    x, w = create_sample_inputs(OP)
    dy = np.random.default_rng(1).uniform(-1, 1, (3, 5)).astype("float32")
    dx, dw = (tvmconv.build(rule.op)(*rule.select_arguments([x, w], dy)) for rule in get_cotangent_rules(OP))
    assert_allclose(dx, 2 * x * (dy @ w.T), atol=1e-5)
    assert_allclose(dw, (x * x).T @ dy, atol=1e-5)


def test_layers_file_keys_are_the_constructor_parameters():
    text = '[a]\nop = "weighted_squares"\ninput = [3, 7]\n[b]\nop = "avg_pool2d_grad"\ninput = [1, 4, 4, 1]\nwindow = 2'
    assert parse_layers(text) == {"a": OP, "b": tvmconv.AvgPool2d((1, 4, 4, 1), 2).grad_input()}
    with pytest.raises(ValueError, match="did you mean 'count_include_pad'"):
        parse_layers(text + "\ncount_include_pads = false")


def test_an_explicit_operator_tunes_and_exports(tmp_path):
    op, log = ExplicitOperator((3, 700)), tmp_path / "tuning.log"
    tvmconv.tune([op], log=log, trials=2, search="random")
    with tvmconv.apply_history_best(log):
        assert tvmconv.build(op).config.tuned
        tvmconv.export({"negate": op}, target="host", out=tmp_path / "out")
    subprocess.run([tmp_path / "out" / "selftest"], check=True, timeout=60)
