"""Inputs with which a network's stage can be checked against its reference, whatever operations it contains."""

import math

import numpy as np

from tvmconv.workloads import Operand
from tvmconv.workloads.subgraph import Subgraph

# Floats are multiples of 1 / STEP_COUNT, so sums of their products are exact in any order. A later division,
# comparison or rounding then receives the same value in the kernel as in the reference.
STEP_COUNT = 16
_POSITIVE_DOMAIN_PRIMITIVES = frozenset({"log", "sqrt", "power", "divide", "floor_divide", "fmod", "mod", "cast"})


def create_array(operand: Operand, rng: np.random.Generator, is_positive: bool = False) -> np.ndarray:
    """Return non-zero floats up to 1 in magnitude, small positive integers, or bools."""
    steps = rng.integers(1, STEP_COUNT, operand.shape, endpoint=True)
    if "float" in operand.dtype:
        return np.asarray(steps / STEP_COUNT * (1 if is_positive else rng.choice([-1, 1], steps.shape)), operand.dtype)
    return np.asarray(steps % 2 if operand.dtype == "bool" else steps, operand.dtype)


def create_stage_inputs(op: Subgraph) -> list[np.ndarray]:
    op.check_fits_in_memory()
    rng = np.random.default_rng(0)
    is_positive = any(name in _POSITIVE_DOMAIN_PRIMITIVES for name, *_ in op.instructions)
    arrays = [create_array(operand, rng, is_positive) for operand in op.inputs]
    term_count = max(op.flops // 2 // math.prod(op.outputs[0].shape), 1)
    for name, operands, attributes in op.instructions:
        if name in ("conv", "conv_transpose", "matmul") and operands[1] < len(arrays):
            # A power of two keeps the sums exact, and small enough for exp.
            if (weights := arrays[operands[1]]).dtype.kind == "f":
                weights /= 2 ** (term_count.bit_length() // (1 if is_positive else 2))
        elif name == "gather" and max(operands) < len(arrays):
            # Ascending indices over the whole axis read memory as a resize does.
            size, indices = arrays[operands[0]].shape[dict(attributes)["axis"]], arrays[operands[1]]
            indices[:] = np.arange(indices.size) * size // indices.size
    return arrays
