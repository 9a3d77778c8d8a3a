"""Index inversion: from "each term adds to the element that it read" to "each element sums its terms".

The read's indices give equations `index == position`. Each `//` and `%` in them becomes a new unknown, which makes
them linear. Each equation that is solved removes a loop from the sum. One that is not stays as a condition, so the
result is always correct.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from tvmconv.schedules.ir.expressions import DIVISIONS, Expr, collect_nodes, collect_variables

from .conditions import is_speculatable, negate_condition
from .domain import Domain, is_size
from .expressions import (
    Fingerprints,
    NotDifferentiableError,
    cast,
    const_like,
    format_expression,
    get_dtype,
    is_index,
    is_index_arithmetic,
)
from .linear import Linear, Rewriter, compute_atom_key, parse_margin
from .piecewise import split_cases


@dataclass(frozen=True)
class Scatter:
    """For all `axes` and `taps` that meet the `conditions`, add `value` to the element at `indices`."""

    axes: Sequence[tirx.IterVar]
    taps: Sequence[tirx.IterVar]
    conditions: Sequence[Expr]
    indices: Sequence[Expr]
    value: Expr
    is_value_safe: bool
    window_axes: frozenset[tirx.Var]
    """The axes to solve for regardless of the cost, so that the taps in the same indices stay in the sum."""


@dataclass(frozen=True)
class Gather:
    """One element: the sum of `value` over the `taps` that meet the `conditions`."""

    taps: Sequence[tirx.IterVar]
    conditions: Sequence[Expr]
    value: Expr
    is_value_safe: bool = False
    """Whether the value needs no guard from the conditions that read data."""


def invert_scatter(scatter: Scatter, position: Sequence[tirx.IterVar], others: Sequence[tirx.IterVar]) -> list[Gather]:
    """Return the sums that `scatter` adds to the element at `position`. `others` are also constant within them."""
    gathers = []
    loop_variables = {axis.var for axis in (*scatter.axes, *scatter.taps)}
    for conditions, indices in split_cases(list(scatter.conditions), list(scatter.indices), loop_variables):
        differences = [index - axis.var for index, axis in zip(indices, position, strict=True)]
        system = _EquationSystem(scatter, conditions, [*position, *others], splits_divisions=True)
        gather = system.solve(differences)
        if gather and gather.taps and system.division_results:
            # Splitting nested divisions can add more loops than it removes.
            unsplit_system = _EquationSystem(scatter, conditions, [*position, *others], splits_divisions=False)
            unsplit = unsplit_system.solve(differences)
            gather = None if unsplit is None else min(gather, unsplit, key=_estimate_cost)
        if gather:
            gathers.append(gather)
    return gathers


def _estimate_cost(gather: Gather) -> tuple[int, int]:
    """Return the number of symbolic loops, and the iteration count of the others."""
    fixed = [tap.dom.extent.value for tap in gather.taps if isinstance(tap.dom.extent, tirx.IntImm)]
    return len(gather.taps) - len(fixed), math.prod(fixed)


class _EquationSystem:
    """The equations of one scatter, each a `Linear` that must be 0."""

    def __init__(
        self, scatter: Scatter, conditions: list[Expr], knowns: list[tirx.IterVar], splits_divisions: bool
    ) -> None:
        self.splits_divisions = splits_divisions
        self.scatter = scatter
        self.domain = Domain(knowns, [*scatter.axes, *scatter.taps])
        self.conditions = conditions
        self.equations: list[Linear] = []
        self.division_results: dict[Hashable, Linear] = {}
        self.solutions: dict[tirx.Var, Linear] = {}
        self.requirements: list[Expr] = []
        # Used only once all divisions are split. It keeps the conditions' subexpressions shared with the value.
        self._division_rewriter = Rewriter(self._get_division_result)
        for axis in (*scatter.axes, *scatter.taps):
            self._add_axis(axis)

    def solve(self, differences: Sequence[Expr]) -> Gather | None:
        """Return the sum over the solutions of `differences == 0`, or None if it is empty."""
        # A reduction's loops keep their ranges, since the schedules recognise a stage by them.
        fixed_variables = {axis.var for axis in (*self.scatter.axes, *self.scatter.taps) if self.scatter.taps}
        self._narrow_ranges(fixed_variables)
        if any(map(self.domain.is_empty, self.domain.ranges)):
            return None
        self._add_equations(differences)
        self._narrow_ranges(fixed_variables)
        if any(map(self.domain.is_empty, self.domain.ranges)):
            return None
        while self._eliminate_unknown():
            pass
        return self._create_gather()

    def _add_axis(self, axis: tirx.IterVar) -> None:
        start, stop = axis.dom.min, axis.dom.min + axis.dom.extent
        if self.domain.find_unknowns(stop) or self.domain.find_unknowns(start) or not is_speculatable(stop):
            # The range depends on other axes: iterate over its bounds, under a condition.
            starts, stops = self.domain.get_bounds(start), self.domain.get_bounds(Rewriter().rewrite(stop))
            if starts is None or stops is None:
                interval = f"from {format_expression(start)} to {format_expression(stop)}"
                raise NotDifferentiableError(f"cannot bound the reduce axis {axis.var.name}, {interval}")
            self.conditions = [axis.var >= start, axis.var < stop, *self.conditions]
            start, stop = starts[0], stops[1]
        self.domain.set_range(axis.var, start, stop)

    def _add_equations(self, differences: Sequence[Expr]) -> None:
        conditions = []
        for condition in (*self.conditions, *(tirx.EQ(d, const_like(0, d)) for d in differences)):
            if isinstance(condition, tirx.EQ) and is_index(condition.a) and self._is_solvable(condition):
                self.equations.append(Linear.parse(condition.a - condition.b, self._split_division))
            else:
                conditions.append(condition)
        self.conditions = list(map(self._division_rewriter.rewrite, conditions))

    def _is_solvable(self, equation: Expr) -> bool:
        """Solutions are evaluated ahead of the conditions, which may guard a read or a divisor."""
        divisors = [node.b for node in collect_nodes(equation) if isinstance(node, DIVISIONS)]
        return is_index_arithmetic(equation) and not any(map(self.domain.find_unknowns, divisors))

    def _get_division_result(self, atom: Expr) -> Linear | None:
        division = self._normalize_division(atom)
        is_division = isinstance(division, tirx.FloorDiv | tirx.FloorMod)
        return self.division_results.get(compute_atom_key(division)) if is_division else None

    def _normalize_division(self, atom: Expr) -> Expr:
        """Return a shift, a mask or a truncating division as the equivalent `//` or `%`, and any other atom as is."""
        if isinstance(atom, tirx.Div | tirx.Mod) and is_index_arithmetic(atom) and self.domain.can_prove(atom.a >= 0):
            return (tirx.FloorDiv if isinstance(atom, tirx.Div) else tirx.FloorMod)(atom.a, atom.b)
        if isinstance(atom, tirx.RShift | tirx.BitwiseAnd) and isinstance(atom.b, tirx.IntImm):
            operand = atom.b.value
            if isinstance(atom, tirx.RShift) and 0 < operand < 31:
                return tirx.FloorDiv(atom.a, const_like(1 << operand, atom))
            if isinstance(atom, tirx.BitwiseAnd) and 0 < operand < 2**30 and operand & (operand + 1) == 0:
                return tirx.FloorMod(atom.a, const_like(operand + 1, atom))
        return atom

    def _split_division(self, atom: Expr) -> Linear | None:
        """Add the quotient and the remainder of a division as unknowns, with the equation that defines them."""
        division = self._normalize_division(atom)
        if (
            self._get_division_result(atom)
            or not self.splits_divisions
            or not isinstance(division, tirx.FloorDiv | tirx.FloorMod)
        ):
            return self._get_division_result(atom)
        dividend, divisor = division.a, division.b
        if not self.domain.find_unknowns(dividend) or self.domain.find_unknowns(divisor) or not is_size(divisor):
            return None
        bounds = self.domain.get_bounds(dividend)
        if bounds is None:
            return None
        quotient, remainder = tirx.Var("g", division.ty), tirx.Var("m", division.ty)
        if not isinstance(divisor, tirx.IntImm) and self.domain.can_prove(
            tirx.And(bounds[0] >= 0, bounds[1] < divisor)
        ):
            results = Linear(), Linear.parse(dividend)
        else:
            self.domain.set_range(
                quotient, bounds[0] // _clamp_to_positive(divisor), bounds[1] // _clamp_to_positive(divisor) + 1
            )
            self.domain.set_range(remainder, const_like(0, divisor), divisor)
            results = Linear.parse(quotient), Linear.parse(remainder)
            self.equations.append(Linear.parse(dividend - quotient * divisor - remainder))
        for kind, result in zip((tirx.FloorDiv, tirx.FloorMod), results, strict=True):
            self.division_results[compute_atom_key(kind(dividend, divisor))] = result
        return self._get_division_result(atom)

    def _narrow_ranges(self, fixed_variables: set[tirx.Var]) -> None:
        """Narrow the range of each unknown that a condition compares with a constant, except `fixed_variables`."""
        for condition in self.conditions:
            margin = parse_margin(condition)
            if margin is None or len(margin.terms) != 1:
                continue
            ((var, factor),) = margin.terms.values()
            if isinstance(var, tirx.Var) and var in self.domain.ranges and var not in fixed_variables:
                start, stop = self.domain.ranges[var]
                if factor > 0:
                    start = tirx.max(start, const_like(-(margin.constant // factor), var))
                else:
                    stop = tirx.min(stop, const_like(margin.constant // -factor + 1, var))
                self.domain.set_range(var, start, stop)

    def _get_solution(self, atom: Expr) -> Linear | None:
        if isinstance(atom, tirx.Var) and atom in self.solutions:
            return self.solutions[atom].replace_atoms(self._get_solution)
        return None

    def _find_unknowns(self, equation: Linear) -> set[tirx.Var]:
        return {var for atom, _ in equation.terms.values() for var in self.domain.find_unknowns(atom)}

    def _eliminate_unknown(self) -> bool:
        """Solve the simplest solvable equation for one unknown. Return whether there was one."""
        self.equations.sort(key=lambda equation: len(self._find_unknowns(equation)))
        for index, equation in enumerate(self.equations):
            if solved := self._solve_equation(equation):
                var, value, self.equations[index] = solved
                self.solutions[var] = value
                self.equations = [
                    other.replace_atoms(self._get_solution).recombine_divisions()
                    if var in self._find_unknowns(other)
                    else other
                    for other in self.equations
                ]
                return True
        return False

    def _solve_equation(self, equation: Linear) -> tuple[tirx.Var, Linear, Linear] | None:
        """Return an unknown, its value, and the remaining equation."""
        unknown = equation.filter_terms(lambda atom: bool(self.domain.find_unknowns(atom)))
        pivots = self._find_pivots(unknown)
        sliding = [var for var in pivots if var in self.scatter.window_axes]
        if len(unknown.terms) > 1 and not sliding:
            for var in self.domain.ranges:
                if self.domain.get_extent(var) == 1 and var in self._find_unknowns(unknown):
                    return var, Linear.parse(self.domain.ranges[var][0]), equation
            if digit := self._solve_leading_digit(equation, unknown):
                return digit
        if not pivots:
            return None
        var = max(sliding or pivots, key=lambda var: (self.domain.get_extent(var), -abs(pivots[var])))
        factor = pivots[var]
        multiple = (Linear.parse(var) * factor - equation) * (1 if factor > 0 else -1)
        if abs(factor) > 1:
            self.requirements.append(tirx.EQ(remainder := (multiple % abs(factor)).to_expr(), const_like(0, remainder)))
        return var, multiple // abs(factor), Linear()

    def _find_pivots(self, unknown: Linear) -> dict[tirx.Var, int]:
        """Return the unknowns that appear only linearly, with their factors."""
        nonlinear = self._find_unknowns(unknown.filter_terms(lambda atom: not isinstance(atom, tirx.Var)))
        terms = unknown.terms.values()
        return {atom: factor for atom, factor in terms if isinstance(atom, tirx.Var) and atom not in nonlinear}

    def _solve_leading_digit(self, equation: Linear, unknown: Linear) -> tuple[tirx.Var, Linear, Linear] | None:
        """Solve `var * base + rest == total` by division, if `rest` spans less than `base`."""
        for atom, factor in unknown.terms.values():
            sign = 1 if factor > 0 else -1
            rest = (unknown - Linear.parse(atom) * factor) * sign
            atom_unknowns = self.domain.find_unknowns(atom)
            if len(atom_unknowns) != 1 or atom_unknowns[0] in self._find_unknowns(rest):
                continue
            base = _find_cofactor(atom, atom_unknowns[0])
            bounds = None if base is None else self.domain.get_bounds(rest.to_expr())
            if base is None or bounds is None or not is_size(base):
                continue
            base, minimum = base * abs(factor), Linear.parse(bounds[0])
            if self.domain.can_prove((rest - minimum).to_expr() < base) or self.domain.can_prove(
                bounds[1] - bounds[0] < base
            ):
                total = (unknown - equation) * sign - minimum
                divisor = _clamp_to_positive(base)
                return atom_unknowns[0], total // divisor, rest - minimum - total % divisor
        return None

    def _create_gather(self) -> Gather | None:
        ranges = []
        for var in self.solutions:
            value = Linear.parse(var, self._get_solution).recombine_divisions().to_expr()
            start, stop = self.domain.ranges[var]
            ranges += [value >= start, value < stop]
        taps = self._create_remaining_taps()

        divisibility = list(map(Rewriter(self._get_solution).rewrite, self.requirements))
        rewriter = Rewriter(
            self._get_solution, frozenset(compute_atom_key(requirement.a) for requirement in divisibility)
        )
        unsolved = [tirx.EQ(rest := equation.to_expr(), const_like(0, rest)) for equation in self.equations]
        conditions = divisibility + list(map(rewriter.rewrite, (*ranges, *self.conditions, *unsolved)))
        fingerprints = Fingerprints()
        required: dict[Hashable, Expr] = {}
        for condition in sorted(conditions, key=lambda condition: not is_speculatable(condition)):
            if is_index_arithmetic(condition):
                if self.domain.can_prove(condition):
                    continue
                if not collect_variables(condition) and self.domain.can_prove(negate_condition(condition)):
                    return None
            margin = parse_margin(condition)
            required.setdefault(fingerprints.compute(condition) if margin is None else margin.key, condition)
        value = self._division_rewriter.rewrite(self.scatter.value)
        return Gather(taps, list(required.values()), rewriter.rewrite(value), self.scatter.is_value_safe)

    def _create_remaining_taps(self) -> list[tirx.IterVar]:
        """Return a reduce axis from 0 for each unsolved unknown, and express the unknown in terms of it."""
        taps = []
        for var in [var for var in self.domain.ranges if var not in self.solutions]:
            start, stop = self.domain.ranges[var]
            tap = tirx.IterVar(ir.Range(const_like(0, var), stop - start), var.name, tirx.IterVar.CommReduce)
            self.domain.set_range(tap.var, tap.dom.min, tap.dom.extent)
            self.solutions[var] = Linear.parse(tap.var + start)
            taps.append(tap)
        return taps


def _clamp_to_positive(size: Expr) -> Expr:
    """Return a divisor that is safe for a symbolic `size` of 0, where the sum is empty."""
    return tirx.max(size, const_like(1, size))


def _find_cofactor(product: Expr, var: tirx.Var) -> Expr | None:
    """Return `c` if `product` is `var * c`, else None."""
    if isinstance(product, tirx.Cast):
        return _find_cofactor(product.value, var)
    if isinstance(product, tirx.Mul):
        for inner, other in ((product.a, product.b), (product.b, product.a)):
            if var not in set(collect_variables(other)) and (rest := _find_cofactor(inner, var)) is not None:
                return cast(rest, get_dtype(other)) * other
    return const_like(1, var) if product.same_as(var) else None
