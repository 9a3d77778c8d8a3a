"""The variables that a sum runs over, and what their ranges prove."""

from collections.abc import Sequence

from tvm import ir, sym, tirx

from tvmconv.schedules.ir.expressions import Expr, collect_variables, get_operands

from .expressions import cast, get_dtype, has_read


def is_size(expr: Expr) -> bool:
    """Return whether `expr` is a positive constant, a symbolic extent or a product of those."""
    if isinstance(expr, tirx.Mul | tirx.Cast | tirx.Max):
        return all(map(is_size, get_operands(expr)))
    return isinstance(expr, tirx.Var) or (isinstance(expr, tirx.IntImm) and expr.value > 0)


class Domain:
    """The unknowns with their ranges, in insertion order, and the knowns, which are constant within the sum."""

    def __init__(self, knowns: Sequence[tirx.IterVar], axes: Sequence[tirx.IterVar]) -> None:
        """Start with no unknowns. The symbols in the extents of `axes` are sizes, and so are not negative."""
        self.ranges: dict[tirx.Var, tuple[Expr, Expr]] = {}
        self._analyzer = sym.Analyzer()
        for extent in (axis.dom.extent for axis in (*knowns, *axes) if is_size(axis.dom.extent)):
            for size in set(collect_variables(extent)) - {axis.var for axis in axes}:
                self._analyzer.update(size, sym.ConstIntBound(0, sym.ConstIntBound.POS_INF), override=True)
        for known in knowns:
            self._analyzer.bind(known.var, known.dom)

    def set_range(self, var: tirx.Var, start: Expr, stop: Expr) -> None:
        """Make `var` an unknown that runs from `start` up to `stop`, exclusive."""
        start, stop = (cast(self._analyzer.simplify(end), get_dtype(var)) for end in (start, stop))
        self.ranges[var] = start, stop
        if not self.is_empty(var):
            self._analyzer.bind(var, ir.Range(start, stop), allow_override=True)

    def get_extent(self, var: tirx.Var) -> float:
        """Return the number of values of the unknown `var`. A symbolic extent counts as infinite."""
        start, stop = self.ranges[var]
        size = stop - start
        return size.value if isinstance(size, tirx.IntImm) else float("inf")

    def is_empty(self, var: tirx.Var) -> bool:
        return self.get_extent(var) <= 0

    def find_unknowns(self, expr: Expr) -> list[tirx.Var]:
        used = set(collect_variables(expr))
        return [var for var in self.ranges if var in used]

    def can_prove(self, condition: Expr) -> bool:
        return self._analyzer.can_prove(condition)

    def get_bounds(self, expr: Expr) -> tuple[Expr, Expr] | None:
        """Return an inclusive lower and upper bound of `expr` without unknowns, or None if there are none."""
        if has_read(expr):
            return None
        if all(self._has_constant_range(var) for var in collect_variables(expr)):
            bound = self._analyzer.const_int_bound(expr)
            if -(2**31) + 1 < bound.min_value <= bound.max_value < 2**31 - 1:
                return tirx.const(bound.min_value, get_dtype(expr)), tirx.const(bound.max_value, get_dtype(expr))
        intervals = {var: sym.IntervalSet(start, stop - 1) for var, (start, stop) in self.ranges.items()}
        interval = self._analyzer.int_set(expr, intervals)
        ends = interval.min_value, interval.max_value
        # TVM marks an unbounded end with a variable of one of these names.
        if any(
            var in self.ranges or var.name in ("neg_inf", "pos_inf") for end in ends for var in collect_variables(end)
        ):
            return None
        return self._analyzer.simplify(ends[0]), self._analyzer.simplify(ends[1])

    def _has_constant_range(self, var: tirx.Var) -> bool:
        return var in self.ranges and all(isinstance(end, tirx.IntImm) for end in self.ranges[var])
