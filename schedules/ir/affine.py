"""Integer vectors whose lanes differ by compile-time constants. Loads at such indices need no gather."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from .builder import Index, as_expr
from .expressions import Expr
from .integers import round_up_to_power_of_two
from .vectors import broadcast, create_constant_vector


@dataclass(frozen=True, eq=False)
class AffineVector:
    """Lane i is `base + offsets[i]`. `base` is a run-time multiple of `alignment`, or 0 with an `alignment` of 0."""

    base: Index
    # One int64 for each lane, or a single one for all lanes.
    offsets: Any
    alignment: int

    @staticmethod
    def from_index(index: Index, offsets: Any = 0, alignment: int = 1) -> AffineVector:
        offsets = np.asarray(offsets, np.int64)
        if isinstance(index, int):
            return AffineVector(0, offsets + index, 0)
        return AffineVector(index, offsets, alignment)

    @property
    def is_uniform(self) -> bool:
        return bool(np.all(self.offsets == self.first_offset))

    @property
    def first_offset(self) -> int:
        return int(np.ravel(self.offsets)[0])

    @property
    def first_lane(self) -> Index:
        return self.base + self.first_offset

    def add(self, other: AffineVector) -> AffineVector:
        alignment = math.gcd(self.alignment, other.alignment)
        return AffineVector(self.base + other.base, self.offsets + other.offsets, alignment)

    def scale(self, factor: int) -> AffineVector:
        return AffineVector(self.base * factor if factor else 0, self.offsets * factor, self.alignment * abs(factor))

    def to_expr(self, dtype: str) -> Expr:
        """Return a scalar if the lanes are equal, else a vector."""
        if self.is_uniform:
            return as_expr(self.first_lane).astype(dtype) if self.alignment else _to_constant(self.first_offset, dtype)
        constants = _to_constant(self.offsets, dtype)
        if not self.alignment:
            return constants
        return tirx.Add(broadcast(self.base.astype(dtype), constants.ty.dtype.lanes), constants)


def apply_affine(node: Expr, a: AffineVector, b: AffineVector) -> AffineVector | Expr | None:
    """Apply the binary operation of `node`. Return None unless the result is affine, or a simple condition."""
    if isinstance(node, tirx.Add | tirx.Sub):
        return a.add(b if isinstance(node, tirx.Add) else b.scale(-1))
    if isinstance(node, tirx.Mul):
        for factor, other in (a, b), (b, a):
            if not factor.alignment and factor.is_uniform:
                return other.scale(factor.first_offset)
        return AffineVector.from_index(a.first_lane * b.first_lane) if a.is_uniform and b.is_uniform else None
    if isinstance(node, tirx.FloorDiv | tirx.FloorMod) and not b.alignment and b.is_uniform and b.first_offset > 0:
        return _divide(a, b.first_offset)[isinstance(node, tirx.FloorMod)]
    if isinstance(node, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
        low, high = (a, b) if isinstance(node, tirx.LT | tirx.LE) else (b, a)
        margin = AffineVector.from_index(-isinstance(node, tirx.LE | tirx.GE))
        return _is_negative(low.add(high.scale(-1)).add(margin))
    return None


def _divide(value: AffineVector, divisor: int) -> tuple[AffineVector | None, AffineVector | None]:
    """Return the quotient and the remainder."""
    if value.alignment % divisor == 0:
        quotient = AffineVector(value.base // divisor, value.offsets // divisor, value.alignment // divisor)
        return quotient, AffineVector(0, value.offsets % divisor, 0)
    common = math.gcd(value.alignment, divisor)
    if (start := _find_aligned_block(value, common)) is None:
        return None, None
    return AffineVector.from_index(start // divisor), AffineVector(start % divisor, value.offsets % common, common)


def _is_negative(value: AffineVector) -> Expr | None:
    if not value.alignment:
        lanes = np.ravel(value.offsets < 0)
        return _to_constant(lanes[0] if np.all(lanes == lanes[0]) else lanes, "bool")
    start = _find_aligned_block(value, value.alignment)
    return None if start is None else start < 0


def _find_aligned_block(value: AffineVector, size: int) -> Index | None:
    """Return the multiple of `size` that starts a block of `size` with all lanes in it, if there is one."""
    block = value.first_offset // size
    return value.base + block * size if np.all(value.offsets // size == block) else None


def _to_constant(values: Any, dtype: str) -> Expr:
    lanes = np.ravel(values).astype(dtype)
    return create_constant_vector(tuple(np.resize(lanes, round_up_to_power_of_two(len(lanes))).tolist()), dtype)
