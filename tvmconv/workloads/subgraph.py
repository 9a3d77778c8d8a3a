"""The workload of one stage of a network: a few primitives that compile to one kernel."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

from tvm import tirx

from tvmconv.arguments import Shape
from tvmconv.schedules import Machine, Program, Relaxation
from tvmconv.workloads.base import Operand, Tensors, Workload
from tvmconv.workloads.primitives import LAYER_FACTORIES, PRIMITIVES

# A primitive's name, the indices of its operands, and its attributes as sorted (name, value) pairs.
type Instruction = tuple[str, tuple[int, ...], tuple[tuple[str, Any], ...]]


@dataclass(frozen=True)
class Subgraph(Workload):
    """Values are numbered: first `operands`, each a (shape, dtype, is_constant), then one for each of `instructions`.

    The instruction "scalar" is a literal, with the attributes `dtype` and `text`. `pitches` has (argument index, pitch)
    for each input or output with gaps between its rows. All shapes are fixed, so `input_shape` only holds the batch of
    1 under which tuning records are stored. The fields are part of the tuning log's format.
    """

    operands: tuple[tuple[Shape, str, bool], ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    pitches: tuple[tuple[int, int], ...] = ()
    input_shape: Shape = (1,)

    gradient_methods = MappingProxyType({})

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return tuple(Operand(f"x{n}", shape, dtype, batched=False) for n, (shape, dtype, _) in enumerate(self.operands))

    @property
    def constant_indices(self) -> tuple[int, ...]:
        return tuple(index for index, (*_, is_constant) in enumerate(self.operands) if is_constant)

    @property
    def batch(self) -> int:
        return 1

    def with_batch(self, batch: int) -> Self:
        return self

    def apply(self, *inputs: Any) -> Tensors:
        values = list(inputs)
        for name, operands, pairs in self.instructions:
            attributes = dict(pairs)
            if name == "scalar":
                parse = float if "float" in attributes["dtype"] else int
                values.append(tirx.const(parse(attributes["text"]), attributes["dtype"]))
            else:
                values.append(PRIMITIVES[name](*(values[index] for index in operands), **attributes))
        return tuple(values[index] for index in self.results)

    @property
    def flops(self) -> int:
        """Twice the multiply-adds of the convolution or matrix product. Taps in the padding count."""
        if any(name == "matmul" for name, *_ in self.instructions):
            return super().flops
        layer = self.get_layer()
        return layer.flops if layer and self.instructions[0][0].startswith("conv") else 0

    def create_program(self, machine: Machine) -> Program:
        """Return the program as a network runs it, with its constants packed at compile time."""
        return Program(
            *self.tensors(), machine, dict(self.pitches), self.constant_indices, Relaxation.NONLOCAL_ROUNDING
        )

    def get_layer(self) -> Workload | None:
        """Return the convolution or pool that the subgraph starts with, without the operations after it."""
        name, operands, attributes = self.instructions[0]
        if name not in LAYER_FACTORIES:
            return None
        shapes, dtypes, _ = zip(*(self.operands[index] for index in operands), strict=True)
        return LAYER_FACTORIES[name](*shapes, dtype=dtypes[0], **dict(attributes))
