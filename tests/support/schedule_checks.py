"""Runs the code that a template generates for any machine on this CPU.

A `Machine` determines the structure of the code, and the target only its instructions.
"""

import numpy as np
from guard_pages import EDGES, create_guarded_array

from tvmconv import runtime
from tvmconv.calling.arrays import as_argument
from tvmconv.schedules import Machine
from tvmconv.toolchain.targets import resolve_target
from tvmconv.verification.checking import check_results, compute_expected_outputs, create_sample_inputs

TARGETS = ("x86-64-v3", "x86-64-v4", "cortex-a72", "armv7")
MACHINES = {name: Machine.from_target(resolve_target(name)) for name in TARGETS}


def create_program(op, target="x86-64-v3"):
    return op.create_program(MACHINES[target])


def get_scheduler(op, target="x86-64-v3"):
    return create_program(op, target).primary_scheduler


def assert_config_correct(program, config, op, cache_key):
    function = runtime.load_kernel(
        f"{cache_key}{runtime.get_source_digest()}",
        lambda: program.build({program.primary_index: config}, resolve_target("host")),
    )
    inputs = create_sample_inputs(op)
    expected = compute_expected_outputs(op, inputs)
    for edge in EDGES:
        outputs = [create_guarded_array(np.full(output.shape, 111, output.dtype), edge) for output in op.outputs]
        function(*map(as_argument, [*(create_guarded_array(array, edge) for array in inputs), *outputs]))
        check_results(outputs, expected)
