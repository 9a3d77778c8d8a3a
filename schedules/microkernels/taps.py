"""The loop over the taps of one axis, and the inputs that one iteration reads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..analysis.geometry import Axis, Span
from ..ir.builder import Builder, Index, emit_max, emit_min
from ..ir.integers import ceil_div


@dataclass(frozen=True)
class TapWindow:
    """The taps of one axis that a basic block applies to a tile of `span`: all of them if unrolled, else one."""

    axis: Axis
    span: Span
    # The input, and the tap, that compile-time indices are relative to.
    origin: Index
    first_tap: Index
    is_unrolled: bool

    @property
    def taps(self) -> range:
        return range(self.axis.taps if self.is_unrolled else 1)

    def get_input(self, output: int, tap: int) -> int:
        return self.axis.get_input(output, tap) if self.is_unrolled else output * self.axis.stride

    def list_inputs(self, tap: int) -> list[int | None]:
        """Return the input that each output of the tile reads through `tap`, or None in the padding."""
        return [
            self.get_input(index, tap) if not self.is_unrolled or self.axis.has_input(output, tap) else None
            for index, output in enumerate(self.span.first_tile)
        ]


@contextmanager
def open_tap_loop(builder: Builder, axis: Axis, span: Span, output: Index, is_unrolled: bool) -> Iterator[TapWindow]:
    """Loop over the taps of the tile at `output`, unless they are unrolled."""
    if is_unrolled:
        yield TapWindow(axis, span, output * axis.stride // axis.divisor, 0, is_unrolled)
        return
    first, stop, step = _emit_tap_range(builder, axis, output) if span.is_guarded else (0, axis.taps, 1)
    with builder.open_loop(first, stop, step, "tap") as tap:
        yield TapWindow(axis, span, axis.get_input(output, tap), tap, is_unrolled)


def _emit_tap_range(builder: Builder, axis: Axis, output: Index) -> tuple[Index, Index, int]:
    """Return the start, stop and step of the taps for which `axis.has_input(output, tap)` holds."""
    start, last = axis.get_numerator(output, 0), axis.inputs * axis.divisor - 1
    low, high = (-start, last - start) if axis.dilation > 0 else (start - last, start)
    first = emit_max(ceil_div(low, abs(axis.dilation)), 0)
    stop = emit_min(high // abs(axis.dilation) + 1, axis.taps)
    common = math.gcd(axis.dilation, axis.divisor)
    step = axis.divisor // common
    # Solves start + tap * dilation = 0 modulo the divisor. The range is empty unless `common` divides `start`.
    first += (-(start // common) * pow(axis.dilation // common, -1, step) - first) % step
    return builder.bind_index(first), builder.bind_index(stop - start % common * axis.taps), step
