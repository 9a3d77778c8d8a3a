"""Computes a stage inside the stages that read it, where that saves a pass over memory and repeats no arithmetic."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx

from ..ir.expressions import (
    Expr,
    TensorDict,
    collect_nodes,
    collect_reads,
    find_expression_index,
    get_operands,
    get_scalar_dtype,
    is_read,
    substitute,
    transform,
)
from ..ir.machine import get_register_dtype
from .accesses import are_extents_equal, split_element_count
from .stage import Stage

# Fusion stops at this size, which bounds the work for each operation.
MAX_STAGE_NODES = 256
_MAX_INLINED_READS = 16


def round_as_stored(value: Expr) -> Expr:
    """Return `value` with the rounding that storing it would apply, so that fusion does not change a result."""
    dtype = get_scalar_dtype(value)
    is_exact = get_register_dtype(dtype) == dtype or isinstance(value, tirx.Cast) or is_read(value)
    return value if is_exact else tirx.Cast(dtype, value)


def remove_unused_outputs(stages: Sequence[Stage], results: Sequence[Any], aliases: TensorDict) -> list[Stage]:
    """Keep only the outputs that are `results` or that another stage reads, and the stages that have any."""
    used, kept = TensorDict((tensor, None) for tensor in results), []
    for stage in reversed(stages):
        if pairs := [pair for pair in zip(stage.outputs, stage.values, strict=True) if pair[0] in used]:
            outputs, values = zip(*pairs, strict=True)
            kept.append(replace(stage, outputs=outputs, values=values))
            used.update((aliases.get(tensor, tensor), None) for tensor in kept[-1].inputs)
    return kept[::-1]


def inline_producers(stages: Sequence[Stage], stored: Sequence[Any]) -> list[Stage]:
    """Inline stages without a reduction into their readers. The tensors in `stored` are needed in memory anyway."""
    reader_counts = TensorDict((tensor, 1) for tensor in stored)
    for tensor in (tensor for stage in stages for tensor in stage.inputs):
        reader_counts[tensor] = reader_counts.get(tensor, 0) + 1
    producers, result = TensorDict(), []
    for stage in stages:
        if stage.pattern is None and any(tensor in producers for tensor in stage.inputs):
            stage = _inline_into(stage, _select_producers(stage, producers, reader_counts))
        if stage.reduction is None and len(stage.outputs) == 1:
            producers[stage.outputs[0]] = stage
        result.append(stage)
    return result


def _select_producers(stage: Stage, producers: TensorDict, reader_counts: TensorDict) -> TensorDict:
    reads = TensorDict()
    for read in collect_reads(stage.expressions):
        if read.args[0] in producers:
            reads.setdefault(read.args[0], []).append(read)
    extents = [*(axis.dom.extent for axis in stage.axes), *(stage.reduction.extents if stage.reduction else ())]
    selected, node_count = TensorDict(), len(collect_nodes(stage.expressions))
    for tensor, uses in reads.items():
        producer = producers[tensor]
        if len(uses) > _MAX_INLINED_READS:
            continue
        use_count = sum(find_expression_index(read, uses) == index for index, read in enumerate(uses))
        is_computed_once = reader_counts[tensor] == use_count == 1 and _fits_within(extents, tensor.shape)
        added_count = use_count * len(collect_nodes(producer.values))
        if (is_computed_once or _is_copy(producer)) and node_count + added_count <= MAX_STAGE_NODES:
            selected[tensor] = producer
            node_count += added_count
    return selected


def _is_copy(stage: Stage) -> bool:
    """Return whether `stage` only moves or converts elements."""
    nodes = collect_nodes(stage.values, into_reads=False)
    return all(is_read(node) or isinstance(node, tirx.Cast) or not get_operands(node) for node in nodes)


def _fits_within(extents: Sequence[Expr], shape: Sequence[Expr]) -> bool:
    """Return whether loops of `extents` have no more iterations than `shape` has elements."""
    (iterations, loop_symbols), (elements, shape_symbols) = split_element_count(extents), split_element_count(shape)
    return iterations <= elements and are_extents_equal(sorted(loop_symbols, key=str), sorted(shape_symbols, key=str))


def _inline_into(stage: Stage, producers: TensorDict) -> Stage:
    reads: list[Expr] = []
    values: list[Expr] = []

    def rewrite(node: Expr) -> Expr:
        if not is_read(node) or node.args[0] not in producers:
            return node
        if (index := find_expression_index(node, reads)) is None:
            producer, index = producers[node.args[0]], len(reads)
            coordinates = dict(zip((axis.var for axis in producer.axes), get_operands(node), strict=True))
            reads.append(node)
            values.append(round_as_stored(*substitute(producer.values, coordinates)))
        return values[index]

    if reduction := stage.reduction:
        reduction = replace(reduction, terms=tuple(transform(reduction.terms, rewrite)))
    return replace(stage, reduction=reduction, values=tuple(transform(stage.values, rewrite)))
