"""The table that selftest.c runs: each function's inputs and expected outputs."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvmconv.calling.results import ALIGNMENT
from tvmconv.exporting import names
from tvmconv.exporting.sources import WEIGHTS_SYMBOL, Function, Layer, describe_layer
from tvmconv.graph.evaluation import evaluate_graph
from tvmconv.graph.node import Graph, Node, sort_nodes
from tvmconv.verification.checking import Expected, compute_expected_outputs, create_sample_inputs
from tvmconv.workloads import Operand, Workload

DATA_SYMBOL = "tvmconv_data"
# Two primes, so that neither is a multiple of the other, of a row length or of a tile size.
INPUT_PERIOD = 2053
CHECKSUM_COUNT = 2039
# Replaces NaN in the checksums. No sample input contains this value.
NAN_SENTINEL = 1000.125
# The error of a network's output, relative to its L2 norm.
RELATIVE_TOLERANCE = 1e-4
# After a discontinuous function, such as ArgMax, a rounding error can change an element by any amount.
MAX_OUTLIER_FRACTION = 0.01
_DISCONTINUOUS_PRIMITIVES = frozenset({"floor", "ceil", "round", "sign", "floor_divide", "mod", "fmod"})


class Table(NamedTuple):
    """`source` defines what selftest.h declares. It points into `data`, which is embedded as `DATA_SYMBOL`."""

    source: str
    data: bytes


class _Array(NamedTuple):
    """The fields of a `tvmconv_array` in selftest.h that its operand does not determine."""

    data: np.ndarray
    is_checksums: bool = False
    l2_tolerance: float = 0
    outlier_threshold: float = 0
    max_outlier_count: int = 0


def create_layer_table(name: str, layers: Sequence[Layer]) -> Table:
    """Inputs repeat and outputs are summed, so the table's size does not grow with the images."""
    arrays = {op: _create_layer_arrays(op) for op in dict.fromkeys(layer.op for layer in layers)}
    return _create_table(name, "layers", [(describe_layer(layer), arrays[layer.op]) for layer in layers], "0")


def create_network_table(name: str, function: Function, graph: Graph, weights: bytes) -> Table:
    """`graph` is the unoptimised one, so the expected outputs depend on no pass and no schedule."""
    rng = np.random.default_rng(0)
    periods = [_create_network_input(rng, operand) for operand in function.inputs]
    outputs = evaluate_graph(graph, _repeat_periods(periods, function.inputs))
    arrays = [*map(_Array, periods), *map(_create_network_output, graph.outputs.values(), outputs, strict=True)]
    # The outputs alone would not reveal a corrupted weight that an activation masks.
    symbol = names.get_private_prefix(name) + WEIGHTS_SYMBOL
    weights_fields = f"{symbol}, {len(weights)}, {zlib.crc32(weights)}u"
    table = _create_table(name, "networks", [(function, arrays)], weights_fields)
    return table._replace(source=f"extern const unsigned char {symbol}[];\n{table.source}")


def _create_table(
    name: str, subject: str, tests: Sequence[tuple[Function, Sequence[_Array]]], weights_fields: str
) -> Table:
    parts = [
        f'#include "{name}.h"',
        "#include <selftest.h>",
        f"extern const char {DATA_SYMBOL}[];",
        f'const char tvmconv_title[] = "Selftest of lib{name}.a", tvmconv_subject[] = "{subject}";',
        f"const double tvmconv_nan_sentinel = {NAN_SENTINEL};",
        f"const tvmconv_checked_data tvmconv_weights = {{{weights_fields}}};",
    ]
    rows, data = [], bytearray()
    for index, (function, arrays) in enumerate(tests):
        parts.append(f"static const tvmconv_array tvmconv_arrays{index}[] = {{")
        for parameter, operand, array in zip(function.parameters, function.operands, arrays, strict=True):
            data += bytes(-len(data) % ALIGNMENT)
            parts.append(_format_array(parameter, operand, array, len(data)))
            data += array.data.tobytes()
        arguments = ", ".join(f"tvmconv_arguments[{position}]" for position in range(len(arrays)))
        call = f"{function.name}({arguments})"
        parts += ["};", f"static int tvmconv_run{index}(void **tvmconv_arguments) {{ return {call}; }}"]
        counts = f"{len(function.inputs)}, {len(arrays)}"
        rows.append(f'{{"{function.name}", tvmconv_run{index}, {counts}, tvmconv_arrays{index}}},')
    return Table("\n".join([*parts, "const tvmconv_function tvmconv_functions[] = {", *rows, "{0}};\n"]), bytes(data))


def _repeat_periods(periods: Sequence[np.ndarray], operands: Sequence[Operand]) -> list[np.ndarray]:
    return [np.resize(period, operand.shape) for period, operand in zip(periods, operands, strict=True)]


def _create_network_input(rng: np.random.Generator, operand: Operand) -> np.ndarray:
    """Floats are positive, as a logarithm needs. Bytes are pixels. Other integers are valid as flags and indices."""
    if operand.dtype.startswith("float"):
        return rng.uniform(0.01, 1, INPUT_PERIOD).astype(operand.dtype)
    return rng.integers(0, 256 if operand.dtype.endswith("int8") else 2, INPUT_PERIOD).astype(operand.dtype)


def _create_network_output(node: Node, values: np.ndarray) -> _Array:
    is_discontinuous = any(map(_is_discontinuous, sort_nodes([node])))
    max_outlier_count = int(values.size * MAX_OUTLIER_FRACTION) if is_discontinuous else 0
    if values.dtype.kind != "f":
        return _Array(values, max_outlier_count=max_outlier_count)
    limits, magnitudes = np.finfo(values.dtype), np.abs(values[np.isfinite(values)], dtype="float64")
    relative_tolerance = RELATIVE_TOLERANCE + float(limits.eps)
    # 32-bit NEON flushes denormals to zero.
    underflow_error = max(float(np.finfo("float32").smallest_normal), float(limits.smallest_subnormal))
    l2_tolerance = relative_tolerance * float(np.hypot.reduce(magnitudes)) + underflow_error * math.sqrt(values.size)
    max_element_error = relative_tolerance * float(magnitudes.max(initial=0)) + underflow_error
    return _Array(
        values, False, l2_tolerance, max_element_error if max_outlier_count else l2_tolerance, max_outlier_count
    )


def _is_discontinuous(node: Node) -> bool:
    reads_floats = any(operand.dtype.startswith("float") for operand in node.inputs)
    return reads_floats and (node.op in _DISCONTINUOUS_PRIMITIVES or not node.dtype.startswith("float"))


def _create_layer_arrays(op: Workload) -> list[_Array]:
    periods = []
    for operand, sample in zip(op.inputs, create_sample_inputs(op.with_batch(min(op.batch, 1))), strict=True):
        # An argmax is valid only at its own position, so its period is a whole image.
        periods.append(sample.ravel()[: None if operand.name in ("indices", "workspace") else INPUT_PERIOD])
    outputs = compute_expected_outputs(op, _repeat_periods(periods, op.inputs))
    return [*map(_Array, periods), *(_Array(_compute_checksums(output), is_checksums=True) for output in outputs)]


def _compute_checksums(expected: Expected) -> np.ndarray:
    """Return the sums that `check_sums` in selftest.c computes, each with its tolerance."""
    values = expected.values.ravel()
    if expected.dtype in ("int64", "uint64"):
        values = values.astype(expected.dtype).view("int64")
        values = (values >> 32) + (values & 0xFFFFFFFF)
    values = values.astype("float64")
    tolerances = np.zeros_like(values) if expected.tolerance is None else expected.tolerance.ravel()
    tolerances = np.where(np.isfinite(values), tolerances, 0)
    values = np.where(np.isnan(values), NAN_SENTINEL, values)
    checksum_indices = np.arange(values.size) % CHECKSUM_COUNT
    return np.stack([np.bincount(checksum_indices, values), np.bincount(checksum_indices, tolerances)], axis=1)


def _format_array(name: str, operand: Operand, array: _Array, offset: int) -> str:
    element_count = math.prod(operand.shape)
    sizes = f"{element_count}, {element_count * np.dtype(operand.dtype).itemsize}, {array.data.nbytes}"
    check = f"{array.is_checksums:d}, {array.l2_tolerance!r}, {array.outlier_threshold!r}, {array.max_outlier_count}"
    return f'{{"{name}", tvmconv_{operand.dtype}, {sizes}, {DATA_SYMBOL} + {offset}, {check}}},'
