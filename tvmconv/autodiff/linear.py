"""Index expressions as sums of multiples of atoms. Nothing here depends on a variable's range."""

import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from tvm import tirx

from tvmconv.schedules.ir.expressions import (
    INEQUALITIES,
    Expr,
    collect_nodes,
    get_node_id,
    get_operands,
    is_read,
    replace_operands,
)

from .expressions import Fingerprints, cast, get_dtype, has_read, is_index

# Returns the replacement for an atom, or None to keep it.
type AtomReplacer = Callable[[Expr], Linear | None]

_FOLDING_CONSTRUCTORS = {tirx.Mul: operator.mul, tirx.FloorDiv: tirx.floordiv, tirx.FloorMod: tirx.floormod}


@dataclass(frozen=True)
class Linear:
    """A constant plus integer multiples of atoms: variables, and any subexpression that is not linear."""

    terms: Mapping[Hashable, tuple[Expr, int]] = field(default_factory=dict)
    constant: int = 0

    @staticmethod
    def parse(index: Expr, replace_atom: AtomReplacer | None = None) -> Linear:
        return Rewriter(replace_atom).parse(index)

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        terms = dict(self.terms)
        for key, (atom, factor) in other.terms.items():
            terms[key] = (atom, factor + terms.get(key, (atom, 0))[1])
        return Linear({key: term for key, term in terms.items() if term[1]}, self.constant + other.constant)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def __mul__(self, scale: int) -> Linear:
        terms = {key: (atom, factor * scale) for key, (atom, factor) in self.terms.items() if scale}
        return Linear(terms, self.constant * scale)

    def __floordiv__(self, divisor: Expr | int) -> Linear:
        return Linear.parse(tirx.floordiv(self.to_expr(), divisor))

    def __mod__(self, divisor: Expr | int) -> Linear:
        return Linear.parse(tirx.floormod(self.to_expr(), divisor))

    @property
    def key(self) -> Hashable:
        return frozenset((key, factor) for key, (_, factor) in self.terms.items()), self.constant

    def filter_terms(self, predicate: Callable[[Expr], bool]) -> Linear:
        """Return the terms whose atoms satisfy `predicate`, without the constant."""
        return Linear({key: term for key, term in self.terms.items() if predicate(term[0])})

    def replace_atoms(self, replace_atom: AtomReplacer) -> Linear:
        terms = (Linear.parse(atom, replace_atom) * factor for atom, factor in self.terms.values())
        return sum(terms, Linear({}, self.constant))

    def recombine_divisions(self, zero_keys: frozenset[Hashable] = frozenset()) -> Linear:
        """Turn `e // c * c + e % c` into `e`. A remainder whose key is in `zero_keys` may be absent."""
        for key, (atom, factor) in self.terms.items():
            if not (isinstance(atom, tirx.FloorDiv) and isinstance(atom.b, tirx.IntImm)) or factor % atom.b.value:
                continue
            scale, remainder_key = factor // atom.b.value, compute_atom_key(tirx.FloorMod(atom.a, atom.b))
            if remainder_key in self.terms and self.terms[remainder_key][1] == scale:
                used_keys = {key, remainder_key}
            elif remainder_key in zero_keys:
                used_keys = {key}
            else:
                continue
            rest = Linear({other: term for other, term in self.terms.items() if other not in used_keys}, self.constant)
            return (rest + Linear.parse(atom.a) * scale).recombine_divisions(zero_keys)
        return self

    def to_expr(self, min_dtype: str = "int32") -> Expr:
        constants = [self.constant, *(factor for _, factor in self.terms.values())]
        dtypes = [min_dtype, *(get_dtype(atom) for atom, _ in self.terms.values())]
        dtype = "int64" if "int64" in dtypes or max(map(abs, constants)) >= 2**31 else "int32"
        result = tirx.const(0, dtype)
        for atom, factor in self.terms.values():
            if factor > 0:
                result += cast(atom, dtype) * tirx.const(factor, dtype)
        result += tirx.const(max(self.constant, 0), dtype)
        for atom, factor in self.terms.values():
            if factor < 0:
                result -= cast(atom, dtype) * tirx.const(-factor, dtype)
        return result - tirx.const(max(-self.constant, 0), dtype)


class Rewriter:
    """Collects the terms of each index in an expression, and offers each atom to `replace_atom`, the innermost first.

    The results are cached by node, so subexpressions stay shared, also between calls. `zero_keys` are the keys of
    remainders that are known to be 0.
    """

    def __init__(self, replace_atom: AtomReplacer | None = None, zero_keys: frozenset[Hashable] = frozenset()) -> None:
        self._replace_atom, self._zero_keys, self._fingerprints = replace_atom, zero_keys, Fingerprints()
        # A `Linear` for an index, and an expression for any other node. Each entry keeps its node alive.
        self._results: dict[int, tuple[Expr, Linear | Expr]] = {}

    def parse(self, index: Expr) -> Linear:
        self._visit_nodes(index)
        return self._get_linear(index)

    def rewrite(self, expr: Expr) -> Expr:
        self._visit_nodes(expr)
        return self._get_expr(expr)

    def _visit_nodes(self, expr: Expr) -> None:
        for node in collect_nodes(expr, get_children=self._get_pending_operands):
            if get_node_id(node) not in self._results:
                result = self._parse_node(node) if is_index(node) else self._rewrite_operands(node)
                self._results[get_node_id(node)] = node, result

    def _get_pending_operands(self, node: Expr) -> list[Expr]:
        return [] if get_node_id(node) in self._results else get_operands(node)

    def _get_linear(self, node: Expr) -> Linear:
        result = self._results[get_node_id(node)][1]
        return result if isinstance(result, Linear) else self._create_atom(result)

    def _get_expr(self, node: Expr) -> Expr:
        result = self._results[get_node_id(node)][1]
        return cast(self._build_index(node), get_dtype(node)) if isinstance(result, Linear) else result

    def _build_index(self, node: Expr) -> Expr:
        return self._get_linear(node).recombine_divisions(self._zero_keys).to_expr(get_dtype(node))

    def _parse_node(self, node: Expr) -> Linear:
        if isinstance(node, tirx.Cast) and is_index(node.value) and not has_read(node):
            return self._get_linear(node.value)
        if not isinstance(node, tirx.Add | tirx.Sub | tirx.Mul | tirx.FloorDiv | tirx.FloorMod):
            return self._create_atom(self._rewrite_operands(node))
        a, b = self._get_linear(node.a), self._get_linear(node.b)
        if isinstance(node, tirx.Add | tirx.Sub):
            return a + b if isinstance(node, tirx.Add) else a - b
        if isinstance(node, tirx.Mul) and not (a.terms and b.terms):
            return a * b.constant if a.terms else b * a.constant
        atom = _FOLDING_CONSTRUCTORS[type(node)](a.to_expr(get_dtype(node)), b.to_expr(get_dtype(node)))
        if type(atom) is not type(node):
            return Linear.parse(atom)
        return self._create_atom(atom, None if isinstance(node, tirx.Mul) else _get_division_key(atom, a, b))

    def _create_atom(self, atom: Expr, key: Hashable = None) -> Linear:
        if isinstance(atom, tirx.IntImm):
            return Linear({}, atom.value)
        if self._replace_atom and (replacement := self._replace_atom(atom)) is not None:
            return replacement
        return Linear({key or _get_leaf_key(atom, self._fingerprints): (atom, 1)})

    def _rewrite_operands(self, node: Expr) -> Expr:
        # The index of a read may become wider: narrowing it again could overflow.
        operands = list(map(self._build_index if is_read(node) else self._get_expr, get_operands(node)))
        return cast(operands[0], get_dtype(node)) if isinstance(node, tirx.Cast) else replace_operands(node, operands)


def compute_atom_key(atom: Expr) -> Hashable:
    """Return a fingerprint that ignores the integer dtype and the order of the terms under `//` and `%`."""
    if isinstance(atom, tirx.FloorDiv | tirx.FloorMod) and is_index(atom):
        return _get_division_key(atom, Linear.parse(atom.a), Linear.parse(atom.b))
    return _get_leaf_key(atom, Fingerprints())


def _get_division_key(division: Expr, dividend: Linear, divisor: Linear) -> Hashable:
    return type(division).__name__, dividend.key, divisor.key


def _get_leaf_key(atom: Expr, fingerprints: Fingerprints) -> Hashable:
    return get_node_id(atom) if isinstance(atom, tirx.Var) else fingerprints.compute(atom)


def parse_margin(condition: Expr) -> Linear | None:
    """Return what an inequality of indices requires to be at least 0, or None for any other `condition`."""
    if not (isinstance(condition, INEQUALITIES) and is_index(condition.a)):
        return None
    difference = Linear.parse(condition.a) - Linear.parse(condition.b)
    margin = difference if isinstance(condition, tirx.GT | tirx.GE) else difference * -1
    return margin - int(isinstance(condition, tirx.LT | tirx.GT))
