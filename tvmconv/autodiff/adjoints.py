"""Reverse-mode differentiation of one scalar expression with respect to its reads. Each node is visited once."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from tvm import te, tirx

from tvmconv.schedules.ir.expressions import Expr, collect_nodes, get_node_id, get_operands, is_read

from .conditions import guard_value, join_conditions, split_conjunction
from .expressions import Fingerprints, NotDifferentiableError, const_like, format_expression, is_float
from .rules import Where, get_rule

# Index inversion can use separate conditions, but not merged ones. These limits keep the total size linear.
_MAX_ADJOINTS_PER_NODE = 4
_MAX_CONDITION_COUNT = 32


class Adjoint(NamedTuple):
    """One term of the derivative with respect to a node: `value` where all `conditions` hold."""

    conditions: Sequence[Expr]
    value: Expr


def compute_read_adjoints(expr: Expr, seed: Adjoint, tensors: Container[te.Tensor]) -> Iterator[tuple[Expr, Adjoint]]:
    """Yield each distinct read of `tensors` in `expr` with the terms of its derivative. `seed` is that of `expr`."""
    nodes, fingerprints = collect_nodes(expr), Fingerprints()
    dependent_ids: set[int] = set()
    for node in nodes:
        has_dependent_operand = not dependent_ids.isdisjoint(map(get_node_id, get_operands(node)))
        if is_float(node) and (node.args[0] in tensors if is_read(node) else has_dependent_operand):
            dependent_ids.add(get_node_id(node))

    def get_key(node: Expr) -> Hashable:
        return fingerprints.compute(node) if is_read(node) else get_node_id(node)

    adjoints: dict[Hashable, list[Adjoint]] = defaultdict(list, {get_key(expr): [seed]})
    nodes = [node for node in nodes if get_node_id(node) in dependent_ids]
    for node in itertools.filterfalse(is_read, reversed(nodes)):
        for adjoint in _merge_adjoints(adjoints.pop(get_key(node), []), fingerprints):
            for operand, term in _apply_rule(node, adjoint):
                adjoints[get_key(operand)].append(term)
    for read in filter(is_read, nodes):
        for adjoint in _merge_adjoints(adjoints.pop(get_key(read), []), fingerprints):
            yield read, adjoint


def _apply_rule(node: Expr, adjoint: Adjoint) -> Iterator[tuple[Expr, Adjoint]]:
    if (rule := get_rule(node)) is None:
        raise NotDifferentiableError(f"cannot differentiate {format_expression(node)}: there is no rule for it")
    operands = get_operands(node)
    for operand, derivative in zip(operands, rule(adjoint.value, *operands), strict=True):
        if isinstance(derivative, Where):
            conditions = [*adjoint.conditions, *split_conjunction(derivative.condition)]
            if len(conditions) > _MAX_CONDITION_COUNT:
                conditions[_MAX_CONDITION_COUNT // 2 :] = [join_conditions(conditions[_MAX_CONDITION_COUNT // 2 :])]
            yield operand, Adjoint(conditions, derivative.value)
        elif derivative is not None:
            yield operand, Adjoint(adjoint.conditions, derivative)


def _merge_adjoints(adjoints: Sequence[Adjoint], fingerprints: Fingerprints) -> list[Adjoint]:
    """Add the terms that have equal conditions. If too many remain, move their other conditions into one value."""
    if len(adjoints) <= 1:
        return list(adjoints)
    sums: dict[tuple[bytes, ...], Adjoint] = {}
    for conditions, value in adjoints:
        key = tuple(map(fingerprints.compute, conditions))
        sums[key] = Adjoint(conditions, sums[key].value + value if key in sums else value)
    if len(sums) <= _MAX_ADJOINTS_PER_NODE:
        return list(sums.values())
    common_count = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, zip(*sums, strict=False))))
    guards = [join_conditions(conditions[common_count:]) for conditions, _ in sums.values()]
    terms = [
        guard_value([guard], value, const_like(0, value))
        for guard, (_, value) in zip(guards, sums.values(), strict=True)
    ]
    # Where no term counts, the node must contribute exactly 0, even if its own derivative is NaN.
    conditions = [*adjoints[0].conditions[:common_count], reduce(tirx.any, guards)]
    return [Adjoint(conditions, reduce(operator.add, terms))]
