"""The keys that decide whether a tuning record applies: layer, template and partition into stages."""

import functools
import hashlib
import json
import math
from collections.abc import Hashable, Iterable
from dataclasses import fields, replace
from typing import Any, NamedTuple

from tvm import tirx

from tvmconv.schedules import Program, Scheduler
from tvmconv.workloads import Conv2d, Gradient, Workload, from_description, get_forward, get_tasks
from tvmconv.workloads.subgraph import Subgraph


def _is_built_in(workload_type: type) -> bool:
    return workload_type.__module__.startswith("tvmconv.")


BUILT_IN_TASKS = frozenset(name for name, task in get_tasks().items() if _is_built_in(task.workload_type))


class Layer(NamedTuple):
    """A workload without its batch size. The depthwise and grouped forms of a convolution are the same layer."""

    task: str
    keywords_json: str

    @staticmethod
    def from_workload(op: Workload) -> Layer:
        if isinstance(op, Conv2d):
            op = op.as_grouped()
        elif isinstance(op, Gradient) and isinstance(op.forward, Conv2d):
            op = replace(op, forward=op.forward.as_grouped())
        task, keywords = op.describe()
        # A user's subclass may inherit the task name of an operator whose definition it overrides.
        user_types = [cls for cls in (type(op), type(get_forward(op))) if not _is_built_in(cls)]
        if user_types and task in BUILT_IN_TASKS:
            task = f"{user_types[0].__name__}.{task}"
        return Layer(task, json.dumps(keywords, sort_keys=True))

    def create_workload(self, batch: int) -> Workload:
        """Raise `ValueError` or `TypeError` if the layer is invalid, or its operator is not defined."""
        return from_description(self.task, json.loads(self.keywords_json), batch)

    @property
    def is_network_stage(self) -> bool:
        return self.task == Subgraph.get_default_task()


class Family(NamedTuple):
    """Layers of one family differ only in their epilogues.

    `core` is the layer without its epilogue. `context` is None for a kernel. For a network's stage it holds what else
    decides the fastest config: the batch size, the operands that are packed at compile time, and their pitches.
    """

    core: Layer
    context: Hashable


@functools.lru_cache(4096)
def get_family(layer: Layer) -> Family:
    if layer.task not in BUILT_IN_TASKS:
        return Family(layer, None)
    op, context = layer.create_workload(1), None
    if isinstance(op, Subgraph):
        if (core := op.get_layer()) is None:
            return Family(Layer.from_workload(replace(op, pitches=())), op.pitches)
        operands = op.instructions[0][1][:2]  # A third operand is the bias.
        context = core.batch, *((index in op.constant_indices, dict(op.pitches).get(index)) for index in operands)
        op = core
    return Family(Layer.from_workload(replace(op, bias=False, activation=None) if type(op) is Conv2d else op), context)


def hash_template(scheduler: Scheduler[Any] | type[Scheduler[Any]]) -> str:
    """Return the `code_hash` field of a record: a digest of the template's name, revision and required knobs."""
    knob_names = sorted({knob.name for knob in fields(scheduler.knobs_type)}.difference(scheduler.optional_knobs))
    return _hash_json([scheduler.template, scheduler.revision, knob_names])


def hash_partition(program: Program) -> str:
    """Return a digest of the stages of `program`: their order, output sizes and reduction sizes.

    It uses sizes, not shapes, because the depthwise and grouped forms of a filter differ in shape.
    """
    stages = [
        [
            [(_multiply_constant_extents(tensor.shape), str(tensor.dtype)) for tensor in stage.outputs],
            stage.reduction and _multiply_constant_extents(stage.reduction.extents),
        ]
        for stage in program.stages
    ]
    return _hash_json([program.primary_index, stages])


def _multiply_constant_extents(extents: Iterable[Any]) -> int:
    return math.prod(int(extent) for extent in extents if isinstance(extent, int | tirx.IntImm))


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
