"""Times tensor expressions without a sliding window against the roofline, untuned, in float32."""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx

import tvmconv
from benchmarks.worker import sample_call_times
from tvmconv.compiler.roofline import Roofline


class Expression(NamedTuple):
    """`flops` counts the multiply-adds of a matrix product. The other expressions are bound by memory."""

    input_shapes: list[tuple[int, ...]]
    define: Callable[..., te.Tensor]
    flops: int = 0


def define_elementwise(function: Callable[..., Any], *inputs: te.Tensor) -> te.Tensor:
    return te.compute(inputs[0].shape, lambda *i: function(*(x(*i[len(i) - x.ndim :]) for x in inputs)))


def define_transpose(order: tuple[int, ...], x: te.Tensor) -> te.Tensor:
    return te.compute([x.shape[axis] for axis in order], lambda *i: x(*(i[order.index(a)] for a in range(x.ndim))))


def define_reduction(reducer: Callable[..., Any], axes: tuple[int, ...], x: te.Tensor) -> te.Tensor:
    reduced = {axis: te.reduce_axis((0, x.shape[axis])) for axis in axes}
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return te.compute(
        shape, lambda *i: reducer(x(*map(reduced.get, range(x.ndim), i, strict=True)), list(reduced.values()))
    )


def define_matmul(is_transposed: bool, a: te.Tensor, b: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, a.shape[1]))
    shape = a.shape[0], b.shape[0 if is_transposed else 1]
    return te.compute(shape, lambda i, j: te.sum(a[i, k] * (b[j, k] if is_transposed else b[k, j]), k))


def create_expressions(rows: int, columns: int) -> dict[str, Expression]:
    matrix, depth = (rows, columns), rows // 2
    side = math.isqrt(rows * columns // 96)
    functions = {"copy": lambda x: x, "exp": te.exp, "log": te.log, "tanh": te.tanh, "erf": te.erf}
    elementwise = {name: Expression([matrix], partial(define_elementwise, f)) for name, f in functions.items()}
    return elementwise | {
        "add": Expression([matrix] * 2, partial(define_elementwise, tirx.Add)),
        "broadcast chain": Expression(
            [matrix, (columns,), (columns,)], partial(define_elementwise, lambda x, a, b: te.max(x * a + b, 0.0))
        ),
        "transpose": Expression([matrix], partial(define_transpose, (1, 0))),
        "NCHW to NHWC": Expression([(1, 96, side, side)], partial(define_transpose, (0, 2, 3, 1))),
        "NHWC to NCHW": Expression([(1, side, side, 96)], partial(define_transpose, (0, 3, 1, 2))),
        "row sum": Expression([matrix], partial(define_reduction, te.sum, (1,))),
        "column sum": Expression([matrix], partial(define_reduction, te.sum, (0,))),
        "total sum": Expression([matrix], partial(define_reduction, te.sum, (0, 1))),
        "row maximum": Expression([matrix], partial(define_reduction, te.max, (1,))),
        "matrix-vector": Expression([matrix, (columns, 1)], partial(define_matmul, False)),
        "vector-matrix": Expression([(1, rows), matrix], partial(define_matmul, False)),
        "matmul": Expression([(depth, depth), (depth, columns)], partial(define_matmul, False), 2 * depth**2 * columns),
        "matmul, transposed": Expression(
            [(depth, depth), (columns, depth)], partial(define_matmul, True), 2 * depth**2 * columns
        ),
    }


def measure_expression(expression: Expression, seconds: float, config: Any = None) -> tuple[float, float]:
    """Return the seconds of a call and of the roofline, each in its best of several alternating rounds."""
    inputs = [te.placeholder(shape) for shape in expression.input_shapes]
    kernel, rng = tvmconv.build(expression.define(*inputs), inputs, config=config), np.random.default_rng(0)
    arrays = [rng.uniform(0.1, 2, shape).astype("float32") for shape in expression.input_shapes]
    read_bytes, written_bytes = sum(array.nbytes for array in arrays), kernel(*arrays).nbytes
    rounds = []
    for _ in range(4):
        roofline = Roofline()
        transfer = roofline.estimate_transfer_seconds(read_bytes, written_bytes)
        limit = max(transfer, roofline.estimate_compute_seconds(expression.flops, "float32"))
        rounds.append((statistics.median(sample_call_times(partial(kernel, *arrays), seconds / 4)), limit))
    call_seconds, limit_seconds = np.min(rounds, axis=0)
    return call_seconds, limit_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("ROWS", "COLUMNS"))
    parser.add_argument("--seconds", type=float, default=0.4, help="timing budget per expression")
    options = parser.parse_args()
    for rows, columns in options.shape or [(1000, 1500), (4096, 4096)]:
        for name, expression in create_expressions(rows, columns).items():
            seconds, limit = measure_expression(expression, options.seconds)
            print(f"{rows}x{columns} {name:20} {1e6 * seconds:9.0f} us {limit / seconds:5.0%} of the roofline")


if __name__ == "__main__":
    main()
