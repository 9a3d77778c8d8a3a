"""`gradient`: traverses the stages from the output back to the inputs."""

from collections.abc import Iterator, Sequence

from tvm import sym, te, tirx

from tvmconv.schedules.ir.expressions import (
    Expr,
    TensorDict,
    UnsupportedExpressionError,
    collect_reads,
    collect_variables,
    get_operands,
)

from .adjoints import Adjoint, compute_read_adjoints
from .assembly import assemble_gradient, create_axes
from .expressions import NotDifferentiableError, format_expression, get_dtype, is_float
from .inversion import Gather, Scatter, invert_scatter
from .products import multiply_other_terms
from .stages import Stage, get_stage_kind
from .winners import select_winning_term


def gradient(
    output: te.Tensor, inputs: te.Tensor | Sequence[te.Tensor], head: te.Tensor | None = None
) -> list[te.Tensor]:
    """Differentiate `output` with respect to each of `inputs`, in reverse mode.

    `head` is the derivative of some function with respect to `output`, of shape `prefix + output.shape`. Each result
    has the shape `prefix + input.shape`. Without `head`, `prefix` is `output.shape` and the results are the Jacobians.
    """
    inputs = list(inputs) if isinstance(inputs, Sequence) else [inputs]
    for name, tensor in (("output", output), *(("each of inputs", tensor) for tensor in inputs)):
        _check_float_tensor(name, tensor)
    prefix = create_axes(output.shape if head is None else _get_prefix_shape(output, head), "p")
    dependents = _find_dependents(output, inputs)

    positions = TensorDict((tensor, create_axes(tensor.shape, "i")) for tensor in (*dependents, *inputs, output))
    gathers = TensorDict((tensor, []) for tensor in positions)
    gathers[output] = [_create_seed(output, head, prefix, positions[output])]
    gradients = TensorDict()

    def create_gradient(tensor: te.Tensor) -> te.Tensor:
        axes = [*prefix, *positions[tensor]]
        return assemble_gradient(gathers[tensor], axes, get_dtype(tensor), f"{tensor.op.name}_grad")

    for tensor, has_dependent_source in reversed(list(dependents.items())):
        if not gathers[tensor] or not has_dependent_source:
            continue
        axes = create_axes(tensor.shape, "o")
        if _is_same_tensor(tensor, output):
            seed = _create_seed(output, head, prefix, axes)
        else:
            gradients[tensor] = create_gradient(tensor)
            seed = Gather([], [], gradients[tensor](*(axis.var for axis in (*prefix, *axes))))
        try:
            for source, scatter in _create_scatters(tensor, axes, seed, dependents):
                gathers[source] += invert_scatter(scatter, positions[source], prefix)
        except UnsupportedExpressionError as error:
            raise NotDifferentiableError(f"cannot differentiate {tensor.name!r}: {error}") from error
    return [gradients[tensor] if tensor in gradients else create_gradient(tensor) for tensor in inputs]


def _is_same_tensor(first: te.Tensor, second: te.Tensor) -> bool:
    return first.op.same_as(second.op) and first.value_index == second.value_index


def _check_float_tensor(name: str, tensor: te.Tensor) -> None:
    if not isinstance(tensor, te.Tensor):
        raise TypeError(f"{name} must be a te.Tensor, not {type(tensor).__name__}")
    if not is_float(tensor):
        raise TypeError(f"{name} must have a float dtype, but {tensor.name!r} is {get_dtype(tensor)}")


def _get_prefix_shape(output: te.Tensor, head: te.Tensor) -> list[Expr]:
    _check_float_tensor("head", head)
    if get_dtype(head) != get_dtype(output):
        raise TypeError(f"head is {get_dtype(head)}, but must have the dtype of output, {get_dtype(output)}")
    shape, rank = list(head.shape), head.ndim - output.ndim
    can_prove = sym.Analyzer().can_prove
    if rank < 0 or not all(can_prove(a.equal(b)) for a, b in zip(shape[rank:], output.shape, strict=True)):
        raise ValueError(f"head has shape {shape}, but must end with the shape of output, {list(output.shape)}")
    return shape[:rank]


def _find_dependents(output: te.Tensor, inputs: Sequence[te.Tensor]) -> TensorDict:
    """Map each tensor on a path from `inputs` to `output`, in topological order, to whether it reads another one."""
    input_set = TensorDict((tensor, None) for tensor in inputs)
    dependents, sources = TensorDict(), TensorDict()
    pending = [(output, False)]
    while pending:
        tensor, is_expanded = pending.pop()
        if is_expanded:
            has_dependent_source = any(source in dependents for source in sources[tensor])
            if has_dependent_source or tensor in input_set:
                dependents[tensor] = has_dependent_source
        elif tensor not in sources:
            sources[tensor] = tensor.op.input_tensors
            pending += [(tensor, True), *((source, False) for source in sources[tensor])]
    return dependents


def _create_seed(
    output: te.Tensor, head: te.Tensor | None, prefix: Sequence[tirx.IterVar], axes: Sequence[tirx.IterVar]
) -> Gather:
    """Return the derivative with respect to the element of `output` at `axes`."""
    if head is not None:
        return Gather([], [], head(*(axis.var for axis in (*prefix, *axes))))
    diagonal = [tirx.EQ(row.var, column.var) for row, column in zip(prefix, axes, strict=True)]
    return Gather([], diagonal, tirx.const(1, get_dtype(output)))


def _create_scatters(
    tensor: te.Tensor, axes: Sequence[tirx.IterVar], seed: Gather, dependents: TensorDict
) -> Iterator[tuple[te.Tensor, Scatter]]:
    """Yield each of `dependents` that the stage of `tensor` reads, with a contribution to its gradient."""
    for stage, derivative in _linearize_reduction(tensor, [axis.var for axis in axes], seed.value):
        term_adjoint = Adjoint([*seed.conditions, *stage.conditions], derivative)
        for read, (conditions, value) in compute_read_adjoints(stage.term, term_adjoint, dependents):
            is_safe, window_axes = value.same_as(seed.value), _find_window_axes(stage, read)
            yield read.args[0], Scatter(axes, stage.taps, conditions, get_operands(read), value, is_safe, window_axes)


def _linearize_reduction(tensor: te.Tensor, indices: Sequence[Expr], g: Expr) -> Iterator[tuple[Stage, Expr]]:
    """Yield the terms of `tensor` at `indices`, with the derivative with respect to each. `g` is the element's."""
    kind = get_stage_kind(tensor)
    if not isinstance(tensor.op, te.ComputeOp):
        raise NotDifferentiableError(
            f"cannot differentiate {tensor.name!r}: it is a {type(tensor.op).__name__}, and only te.compute has rules"
        )
    if kind in ("max", "min"):
        yield select_winning_term(tensor, indices), g
        return
    stage = Stage.from_tensor(tensor, indices)
    if kind == "other" or (kind == "product" and stage.initial is not None):
        reducer = tensor.op.body[0].combiner
        result, identity = reducer.result[tensor.value_index], reducer.identity_element[tensor.value_index]
        initial = identity if stage.initial is None else stage.initial
        raise NotDifferentiableError(
            f"cannot differentiate {tensor.name!r}: it reduces {format_expression(stage.term)} by "
            f"{format_expression(result)} from {format_expression(initial)}, which is not a sum, product, max or min"
        )
    yield stage, g * multiply_other_terms(tensor, stage) if kind == "product" else g
    if stage.initial is not None:
        yield Stage("elementwise", indices, [], [], stage.initial), g


def _find_window_axes(stage: Stage, read: Expr) -> frozenset[tirx.Var]:
    """Return the output axes along which `read` slides a window over a batch of images.

    Their taps stay in the gradient's sum in every geometry, which makes it a window again. An axis that also indexes
    the weights, as a group's does, does not slide.
    """
    indices = get_operands(read)
    if not stage.taps or len(indices) != 4 or len(stage.indices) != 4 or not indices[0].same_as(stage.indices[0]):
        return frozenset()
    sliding = set(stage.indices)
    for other in collect_reads(stage.term):
        variables = set(collect_variables(other))
        if not _is_same_tensor(other.args[0], read.args[0]) and variables & set(stage.tap_indices):
            sliding -= variables
    return frozenset(sliding)
