"""Derives shapes, operation counts and gradients from any operator's tensor expressions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import te, tirx

from tvmconv import autodiff
from tvmconv.arguments import Shape
from tvmconv.schedules.analysis.accesses import are_extents_equal, is_elementwise_read
from tvmconv.schedules.ir.expressions import Expr, collect_variables, is_read, substitute
from tvmconv.workloads.definitions import get_accumulator_dtype


def as_tuple(outputs: te.Tensor | Sequence[te.Tensor]) -> tuple[te.Tensor, ...]:
    return (outputs,) if isinstance(outputs, te.Tensor) else tuple(outputs)


def has_symbolic_batch(tensor: te.Tensor) -> bool:
    return tensor.ndim > 0 and isinstance(tensor.shape[0], tirx.Var)


def evaluate_shape(extents: Sequence[Expr], batch: int) -> Shape:
    """Return `extents` as ints. The batch is their only variable."""
    extents, analyzer = list(extents), tvm.sym.Analyzer()
    values = {variable: tirx.const(batch, "int64") for variable in collect_variables(extents)}
    return tuple(int(analyzer.simplify(extent)) for extent in substitute(extents, values))


def collect_operations(outputs: Sequence[te.Tensor]) -> set[Any]:
    """Return the operations that `outputs` depend on, including placeholders."""
    operations, pending = set(), [tensor.op for tensor in outputs]
    while pending:
        if (operation := pending.pop()) not in operations:
            operations.add(operation)
            pending += [tensor.op for tensor in operation.input_tensors]
    return operations


def count_flops(outputs: Sequence[te.Tensor], batch: int) -> int:
    """Return the reductions' term count, with a product as two. Without reductions, return the element count."""
    stages = [operation for operation in collect_operations(outputs) if isinstance(operation, te.ComputeOp)]
    flops = 0
    for stage in [stage for stage in stages if stage.reduce_axis] or stages:
        extents = [axis.dom.extent for axis in (*stage.axis, *stage.reduce_axis)]
        is_product = bool(stage.reduce_axis) and isinstance(stage.body[0].source[0], tirx.Mul)
        flops += (1 + is_product) * math.prod(evaluate_shape(extents, batch))
    return flops


def differentiate(apply: Callable[..., Any], inputs: Sequence[te.Tensor], index: int, dy: te.Tensor) -> te.Tensor:
    """Return the gradient of the first output of `apply(*inputs)` with respect to `inputs[index]`.

    A constant factor in the last stage moves to the end of the gradient. There it fuses as an epilogue, whereas
    scaling `dy` first would be a separate pass over memory.
    """
    y = as_tuple(apply(*inputs))[0]
    if _match_scaling(y) is not None:
        widened = [_cast(x, get_accumulator_dtype(x)) for x in inputs]
        if (scaling := _match_scaling(as_tuple(apply(*widened))[0])) is not None:
            source, factor = scaling
            [dx] = autodiff.gradient(source, [widened[index]], head=_cast(dy, str(source.dtype)))
            return te.compute(dx.shape, lambda *i: (dx(*i) * factor).astype(inputs[index].dtype), name="scaled_grad")
    return autodiff.gradient(y, [inputs[index]], head=dy)[0]


def _cast(tensor: te.Tensor, dtype: str) -> te.Tensor:
    if str(tensor.dtype) == dtype:
        return tensor
    return te.compute(tensor.shape, lambda *index: tensor(*index).astype(dtype), name=f"{tensor.op.name}_{dtype}")


def _match_scaling(tensor: te.Tensor) -> tuple[te.Tensor, Expr] | None:
    """Return `(source, factor)` if `tensor` is `source * factor` for a constant factor, with or without a cast."""
    body = tensor.op.body[tensor.value_index]
    product = body.value if isinstance(body, tirx.Cast) else body
    if not (isinstance(product, tirx.Mul) and isinstance(product.b, tirx.FloatImm) and is_read(product.a)):
        return None
    source = product.a.args[0]
    is_elementwise = is_elementwise_read(product.a, tensor.op.axis) and are_extents_equal(source.shape, tensor.shape)
    return (source, product.b) if is_elementwise else None
