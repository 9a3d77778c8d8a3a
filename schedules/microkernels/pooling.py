"""Maxima and sums over overlapping windows, which reduce the inputs that windows have in common only once.

A line of taps is split where its position is a multiple of the window size. The first part is a suffix of one block
of inputs, the second a prefix of the next, and adjacent windows share both (van Herk, Gil and Werman).
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from ..ir.builder import Builder
from ..ir.expressions import Expr
from ..ir.machine import Machine
from ..ir.vector_loader import Offsets
from .accumulators import Accumulators
from .maxima import PartialMaximum
from .taps import TapWindow
from .window_terms import WindowTerm, sort_by_input


class PartialSum(NamedTuple):
    value: Expr

    def combine(self, builder: Builder, machine: Machine, other: PartialSum) -> PartialSum:
        return PartialSum(builder.bind_value(tirx.Add(self.value, other.value)))

    def get_result(self) -> Expr:
        return self.value


def emit_pooling[Partial: (PartialMaximum, PartialSum)](
    builder: Builder,
    machine: Machine,
    accumulators: Accumulators,
    terms: Sequence[WindowTerm],
    windows: tuple[TapWindow, TapWindow],
    partial_type: type[Partial],
    load_input: Callable[[WindowTerm], Expr],
) -> None:
    """Reduce `terms` with `partial_type.combine`, and update each accumulator once."""
    line_axis = 1 if len(windows[1].taps) > 1 else 0
    axis = windows[line_axis].axis
    lines: dict[tuple[int, int], list[WindowTerm]] = {}
    for term in sort_by_input(terms, *windows):
        lines.setdefault((term.accumulator, term.taps[1 - line_axis]), []).append(term)
    cache: dict[tuple[Offsets, ...], Partial] = {}

    def reduce_line(line: list[WindowTerm]) -> Partial:
        if len(line) == 1:
            return partial_type(load_input(line[0]))
        if (key := tuple(term.left.offsets for term in line)) not in cache:
            phases = [term.position[1 + line_axis] // axis.dilation % axis.taps for term in line]
            is_suffix = phases[-1] == axis.taps - 1 and phases[0] > 0
            split = phases.index(0, 1) if 0 in phases[1:] else 1 if is_suffix else len(line) - 1
            cache[key] = reduce_line(line[:split]).combine(builder, machine, reduce_line(line[split:]))
        return cache[key]

    remaining_lines = Counter(index for index, _ in lines)
    partials = {
        index: partial_type(builder.bind_value(*accumulators.get_values(index)))
        for index in remaining_lines
        if accumulators.has_value(index)
    }
    for (index, _), line in lines.items():
        partial = reduce_line(line)
        partials[index] = partials[index].combine(builder, machine, partial) if index in partials else partial
        remaining_lines[index] -= 1
        if not remaining_lines[index]:
            accumulators.set_values(index, [partials[index].get_result()])
