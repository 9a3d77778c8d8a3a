"""The derivative of a product reduction."""

from functools import reduce

from tvm import te, tirx

from tvmconv.schedules.ir.expressions import Expr, collect_variables

from .conditions import guard_value
from .expressions import NotDifferentiableError, const_like, create_stage
from .sharing import bind_shared_nodes
from .stages import Stage

_product = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), name="product")


def multiply_other_terms(tensor: te.Tensor, stage: Stage) -> Expr:
    """Return the product of all terms of `stage` but the current one. Dividing by that term would fail at 0."""
    if {*stage.indices, *stage.tap_indices} & set(collect_variables([tap.dom.extent for tap in stage.taps])):
        raise NotDifferentiableError(f"cannot differentiate {tensor.name!r}, a product of a varying number of terms")

    def compute_element(*indices: Expr) -> Expr:
        product = Stage.from_tensor(tensor, indices[: tensor.ndim])
        offsets = zip(product.taps, indices[tensor.ndim :], strict=True)
        is_other = reduce(tirx.Or, (tirx.NE(tap.var - tap.dom.min, offset) for tap, offset in offsets))
        factor = guard_value([is_other, *product.conditions], product.term, const_like(1, product.term))
        return _product(bind_shared_nodes(factor), axis=product.taps)

    shape = [*tensor.shape, *(tap.dom.extent for tap in stage.taps)]
    others = create_stage(shape, compute_element, f"{tensor.op.name}_others")
    return others(*stage.indices, *(tap.var - tap.dom.min for tap in stage.taps))
