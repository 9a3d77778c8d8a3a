"""A stage: one loop nest of a program."""

from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cached_property
from typing import Any

from ..ir.expressions import Expr, TensorDict, collect_reads
from .patterns import FilterGradient, Window


class Relaxation(Flag):
    """What a program's caller permits beyond the expression's meaning."""

    NONE = 0
    # An output's rounding error may depend on the inputs of adjacent outputs.
    NONLOCAL_ROUNDING = auto()
    # The key of each `Selection` is inside its window. Any other gives an unspecified result.
    VALID_KEYS = auto()


@dataclass(frozen=True, eq=False)
class Reduction:
    """`results` = `reducer` applied to `initial`, and to `terms` wherever `condition` holds.

    Each of `variables` runs from 0 to its extent, which may depend on the stage's axes and on earlier variables.
    """

    variables: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    condition: Expr
    terms: tuple[Expr, ...]
    initial: tuple[Expr, ...]
    reducer: Any
    results: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """At each point of `axes`, an optional reduction, and then one of `values` for each of `outputs`.

    `values` contain the fused elementwise operations. They use the axes, the reduction's results and other stages'
    tensors. `pattern` describes the reduction if it is a sliding window.
    """

    name: str
    axes: tuple[Any, ...]
    reduction: Reduction | None
    outputs: tuple[Any, ...]
    values: tuple[Expr, ...]
    pattern: Window | FilterGradient | None
    # The distance between the runs along the last axis of each tensor that has gaps between them.
    pitches: TensorDict = field(default_factory=TensorDict)
    # The tensors that are known at compile time, and are read in one place only.
    constants: TensorDict = field(default_factory=TensorDict)
    relaxations: Relaxation = Relaxation.NONE

    def get_storage_shape(self, tensor: Any) -> list[Any]:
        """Return the shape from which the strides of `tensor` follow."""
        return [*tensor.shape[:-1], self.pitches[tensor]] if tensor in self.pitches else list(tensor.shape)

    @property
    def expressions(self) -> list[Expr]:
        if (reduction := self.reduction) is None:
            return list(self.values)
        return [*reduction.extents, reduction.condition, *reduction.terms, *reduction.initial, *self.values]

    @cached_property
    def inputs(self) -> tuple[Any, ...]:
        return tuple(TensorDict((read.args[0], None) for read in collect_reads(self.expressions)))
