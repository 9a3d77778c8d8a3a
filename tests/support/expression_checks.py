"""Compiles tensor expressions for any machine description, and runs them against guard pages."""

import numpy as np
import pytest
from guard_pages import EDGES, create_guarded_array

from tvmconv import runtime
from tvmconv.calling.arrays import as_argument
from tvmconv.compiler.cache_key import hash_expression
from tvmconv.schedules import Machine, Program
from tvmconv.toolchain.targets import resolve_target

TARGETS = ("x86-64-v3", "x86-64-v4", "cortex-a72", "armv7")
# A machine description determines the tiles, and the target only the instructions, so all of them run on this CPU.
all_machines = pytest.mark.parametrize("target", TARGETS)


def create_program(outputs, inputs, target="x86-64-v3"):
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    return Program(inputs, outputs, Machine.from_target(resolve_target(target)))


def get_templates(outputs, inputs):
    return [scheduler.template for scheduler in create_program(outputs, inputs).schedulers]


def create_array(*shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).uniform(-4, 4, shape)
    return np.asarray(values > 0 if dtype == "bool" else values).astype(dtype)


def assert_computes(outputs, inputs, arrays, expected, target="x86-64-v3", config=None, rtol=1e-5, atol=1e-5):
    if not isinstance(outputs, list | tuple):
        outputs, expected = [outputs], [expected]
    program = create_program(outputs, inputs, target)
    configs = {program.primary_index: config or {}}
    key = f"{hash_expression([inputs, outputs])} {target} {config} {runtime.get_source_digest()}"
    function = runtime.load_kernel(key, lambda: program.build(configs, resolve_target("host")))
    for edge in EDGES:
        pairs = zip(outputs, expected, strict=True)
        results = [create_guarded_array(np.full(np.shape(e), 111, str(tensor.dtype)), edge) for tensor, e in pairs]
        function(*map(as_argument, [*(create_guarded_array(array, edge) for array in arrays), *results]))
        for actual, values in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual.astype("float64"), np.asarray(values, "float64"), rtol=rtol, atol=atol)
