"""Index expressions in a canonical quasi-affine form. Two indices with equal forms are equal at every point."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from ..ir.builder import Index
from ..ir.expressions import Expr, collect_nodes, get_node_id, get_operands, get_scalar_dtype


class MismatchError(Exception):
    """A precondition of a pattern is false, or cannot be proved."""


def require(condition: Any) -> None:
    if not condition:
        raise MismatchError


class Quotient(NamedTuple):
    """`dividend // divisor`, where `dividend` is linear and its coefficients and constant are below `divisor`."""

    dividend: IndexForm
    divisor: int


@dataclass(frozen=True)
class IndexForm:
    """`constant` plus multiples of atoms. An atom is a `Quotient`, or the node id of a variable."""

    terms: frozenset[tuple[int | Quotient, int]] = frozenset()
    constant: int = 0

    @staticmethod
    def from_variable(variable: Expr | None) -> IndexForm:
        """None is a variable that is always 0."""
        return IndexForm() if variable is None else IndexForm(frozenset({(get_node_id(variable), 1)}))

    @property
    def is_linear(self) -> bool:
        return not any(isinstance(atom, Quotient) for atom, _ in self.terms)

    def get_coefficient(self, variable: Expr | None) -> int:
        return 0 if variable is None else dict(self.terms).get(get_node_id(variable), 0)

    def __add__(self, other: IndexForm | int) -> IndexForm:
        if isinstance(other, int):
            return IndexForm(self.terms, self.constant + other)
        coefficients = Counter(dict(self.terms))
        coefficients.update(dict(other.terms))
        return IndexForm(frozenset(term for term in coefficients.items() if term[1]), self.constant + other.constant)

    def __sub__(self, other: IndexForm | int) -> IndexForm:
        return self + other * -1

    def __mul__(self, scale: int) -> IndexForm:
        terms = frozenset((atom, coefficient * scale) for atom, coefficient in self.terms if scale)
        return IndexForm(terms, self.constant * scale)

    def __floordiv__(self, divisor: int) -> IndexForm:
        require(divisor > 0)
        terms = frozenset((atom, coefficient // divisor) for atom, coefficient in self.terms if coefficient // divisor)
        whole = IndexForm(terms, self.constant // divisor)
        remainder = self - whole * divisor
        require(remainder.is_linear)
        return whole + IndexForm(frozenset({(Quotient(remainder, divisor), 1)})) if remainder.terms else whole

    def __mod__(self, divisor: int) -> IndexForm:
        return self - self // divisor * divisor

    def to_fraction(self) -> tuple[IndexForm, int]:
        """Return a linear form and a divisor whose floored quotient is this form."""
        for atom, coefficient in self.terms:
            if isinstance(atom, Quotient):
                rest = IndexForm(self.terms - {(atom, coefficient)}, self.constant)
                require(rest.is_linear and abs(coefficient) == 1)
                # -(a // d) == (d - 1 - a) // d
                dividend = atom.dividend if coefficient > 0 else atom.dividend * -1 + (atom.divisor - 1)
                return rest * atom.divisor + dividend, atom.divisor
        return self, 1


@dataclass(frozen=True)
class IndexSpace:
    """Variables that each run from 0 to an extent, by node id. `bindings` replaces some with forms of the others."""

    extents: Mapping[int, Index]
    bindings: Mapping[int, IndexForm] = field(default_factory=dict)

    def split_variable(self, variable: Expr, inner_extent: int) -> tuple[IndexSpace, Expr, Expr]:
        """Return a space in which `variable == outer * inner_extent + inner`, and the variables `outer` and `inner`."""
        outer, inner = tirx.Var("outer", "int64"), tirx.Var("inner", "int64")
        extents = {get_node_id(outer): self.get_extent(variable) // inner_extent, get_node_id(inner): inner_extent}
        binding = IndexForm.from_variable(outer) * inner_extent + IndexForm.from_variable(inner)
        return IndexSpace({**self.extents, **extents}, {**self.bindings, get_node_id(variable): binding}), outer, inner

    def get_extent(self, variable: Expr | None) -> int:
        extent = 1 if variable is None else self.extents[get_node_id(variable)]
        require(isinstance(extent, int))
        return extent

    def collect_varying(self, expr: Expr) -> set[Expr]:
        """Return the variables of `expr`, except those that are always 0."""
        variables = (node for node in collect_nodes(expr) if isinstance(node, tirx.Var))
        return {variable for variable in variables if not self._is_zero(get_node_id(variable))}

    def parse(self, index: Expr) -> IndexForm:
        """Return the form of `index` as it is written. A cast must preserve every value of its operand."""
        forms: dict[int, IndexForm] = {}
        for node in collect_nodes(index):
            require(isinstance(node, _PARSED_NODES) and get_scalar_dtype(node) in ("int32", "int64"))
            forms[get_node_id(node)] = self._parse_node(node, *(forms[get_node_id(x)] for x in get_operands(node)))
        return forms[get_node_id(index)]

    def _parse_node(self, node: Expr, *operands: IndexForm) -> IndexForm:
        if not operands:
            return IndexForm.from_variable(node) if isinstance(node, tirx.Var) else IndexForm(constant=node.value)
        if isinstance(node, tirx.Cast):
            if (get_scalar_dtype(node.value), get_scalar_dtype(node)) == ("int64", "int32"):
                require(self.is_within(operands[0], np.iinfo(np.int32).min, np.iinfo(np.int32).max + 1))
            return operands[0]
        a, b = operands
        if isinstance(node, tirx.Add | tirx.Sub):
            return a + b if isinstance(node, tirx.Add) else a - b
        if isinstance(node, tirx.Mul) and not a.terms:
            return b * a.constant
        require(not b.terms)
        if isinstance(node, tirx.Mul):
            return a * b.constant
        return a // b.constant if isinstance(node, tirx.FloorDiv) else a % b.constant

    def simplify(self, form: IndexForm) -> IndexForm:
        """Apply the bindings, and remove the variables and quotients that the extents make constant."""
        result = replace(form, terms=frozenset())
        for atom, coefficient in form.terms:
            if isinstance(atom, Quotient):
                divided = self.simplify(atom.dividend) // atom.divisor
                terms = frozenset(term for term in divided.terms if self._get_maximum(term[0]))
                result += replace(divided, terms=terms) * coefficient
            elif atom in self.bindings:
                result += self.simplify(self.bindings[atom]) * coefficient
            elif not self._is_zero(atom):
                result += IndexForm(frozenset({(atom, coefficient)}))
        return result

    def are_equal(self, first: IndexForm, second: IndexForm) -> bool:
        return self.simplify(first - second) == IndexForm()

    def get_bounds(self, form: IndexForm) -> tuple[int, int]:
        """Return an inclusive lower and upper bound of `form`, which are exact if it is linear."""
        form = self.simplify(form)
        spans = [coefficient * self._get_maximum(atom) for atom, coefficient in form.terms]
        return form.constant + sum(min(span, 0) for span in spans), form.constant + sum(max(span, 0) for span in spans)

    def is_within(self, form: IndexForm, start: int, stop: int) -> bool:
        low, high = self.get_bounds(form)
        return start <= low and high < stop

    def parse_margin(self, condition: Expr) -> IndexForm:
        """Return a linear form that is at least 0 exactly where the inequality `condition` holds."""
        require(isinstance(condition, tirx.LT | tirx.LE | tirx.GT | tirx.GE))
        difference = self.parse(condition.a) - self.parse(condition.b)
        margin = difference if isinstance(condition, tirx.GT | tirx.GE) else difference * -1
        margin -= int(isinstance(condition, tirx.LT | tirx.GT))
        return self.simplify((self.simplify(margin) if self.bindings else margin).to_fraction()[0])

    def can_prove(self, condition: Expr) -> bool:
        """Return whether `condition` is known to hold at every point."""
        if isinstance(condition, tirx.IntImm):
            return bool(condition.value)
        try:
            if isinstance(condition, tirx.EQ):
                return self.are_equal(self.parse(condition.a), self.parse(condition.b))
            return self.get_bounds(self.parse_margin(condition))[0] >= 0
        except MismatchError:
            return False

    def _is_zero(self, variable_id: int) -> bool:
        return isinstance(extent := self.extents.get(variable_id), int) and extent == 1

    def _get_maximum(self, atom: int | Quotient) -> int:
        """The minimum of every atom is 0."""
        if isinstance(atom, Quotient):
            dividend = atom.dividend
            return (dividend.constant + sum(c * self._get_maximum(term) for term, c in dividend.terms)) // atom.divisor
        if not isinstance(extent := self.extents.get(atom), int):
            raise MismatchError
        return extent - 1


_PARSED_NODES = tirx.Var | tirx.IntImm | tirx.Cast | tirx.Add | tirx.Sub | tirx.Mul | tirx.FloorDiv | tirx.FloorMod
