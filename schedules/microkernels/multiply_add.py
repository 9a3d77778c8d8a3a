"""The multiply-add microkernel: adds products of vectors from two views to accumulators in registers."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import tirx

from ..ir.builder import Builder, View
from ..ir.expressions import Expr
from ..ir.machine import Machine, get_register_dtype
from ..ir.vector_loader import Offsets, VectorLoader, get_register_key
from .accumulators import Accumulators, cast_lanes


class Operand(NamedTuple):
    """The arguments of `VectorLoader.load_vector` for one vector."""

    offsets: Offsets
    anchor: int | None = None


@dataclass(frozen=True, slots=True)
class Term:
    """`accumulators[accumulator] += left * right`. A lane whose offset is None contributes zero."""

    accumulator: int
    left: Operand
    right: Operand


class MultiplyAdder:
    """Emits `terms`, all at once or in groups. The factors have their views' dtypes, and are converted to `dtype`."""

    def __init__(
        self, builder: Builder, machine: Machine, left: View, right: View, terms: Sequence[Term], dtype: str
    ) -> None:
        self._builder, self._machine, self._dtype = builder, machine, dtype
        self._loaders = (
            VectorLoader(builder, machine, left, (term.left.offsets for term in terms)),
            VectorLoader(builder, machine, right, (term.right.offsets for term in terms)),
        )
        self._zeros = [tirx.const(0, get_register_dtype(view.dtype)) for view in (left, right)]

    def emit_group[T: Term](
        self, accumulators: Accumulators, terms: Sequence[T], orders: Sequence[Callable[[T], Any]] = ()
    ) -> None:
        """Emit `terms`, which share their loads with each other but not with other groups.

        They are sorted by the key in `orders` that keeps the fewest factors in registers at once.
        """
        ordered = min((sorted(terms, key=order) for order in orders), key=self._count_live_factors, default=terms)
        if self._machine.needs_static_schedule:
            for batch in self._iterate_batches(accumulators, ordered):
                self._emit_batch(accumulators, batch)
        else:
            for term in ordered:
                accumulators.add_term(term.accumulator, tirx.Mul(*self._load_factors(term)))
        for loader in self._loaders:
            loader.clear_cache()
        self._builder.emit_fence()

    def _iterate_batches(self, accumulators: Accumulators, terms: Sequence[Term]) -> Iterator[list[Term]]:
        """Yield the longest runs of `terms` that fit the registers. The caller emits each before it takes the next."""
        keys = [self._get_factor_keys(term) for term in terms]
        last_uses = {key: index for index, pair in enumerate(keys) for key in pair}
        temporaries = max(
            loader.count_temporary_registers(*operand)
            for term in terms
            for loader, operand in zip(self._loaders, (term.left, term.right), strict=True)
        )
        batch: list[Term] = []
        factors: set[Hashable] = set()
        live_accumulators = accumulators.get_live_indices()
        for index, term in enumerate(terms):
            count = len(factors.union(keys[index])) + len(live_accumulators | {term.accumulator})
            is_growing = count > len(factors) + len(live_accumulators)
            if batch and is_growing and count + temporaries >= self._machine.registers:
                yield batch
                batch, live_accumulators = [], accumulators.get_live_indices()
                factors = {key for key in factors if last_uses[key] >= index}
            batch.append(term)
            factors.update(keys[index])
            live_accumulators.add(term.accumulator)
        yield batch

    def _emit_batch(self, accumulators: Accumulators, terms: Sequence[Term]) -> None:
        """Emit the loads, then the multiply-adds, then the stores, so that few instructions wait for an operand."""
        ordered = _interleave_accumulators(terms)
        sides = [dict.fromkeys(term.left for term in ordered), dict.fromkeys(term.right for term in ordered)]
        for loader, zero, operands in zip(self._loaders, self._zeros, sides, strict=True):
            # Sparse lanes take more registers before their shuffles than after them.
            is_dense = _count_source_vectors(operands) <= len(operands)
            for offsets, anchor in operands:
                (loader.preload_vector if is_dense else loader.load_vector)(offsets, zero, anchor)
        self._builder.emit_fence()
        factors = [self._load_factors(term) for term in ordered]
        for side, operands in enumerate(sides):
            for operand in operands:
                # A broadcast is a part of the multiply-add.
                if len(set(operand.offsets)) > 1:
                    self._builder.pin_value(self._load_factor(side, operand))
        with accumulators.defer_completion():
            for term, pair in zip(ordered, factors, strict=True):
                accumulators.add_term(term.accumulator, tirx.Mul(*pair))

    def _load_factors(self, term: Term) -> tuple[Expr, Expr]:
        return self._load_factor(0, term.left), self._load_factor(1, term.right)

    def _load_factor(self, side: int, operand: Operand) -> Expr:
        value = self._loaders[side].load_vector(operand.offsets, self._zeros[side], operand.anchor)
        return cast_lanes(value, self._dtype)

    def _get_factor_keys(self, term: Term) -> list[Hashable]:
        """Return a key for the register of each factor."""
        return [
            (side, offsets if anchor is None else get_register_key(self._machine, offsets, anchor))
            for side, (offsets, anchor) in enumerate((term.left, term.right))
        ]

    def _count_live_factors(self, terms: Sequence[Term]) -> int:
        """Return the maximum number of factors between their first use and their last."""
        lifetimes: dict[Hashable, list[int]] = {}
        for time, term in enumerate(terms):
            for key in self._get_factor_keys(term):
                lifetimes.setdefault(key, [time, time])[1] = time
        changes = [0] * (len(terms) + 1)
        for first, last in lifetimes.values():
            changes[first] += 1
            changes[last + 1] -= 1
        return max(itertools.accumulate(changes))


def _count_source_vectors(operands: Iterable[Operand]) -> int:
    """Return the number of aligned vectors that contain the lanes of `operands`."""
    return len({offset // len(offsets) for offsets, _ in operands for offset in offsets if offset is not None})


def _interleave_accumulators(terms: Sequence[Term]) -> list[Term]:
    """Space the terms of each accumulator evenly. They keep their order, so the sums round as before."""
    totals, seen = Counter(term.accumulator for term in terms), Counter[int]()
    times = []
    for term in terms:
        times.append((seen[term.accumulator] + 0.5) / totals[term.accumulator])
        seen[term.accumulator] += 1
    return [terms[index] for index in sorted(range(len(terms)), key=times.__getitem__)]
