"""A NumPy evaluator of `te.compute` graphs, as a reference for compiled kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx

from tvmconv.schedules.ir.expressions import (
    DIVISIONS,
    Expr,
    TensorDict,
    collect_nodes,
    get_call_name,
    get_node_id,
    get_operands,
    get_scalar_dtype,
    inline_lets,
    is_read,
)
from tvmconv.verification.operations import apply_operation, round_to_dtype, widen

# The number of terms of a reduction that one NumPy call evaluates, unless the output alone is larger.
_CHUNK_SIZE = 1 << 16


class _Value(NamedTuple):
    """A node's value at each point. `is_invalid` marks an out-of-bounds read or a division by zero in its operands."""

    array: Any
    is_invalid: Any = np.False_


type _Scope = dict[int, _Value]


def evaluate_tensors(
    outputs: Sequence[te.Tensor], inputs: Sequence[te.Tensor], arrays: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return the values of `outputs`, given one of `arrays` for each of `inputs`.

    Floats are computed and returned in float64. A cast to half precision rounds, and so does a read of a half-precision
    tensor, but a result's own final cast does not. Raise `IndexError` if an out-of-bounds read or an integer division
    by zero is executed: only `if_then_else` and a reduction's `where` guard one.
    """
    evaluator = _Evaluator(inputs, arrays)
    with np.errstate(all="ignore"):
        for tensor in collect_nodes(outputs, get_children=evaluator.get_pending_producers):
            if tensor not in evaluator.arrays:
                evaluator.evaluate_stage(tensor.op)
    return [np.array(evaluator.arrays[tensor]) for tensor in outputs]


class _Evaluator:
    def __init__(self, inputs: Sequence[te.Tensor], arrays: Sequence[np.ndarray]) -> None:
        self.arrays = TensorDict()
        self.sizes: _Scope = {}
        for tensor, array in zip(inputs, arrays, strict=True):
            self.arrays[tensor] = widen(array, str(tensor.dtype))
            for size, extent in zip(tensor.shape, np.shape(array), strict=False):
                if isinstance(size, tirx.Var):
                    self.sizes.setdefault(get_node_id(size), _bind_variable(size, extent))
        for tensor, array in zip(inputs, arrays, strict=True):
            if np.shape(array) != (shape := self.evaluate_shape(tensor)):
                raise ValueError(f"the array for {tensor.name} has shape {np.shape(array)}, expected {shape}")
        # One object for each tensor, since the traversal compares identities.
        self.producers = TensorDict()

    def get_pending_producers(self, tensor: te.Tensor) -> list[te.Tensor]:
        if tensor in self.arrays:
            return []
        if not isinstance(tensor.op, te.ComputeOp):
            raise ValueError(f"{tensor.name} is neither in inputs nor the result of te.compute")
        reads = filter(is_read, collect_nodes(_get_stage_expressions(tensor.op)))
        return [self.producers.setdefault(read.args[0], read.args[0]) for read in reads]

    def evaluate_shape(self, tensor: te.Tensor) -> tuple[int, ...]:
        return tuple(max(int(size.array), 0) for size in self.compile(list(tensor.shape))(self.sizes))

    def evaluate_stage(self, op: te.ComputeOp) -> None:
        shape = self.evaluate_shape(op.output(0))
        scope = self.sizes | {
            get_node_id(axis.var): _bind_variable(axis.var, grid)
            for axis, grid in zip(op.axis, np.indices(shape, sparse=True), strict=True)
        }
        if isinstance(op.body[0], tirx.Reduce):
            values = self.evaluate_reduction(op.body[0], shape, scope)
        else:
            values = self.compile([_remove_rounding(body) for body in op.body])(scope)
        for index, value in enumerate(values):
            if np.broadcast_to(value.is_invalid, shape).any():
                raise IndexError(f"{op.name} has an unguarded out-of-bounds read or integer division by zero")
            self.arrays[op.output(index)] = np.broadcast_to(value.array, shape)

    def evaluate_reduction(self, body: tirx.Reduce, shape: tuple[int, ...], scope: _Scope) -> list[_Value]:
        reducer = body.combiner
        initial = self.compile(list(body.init or reducer.identity_element))(scope)
        accumulators, is_invalid = [value.array for value in initial], _merge_invalid(initial)
        evaluate_terms, combine = self.compile([body.condition, *body.source]), self.compile(list(reducer.result))
        parameter_ids = [get_node_id(parameter) for parameter in (*reducer.lhs, *reducer.rhs)]
        first_operand_ids = map(get_node_id, get_operands(reducer.result[0]))
        is_sum = isinstance(reducer.result[0], tirx.Add) and sorted(first_operand_ids) == sorted(parameter_ids)
        for chunk_scope, in_domain in self.iterate_chunks(body.axis, shape, scope):
            condition, *terms = evaluate_terms(chunk_scope)
            is_active = in_domain & condition.array
            is_invalid = is_invalid | ((in_domain & condition.is_invalid) | (is_active & _merge_invalid(terms))).any(0)
            is_active, *columns = np.broadcast_arrays(is_active, *(term.array for term in terms))
            if is_sum:
                accumulators = [accumulators[0] + columns[0].sum(0, columns[0].dtype, where=is_active)]
                continue
            for is_step_active, *step in zip(is_active, *columns, strict=True):
                results = combine(scope | dict(zip(parameter_ids, map(_Value, accumulators + step), strict=True)))
                is_invalid = is_invalid | (is_step_active & _merge_invalid(results))
                pairs = zip(results, accumulators, strict=True)
                accumulators = [np.where(is_step_active, new.array, old) for new, old in pairs]
        return [_Value(accumulator, is_invalid) for accumulator in accumulators]

    def iterate_chunks(
        self, axes: Sequence[tirx.IterVar], shape: tuple[int, ...], scope: _Scope
    ) -> Iterator[tuple[_Scope, np.ndarray]]:
        """Yield scopes with consecutive points of the reduce `axes` on a leading dimension, and which are in range."""
        domains = [self.compile([axis.dom.min, axis.dom.extent]) for axis in axes]
        # An extent may depend on the output's axes and on earlier reduce axes, so its maximum needs all their values.
        max_extents, grid_scope = [], dict(scope)
        for index, (axis, domain) in enumerate(zip(axes, domains, strict=True)):
            start, extent = domain(grid_scope)
            max_extents.append(int(np.max(extent.array, initial=0)))
            offsets = np.arange(max_extents[-1]).reshape(-1, *[1] * (index + len(shape)))
            grid_scope[get_node_id(axis.var)] = _bind_variable(axis.var, start.array + offsets)
        point_count, step = math.prod(max_extents), _CHUNK_SIZE // max(math.prod(shape), 1) or 1
        for first in range(0, point_count, step):
            points = np.arange(first, min(first + step, point_count)).reshape(-1, *[1] * len(shape))
            chunk_scope, in_domain = dict(scope), np.ones(points.shape, bool)
            for index, (axis, domain) in enumerate(zip(axes, domains, strict=True)):
                start, extent = domain(chunk_scope)
                offsets = points // math.prod(max_extents[index + 1 :]) % max_extents[index]
                chunk_scope[get_node_id(axis.var)] = _bind_variable(axis.var, start.array + offsets)
                in_domain = in_domain & (offsets < extent.array)
            yield chunk_scope, in_domain

    def compile(self, roots: list[Expr]) -> Callable[[_Scope], list[_Value]]:
        """Return a function that evaluates `roots` on the values of their variables."""
        roots = inline_lets(roots)
        steps = [(node, get_node_id(node), list(map(get_node_id, get_operands(node)))) for node in collect_nodes(roots)]

        def evaluate_roots(scope: _Scope) -> list[_Value]:
            values = dict(scope)
            for node, node_id, operand_ids in steps:
                if node_id not in values:
                    values[node_id] = self.evaluate_node(node, [values[operand_id] for operand_id in operand_ids])
            return [values[get_node_id(root)] for root in roots]

        return evaluate_roots

    def evaluate_node(self, node: Expr, operands: list[_Value]) -> _Value:
        if isinstance(node, tirx.Var):
            raise ValueError(f"the variable {node.name} is not a dimension of any of the inputs")
        if is_read(node):
            return self.evaluate_read(node.args[0], operands)
        arrays, is_invalid = [operand.array for operand in operands], _merge_invalid(operands)
        if get_call_name(node) == "if_then_else" and is_invalid.any():
            condition, *branches = operands
            is_invalid = condition.is_invalid | np.where(condition.array, *(branch.is_invalid for branch in branches))
        elif isinstance(node, DIVISIONS) and arrays[1].dtype.kind != "f" and not arrays[1].all():
            is_invalid = is_invalid | (arrays[1] == 0)
        return _Value(apply_operation(node, arrays), is_invalid)

    def evaluate_read(self, tensor: te.Tensor, indices: list[_Value]) -> _Value:
        array, is_invalid, clamped_indices = self.arrays[tensor], _merge_invalid(indices), []
        if not array.size:
            return _Value(np.zeros((), array.dtype), np.True_)
        for index, size in zip(indices, array.shape, strict=True):
            clamped_indices.append(np.clip(index.array.astype(np.int64), 0, size - 1))
            if (is_outside := clamped_indices[-1] != index.array).any():
                is_invalid = is_invalid | is_outside
        return _Value(round_to_dtype(array[tuple(clamped_indices)], str(tensor.dtype)), is_invalid)


def _get_stage_expressions(op: te.ComputeOp) -> list[Expr]:
    if not isinstance(body := op.body[0], tirx.Reduce):
        return list(op.body)
    bounds = [bound for axis in body.axis for bound in (axis.dom.min, axis.dom.extent)]
    return [*bounds, body.condition, *body.source, *body.init, *body.combiner.identity_element, *body.combiner.result]


def _remove_rounding(body: Expr) -> Expr:
    is_float_cast = isinstance(body, tirx.Cast) and all(
        "float" in get_scalar_dtype(node) for node in (body, body.value)
    )
    return body.value if is_float_cast else body


def _bind_variable(variable: tirx.Var, values: Any) -> _Value:
    return _Value(widen(values, get_scalar_dtype(variable)))


def _merge_invalid(values: Sequence[_Value]) -> Any:
    return reduce(np.logical_or, (value.is_invalid for value in values), np.False_)
