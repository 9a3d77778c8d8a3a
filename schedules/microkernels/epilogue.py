"""The elementwise operations that run on a window tile's results while they are in registers."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from tvm import tirx

from ..analysis.accesses import get_read_axes
from ..analysis.recognition import to_logical_order
from ..analysis.stage import Stage
from ..ir.builder import Builder
from ..ir.expressions import Expr, collect_nodes, find_expression_index, get_scalar_dtype, is_read
from ..ir.machine import get_register_dtype
from ..ir.operations import estimate_instruction_count, is_math_function
from ..ir.vectorizer import ExpressionVectorizer

type LeafSource = tuple[Literal["result", "read", "axis", "size"], int]


class Epilogue:
    """Axes are numbered (image, row, column, channel) in both layouts."""

    def __init__(self, stage: Stage, channels_last: bool) -> None:
        self.outputs = stage.outputs
        values = [_remove_final_rounding(value) for value in stage.values]
        nodes = collect_nodes(values, into_reads=False)
        self._vectorizer = ExpressionVectorizer(values)
        # The other tensors that it reads, such as a bias, with their strides along the output's axes.
        self.reads = [
            (leaf.args[0], _get_strides(leaf, stage, channels_last))
            for leaf in self._vectorizer.leaves
            if is_read(leaf)
        ]
        self._sources = [self._find_source(leaf, stage, channels_last) for leaf in self._vectorizer.leaves]
        self.uses_coordinates = any(kind == "axis" for kind, _ in self._sources)
        self.is_rounding_only = len(values) == len(nodes) == 1 and self._sources == [("result", 0)]
        store_count = sum(8 if tensor.dtype == "bfloat16" else 2 for tensor in self.outputs)
        self.instruction_count = estimate_instruction_count(nodes) + store_count
        # A long chain of instructions stalls the core, unless it runs on several vectors at once.
        self.interleaved_vectors = 8 if any(map(is_math_function, nodes)) else 1

    def _find_source(self, leaf: Expr, stage: Stage, channels_last: bool) -> LeafSource:
        if is_read(leaf):
            return "read", find_expression_index(leaf, filter(is_read, self._vectorizer.leaves)) or 0
        if (index := find_expression_index(leaf, stage.reduction.results if stage.reduction else ())) is not None:
            return "result", index
        index = find_expression_index(leaf, [axis.var for axis in to_logical_order(stage.axes, channels_last)])
        return ("size", 0) if index is None else ("axis", index)

    def emit(
        self,
        builder: Builder,
        results: Sequence[Expr],
        load_read: Callable[[int], Expr],
        get_coordinate: Callable[[int, str], Expr],
    ) -> list[Expr]:
        """Return the value of each of `outputs`. `load_read` takes an index into `reads`."""

        def get_leaf(leaf: Expr, kind: str, index: int) -> Expr:
            if kind == "axis":
                return get_coordinate(index, get_scalar_dtype(leaf))
            return results[index] if kind == "result" else load_read(index) if kind == "read" else leaf

        leaves = [get_leaf(leaf, *source) for leaf, source in zip(self._vectorizer.leaves, self._sources, strict=True)]
        return list(map(builder.bind_value, self._vectorizer.emit(builder, leaves.__getitem__)))


def _get_strides(read: Expr, stage: Stage, channels_last: bool) -> tuple[int, ...]:
    strides = [0] * 4
    for dimension, axis in enumerate(get_read_axes(read, stage.axes) or ()):
        if axis is not None:
            strides[axis] += math.prod(map(int, stage.get_storage_shape(read.args[0])[dimension + 1 :]))
    return tuple(to_logical_order(strides, channels_last))


def _remove_final_rounding(value: Expr) -> Expr:
    """Storing rounds to half precision, so a final cast that does the same is redundant."""
    rounds = isinstance(value, tirx.Cast) and get_register_dtype(get_scalar_dtype(value)) == get_scalar_dtype(
        value.value
    )
    return value.value if rounds else value
