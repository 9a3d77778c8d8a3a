"""The workload that computes each input's cotangent. The rules are closed, so front ends differentiate to any order.

A convolution and its two gradients are the partial derivatives of one trilinear form, sum(conv(x, w) * dy). A linear
operator and its gradient are those of a bilinear form, and so are a max-pool's selection and gradient for a fixed
argmax. Each partial derivative omits one factor, for which the cotangent of its result substitutes. Any other
operator's rules are derived from its definition.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tvmconv.arguments import FLOAT_DTYPES
from tvmconv.workloads import Conv2d, MaxPool2d, MaxPool2dSelection, Workload, get_forward
from tvmconv.workloads.base import DerivedGradient


class Rule(NamedTuple):
    """`op` computes one input's cotangent. `sources` index the differentiated call's (*inputs, *outputs).

    The index of the first output refers to its cotangent: no rule reads that output itself.
    """

    op: Workload
    sources: tuple[int, ...]

    def select_arguments[Array](
        self, inputs: Sequence[Array], cotangent: Array, saved: Sequence[Array] = ()
    ) -> list[Array]:
        """Return the inputs of `op`. `saved` is a max-pool's second output. Values not in `sources` are ignored."""
        values = (*inputs, cotangent, *saved)
        return [values[source] for source in self.sources]


def _get_partial_derivatives(forward: Workload) -> dict[str, Workload]:
    """Return the partial derivatives of the multilinear form of `forward` by omitted factor, if it has one."""
    if isinstance(forward, Conv2d):
        if forward.bias or forward.activation:
            raise ValueError("differentiate the convolution separately from its bias and activation")
        return {"dy": forward, "x": forward.grad_input(), "w": forward.grad_filter()}
    if isinstance(forward, MaxPool2d):
        if len(forward.outputs) == 1:
            raise ValueError("to be differentiated, a max-pool needs return_workspace=True or return_indices=True")
        return {"dy": MaxPool2dSelection(forward), "x": forward.grad_input()}
    if forward.is_linear:
        return {f"d{forward.outputs[0].name}": forward, forward.inputs[0].name: forward.grad_input()}
    return {}


def _derive_rule(op: Workload, index: int) -> Rule | None:
    if op.inputs[index].dtype not in FLOAT_DTYPES:
        return None
    gradient = DerivedGradient(op, index)
    return Rule(gradient, (len(op.inputs), *gradient.saved_indices))


@functools.lru_cache(4096)
def get_cotangent_rules(op: Workload) -> tuple[Rule | None, ...]:
    """Return one rule for each of `op.inputs`, or None for an integer input such as a max-pool's indices."""
    forward = get_forward(op)
    partials = _get_partial_derivatives(forward)
    if not partials or op not in (forward, *partials.values()):
        return tuple(_derive_rule(op, index) for index in range(len(op.inputs)))
    # The factor that `op` omits: dy for y, and x for dx.
    result = op.outputs[0].name
    omitted = result.removeprefix("d") if result.removeprefix("d") in partials else f"d{result}"
    names = [*(operand.name for operand in op.inputs), omitted, *(operand.name for operand in op.outputs[1:])]
    return tuple(
        Rule(partial, tuple(names.index(operand.name) for operand in partial.inputs)) if partial else None
        for partial in (partials.get(operand.name) for operand in op.inputs)
    )
