"""Maxima that propagate every NaN, in few instructions.

x86's maximum propagates a NaN from one operand only. The other operands are tested separately. One comparison tests
two of them, so a test is deferred until there is a pair.
"""

from typing import NamedTuple

from tvm import tirx

from ..ir.builder import Builder
from ..ir.expressions import Expr, get_lane_count, get_scalar_dtype
from ..ir.machine import Machine, get_item_size
from ..ir.vectors import broadcast, get_vector_dtype


class PartialMaximum(NamedTuple):
    value: Expr
    # The operands whose NaNs `value` may lack.
    untested: tuple[Expr, ...] = ()

    def combine(self, builder: Builder, machine: Machine, other: PartialMaximum) -> PartialMaximum:
        old, new = self.value, other.value
        if "float" not in get_scalar_dtype(old):
            return PartialMaximum(builder.bind_value(tirx.Max(old, new)))
        if get_scalar_dtype(old) in machine.nan_maxima:
            maximum = tirx.call_llvm_pure_intrin(old.ty.dtype, "llvm.maximum", old, new)
            return PartialMaximum(builder.bind_value(maximum))
        maximum = builder.bind_value(tirx.Select(tirx.GT(new, old), new, old))
        untested = (*self.untested, *other.untested, new)
        if len(untested) < 2:
            return PartialMaximum(maximum, untested)
        return PartialMaximum(builder.bind_value(PartialMaximum(maximum, untested[:2]).get_result()), untested[2:])

    def get_result(self) -> Expr:
        if not self.untested:
            return self.value
        lanes, bits = get_lane_count(self.value), f"int{8 * get_item_size(get_scalar_dtype(self.value))}"
        # A float with all bits set is a NaN.
        ones, zeros = (broadcast(tirx.const(constant, bits), lanes) for constant in (-1, 0))
        nan_mask = tirx.Select(tirx.Or(tirx.isnan(self.untested[0]), tirx.isnan(self.untested[-1])), ones, zeros)
        return tirx.reinterpret(
            self.value.ty.dtype, tirx.reinterpret(get_vector_dtype(bits, lanes), self.value) | nan_mask
        )
