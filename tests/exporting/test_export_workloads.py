"""Exports of workloads other than convolutions and max-pools, and the configs that exports use."""

import ctypes
from dataclasses import dataclass

import numpy as np
import pytest
from exported import get_emulator_command, require_programs, require_zig, run_program
from tvm import te

from tvmconv import AvgPool2d, MaxPool2d, Workload, export
from tvmconv.compiler import kernel
from tvmconv.exporting import artifacts
from tvmconv.workloads import Operand

pytestmark = require_programs("cc", "c++")


@dataclass(frozen=True)
class MaskedSine(Workload):
    """Has operands of ranks 0, 1 and 5, names that are invalid in C, bool tensors, two stages and a call to libm."""

    input_shape: tuple[int, ...] = (2, 3, 2, 3, 5)
    comment: str = "*/ #error /*"

    @property
    def inputs(self):
        return (
            Operand("new", self.input_shape, "float32"),
            Operand("the mask", self.input_shape, "bool"),
            Operand("scale", (), "float32", batched=False),
            Operand("I", self.input_shape[-1:], "int16", batched=False),
        )

    def apply(self, x, mask, scale, offset):
        k = te.reduce_axis((0, x.shape[-1]))
        sums = te.compute(x.shape[:-1], lambda *i: te.sum(x(*i, k), axis=k))
        y = te.compute(x.shape, lambda *i: te.sin(sums(*i[:-1])) * scale() + offset(i[-1]).astype("float32"))
        return y, te.compute(x.shape, lambda *i: te.all(mask(*i), x(*i) > 0))


AVERAGE = AvgPool2d((2, 9, 9, 5), 3, stride=2, padding=1, count_include_pad=False)
LAYERS = {"sine": MaskedSine(), "sine3": MaskedSine((3, 1, 2, 2, 9)), "average": AVERAGE, "dx": AVERAGE.grad_input()}


def test_any_workload_exports(tmp_path):
    export(LAYERS, target="host", out=tmp_path, cc="cc -Wall -Werror", tvm_module=True)
    assert "4 of 4 layers passed" in run_program(tmp_path / "selftest", "--no-timing")
    run_program("c++", "-fsyntax-only", "-Wall", "-Werror", "-xc++", tmp_path / "kernels.h")
    assert "count_include_pad=false" in (tmp_path / "kernels.h").read_text()

    rng = np.random.default_rng(0)
    x, mask = rng.standard_normal((2, 3, 2, 3, 5), "float32"), rng.random((2, 3, 2, 3, 5)) < 0.5
    scale, offset = np.array(3, "float32"), np.arange(5, dtype="int16")
    y, is_positive = np.empty_like(x), np.empty_like(mask)
    arrays = x, mask, scale, offset, y, is_positive
    assert ctypes.CDLL(tmp_path / "libkernels.so").sine(*(array.ctypes for array in arrays)) == 0
    np.testing.assert_allclose(y, 3 * np.sin(x.sum(-1, keepdims=True)) + offset, atol=1e-5)
    np.testing.assert_array_equal(is_positive, mask & (x > 0))


@require_zig
@pytest.mark.parametrize(("target", "cpu"), [("raspberry-pi-4", "cortex-a72"), ("armv7", "cortex-a7")])
def test_any_workload_passes_on_a_board(target, cpu, tmp_path):
    qemu = get_emulator_command(cpu)
    export(LAYERS, target=target, out=tmp_path)
    assert "4 of 4 layers passed" in run_program(*qemu, tmp_path / "selftest", "--no-timing")


def test_each_layer_uses_the_config_of_its_own_batch(tmp_path, monkeypatch):
    op = MaxPool2d((1, 16, 16, 32), 3)
    configs = {1: op.space()[0], 8: op.space()[1], 9: op.space()[1]}
    compiled_configs = []
    compile_module = kernel.Kernel.module

    def record_config(self, name="main"):
        if name != "main":
            compiled_configs.append(dict(self.config))
        return compile_module(self, name)

    monkeypatch.setattr(artifacts, "build", lambda op, target: kernel.build(op, config=configs[op.batch]))
    monkeypatch.setattr(kernel.Kernel, "module", record_config)
    export({f"batch{batch}": op.with_batch(batch) for batch in configs}, target="host", out=tmp_path, cc="cc")
    assert compiled_configs == [configs[1], configs[8]]
    assert "3 of 3 layers passed" in run_program(tmp_path / "selftest", "--no-timing")
