"""The signature of tensor expressions: the arrays that they take, and the shapes of their results for those arrays."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te, tirx

from tvmconv.schedules.ir.expressions import (
    DIVISIONS,
    Expr,
    collect_nodes,
    collect_variables,
    get_node_id,
    get_operands,
    replace_operands,
)
from tvmconv.workloads import Operand, Tensors

# More than any address space, and few enough that byte offsets fit in int64.
_MAX_ELEMENT_COUNT = 2**56

# TVM folds these with wraparound, so they are evaluated on Python's integers.
_EXACT_OPERATORS: dict[type, Callable[..., int]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.LShift: lambda value, bit_count: value << min(bit_count, 64),
    tirx.Cast: int,
}


def as_tensors(name: str, value: Any) -> Tensors:
    tensors = (value,) if isinstance(value, te.Tensor) else value
    if not isinstance(tensors, Sequence) or not all(isinstance(tensor, te.Tensor) for tensor in tensors):
        raise TypeError(f"{name} must be a te.Tensor or a list of them, not {value!r}")
    return tuple(tensors)


def _collect_operations(tensors: Tensors) -> list[Any]:
    """Returns the operations of `tensors` and of all that they read, each after those that it reads."""
    roots = [tensor.op for tensor in tensors]
    return collect_nodes(roots, get_children=lambda operation: [tensor.op for tensor in operation.input_tensors])


def check_signature(inputs: Tensors, outputs: Tensors) -> None:
    """Rejects tensors that do not define a function from `inputs` to `outputs`."""
    if not outputs:
        raise ValueError("build needs at least one tensor to compute")
    for tensor in inputs:
        if not isinstance(tensor.op, te.PlaceholderOp):
            raise ValueError(f"inputs must be placeholders, but {tensor.name} is computed")
    for tensor in outputs:
        if isinstance(tensor.op, te.PlaceholderOp):
            raise ValueError(f"the tensors to build must be computed, but {tensor.name} is a placeholder")
    # Tensors are compared by their operation, because == raises an error at rank 0.
    argument_keys = set()
    for tensor in inputs + outputs:
        if (key := (tensor.op, tensor.value_index)) in argument_keys:
            raise ValueError(f"{tensor.name} is listed twice, but each input and output must be listed once")
        argument_keys.add(key)
    tensors = [operation.output(0) for operation in _collect_operations(inputs + outputs)]
    for tensor in tensors:
        if isinstance(tensor.op, te.PlaceholderOp) and (tensor.op, 0) not in argument_keys:
            raise ValueError(f"the expression reads {tensor.name}, so inputs must list it")
    input_size_ids = {get_node_id(size) for tensor in inputs for size in tensor.shape}
    for variable in collect_variables([size for tensor in tensors for size in tensor.shape]):
        if get_node_id(variable) not in input_size_ids:
            name = next(t.name for t in tensors if any(map(variable.same_as, collect_variables(list(t.shape)))))
            raise ValueError(f"{name}'s shape uses {variable}, which must be the size of an input's axis")


def infer_operands(
    inputs: Tensors, outputs: Tensors, arrays: Sequence[np.ndarray]
) -> tuple[list[Operand], list[Operand]]:
    """Returns the concrete inputs and outputs, with each symbolic size taken from the first array that has it.

    Raises ValueError if a size of any stage is negative or overflows its dtype.
    """
    if len(arrays) != len(inputs):
        names = ", ".join(tensor.name for tensor in inputs)
        raise TypeError(f"the kernel takes {len(inputs)} arrays ({names}), not {len(arrays)}")
    evaluator = _SizeEvaluator()
    for tensor, array in zip(inputs, arrays, strict=True):
        if array.ndim != len(tensor.shape):
            raise ValueError(f"{tensor.name} has shape {array.shape}, but must have shape {tensor.shape}")
        for size, value in zip(tensor.shape, array.shape, strict=True):
            if isinstance(size, tirx.Var):
                evaluator.bind_variable(tensor.name, size, value)
    for operation in _collect_operations(inputs + outputs):
        _check_shape(operation.output(0), evaluator)
        for axis in getattr(operation, "reduce_axis", ()):
            evaluator.evaluate_size(operation.name, axis.dom.min + axis.dom.extent)

    def create_operand(tensor: te.Tensor) -> Operand:
        return Operand(tensor.name, evaluator.evaluate_shape(tensor), str(tensor.dtype))

    return list(map(create_operand, inputs)), list(map(create_operand, outputs))


def _check_shape(tensor: te.Tensor, evaluator: _SizeEvaluator) -> None:
    shape = evaluator.evaluate_shape(tensor)
    if min(shape, default=0) < 0:
        raise ValueError(f"{tensor.name} has shape {shape} for these inputs, but no size may be negative")
    element_count = math.prod(shape)
    if element_count > _MAX_ELEMENT_COUNT:
        raise ValueError(f"{tensor.name} has shape {shape} for these inputs, which exceeds the address space")
    if element_count >= 2**31:
        for size in tensor.shape:
            if not isinstance(size, tirx.IntImm) and size.ty.dtype.bits < 64:
                raise ValueError(
                    f"{tensor.name} has shape {shape}, with 2^31 elements or more, "
                    f"so each variable in its size {size} must be an int64 Var"
                )


class _SizeEvaluator:
    """Evaluates symbolic sizes exactly, and each shared node once."""

    def __init__(self) -> None:
        # By node id. The node is stored to keep its id valid. None: the node depends on a loop variable or on data.
        self._values: dict[int, tuple[Expr, Any]] = {}
        self._analyzer = tvm.sym.Analyzer()

    def bind_variable(self, tensor_name: str, variable: Expr, value: int) -> None:
        if get_node_id(variable) not in self._values:
            self._store_value(tensor_name, variable, value)

    def evaluate_shape(self, tensor: te.Tensor) -> tuple[int, ...]:
        shape = tuple(self.evaluate_size(tensor.name, size) for size in tensor.shape)
        if None in shape:
            raise ValueError(f"{tensor.name}'s shape {tensor.shape} cannot be computed from the shapes of the inputs")
        return shape

    def evaluate_size(self, tensor_name: str, size: Expr) -> Any:
        def get_unevaluated_operands(node: Expr) -> list[Expr]:
            return [] if get_node_id(node) in self._values else get_operands(node)

        for node in collect_nodes([size], get_children=get_unevaluated_operands):
            if get_node_id(node) not in self._values:
                self._store_value(tensor_name, node, self._evaluate_node(tensor_name, node))
        return self._values[get_node_id(size)][1]

    def _evaluate_node(self, tensor_name: str, node: Expr) -> Any:
        operands = get_operands(node)
        values = [self._values[get_node_id(operand)][1] for operand in operands]
        if None in values:
            return None
        if isinstance(node, DIVISIONS) and values[1] == 0:
            raise ValueError(f"{tensor_name}'s size {node} divides by zero for these inputs")
        if type(node) in _EXACT_OPERATORS and _is_integer(node):
            return _EXACT_OPERATORS[type(node)](*values)
        if operands:
            constants = [tirx.const(value, operand.ty.dtype) for operand, value in zip(operands, values, strict=True)]
            node = self._analyzer.simplify(replace_operands(node, constants))
        return node.value if isinstance(node, tirx.IntImm | tirx.FloatImm) else None

    def _store_value(self, tensor_name: str, node: Expr, value: Any) -> None:
        if value is not None and _is_integer(node):
            limits = np.iinfo(str(node.ty.dtype))
            if not limits.min <= value <= limits.max:
                advice = "; each variable in it must be an int64 Var" if limits.bits < 64 else ""
                raise ValueError(f"{tensor_name}'s size {node} is {value}, which overflows {limits.dtype}{advice}")
        self._values[get_node_id(node)] = node, value


def _is_integer(node: Expr) -> bool:
    return "int" in str(node.ty.dtype)
