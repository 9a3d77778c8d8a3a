"""The accumulators of a register tile. Each holds one vector for each value of the reducer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ..ir.builder import Builder, Variable, as_expr
from ..ir.expressions import Expr, get_lane_count, get_scalar_dtype
from ..ir.machine import Machine
from ..ir.vectors import get_vector_dtype


class Accumulators:
    """Variables, which keep their values across the iterations of a loop."""

    def __init__(self, builder: Builder, machine: Machine, initial_values: Iterable[Sequence[Expr]]) -> None:
        self._builder, self._machine = builder, machine
        self._variables = [[Variable(builder, value, "accumulator") for value in values] for values in initial_values]

    def has_value(self, index: int) -> bool:
        """Return whether a new term must be combined with the accumulator. Otherwise it replaces it."""
        return True

    def get_values(self, index: int) -> list[Expr]:
        return [variable.value for variable in self._variables[index]]

    def set_values(self, index: int, values: Sequence[Expr]) -> None:
        for variable, value in zip(self._variables[index], values, strict=True):
            variable.set(value)
        self._pin_value(index)

    def add_term(self, index: int, term: Expr) -> None:
        self.set_values(index, [tirx.Add(term, *self.get_values(index)) if self.has_value(index) else term])

    def get_live_indices(self) -> set[int]:
        """Return the accumulators that occupy registers."""
        return set(range(len(self._variables)))

    @contextmanager
    def defer_completion(self) -> Iterator[None]:
        """The accumulators that receive their last update in this context are stored at its end."""
        yield

    def end_iteration(self) -> None:
        """Called at the end of the body of the tile's innermost loop."""

    def end_loops(self) -> None:
        """Called after the tile's loops, before the results are read."""

    def _pin_value(self, index: int) -> None:
        if self._machine.needs_static_schedule:
            self._builder.pin_value(self.get_values(index)[0])


class BlockedAccumulators(Accumulators):
    """For a long float32 sum. Every `block_iterations`, each accumulator is added to a float64 sum and cleared."""

    def __init__(
        self, builder: Builder, machine: Machine, zeros: Sequence[Sequence[Expr]], block_iterations: int
    ) -> None:
        super().__init__(builder, machine, zeros)
        self._block_iterations = as_expr(block_iterations)
        self._countdown = Variable(builder, self._block_iterations, "countdown")
        self._sums = [
            (variable, zero, Variable(builder, cast_lanes(zero, "float64"), "sum"))
            for variables, values in zip(self._variables, zeros, strict=True)
            for variable, zero in zip(variables, values, strict=True)
        ]

    def end_iteration(self) -> None:
        self._countdown.set(self._countdown.value - 1)
        with self._builder.open_if(tirx.EQ(self._countdown.value, as_expr(0))):
            self._countdown.set(self._block_iterations)
            for accumulator, zero, wide_sum in self._sums:
                wide_sum.set(wide_sum.value + cast_lanes(accumulator.value, "float64"))
                accumulator.set(zero)
            # Without it, LLVM may replace the branch with selects that run in every iteration.
            self._builder.emit_fence()

    def end_loops(self) -> None:
        for accumulator, _, wide_sum in self._sums:
            result = wide_sum.value + cast_lanes(accumulator.value, "float64")
            accumulator.set(cast_lanes(result, get_scalar_dtype(accumulator.value)))


class StreamingAccumulators(Accumulators):
    """For a tile without a loop. An accumulator occupies a register only from its first update to its last.

    `updates` has the accumulator's index for each future call of `set_values`. `on_complete` runs after the last
    update of each accumulator, and receives a predicate that tells which ones are complete.
    """

    def __init__(
        self,
        builder: Builder,
        machine: Machine,
        initial_values: Sequence[Sequence[Expr]],
        updates: Iterable[int],
        on_complete: Callable[[Accumulators, Callable[[int], bool]], None],
    ) -> None:
        super().__init__(builder, machine, ())
        self._initial_values, self._on_complete = initial_values, on_complete
        self._remaining_updates = Counter(updates)
        self._values: dict[int, list[Expr]] = {}
        self._is_deferring = False

    def has_value(self, index: int) -> bool:
        return index in self._values

    def get_values(self, index: int) -> list[Expr]:
        return list(self._values.get(index, self._initial_values[index]))

    def set_values(self, index: int, values: Sequence[Expr]) -> None:
        self._values[index] = [self._builder.bind_value(value, "accumulator") for value in values]
        self._pin_value(index)
        self._remaining_updates[index] -= 1
        if self._is_complete(index) and not self._is_deferring:
            self._on_complete(self, self._is_complete)

    def get_live_indices(self) -> set[int]:
        return {index for index in self._values if not self._is_complete(index)}

    @contextmanager
    def defer_completion(self) -> Iterator[None]:
        self._is_deferring = True
        yield
        self._is_deferring = False
        self._on_complete(self, self._is_complete)

    def _is_complete(self, index: int) -> bool:
        return not self._remaining_updates[index]


def cast_lanes(value: Expr, dtype: str) -> Expr:
    """Convert each lane of `value` to the scalar `dtype`."""
    return value.astype(get_vector_dtype(dtype, get_lane_count(value)))
