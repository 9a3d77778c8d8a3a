"""The base classes of workloads. They derive everything that follows from an operator's definition."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from tvm import te, tirx

from tvmconv.arguments import INDEX_LIMIT, Shape
from tvmconv.schedules import Machine, Program, Relaxation
from tvmconv.toolchain.targets import TargetLike, resolve_target
from tvmconv.workloads import expressions

Tensors = tuple[te.Tensor, ...]

# The subclasses of `Workload`, in order of definition.
WORKLOAD_TYPES: list[type[Workload]] = []


class Operand(NamedTuple):
    """One input or output of a workload. If `batched`, its first axis is the batch."""

    name: str
    shape: Shape
    dtype: str
    batched: bool = True

    def create_placeholder(self, batch: Any) -> te.Tensor:
        return te.placeholder((batch, *self.shape[1:]) if self.batched else self.shape, self.dtype, self.name)

    def check(self, shape: Shape, dtype: str) -> None:
        if dtype != self.dtype:
            raise TypeError(f"{self.name} has dtype {dtype}, but must be {self.dtype}; dtypes cannot be mixed")
        if shape != self.shape:
            raise ValueError(f"{self.name} has shape {shape}, but must have shape {self.shape}")


class Workload:
    """An operator with fixed shapes and options, as `build`, `tune`, `export` and the front ends take it.

    A subclass is a frozen dataclass that implements `apply`. Its fields are JSON values, and include `input_shape`,
    whose first axis is the batch. It overrides `inputs` if it has more than one.
    """

    # The class's task names, each with the constructor arguments that it implies. The default is `task` alone.
    task_variants: ClassVar[Mapping[str, Mapping[str, Any]]] = MappingProxyType({})
    # The method that returns each gradient, by the suffix of its task.
    gradient_methods: ClassVar[Mapping[str, str]] = MappingProxyType({"_grad": "grad_input"})
    # Whether the output is a linear function of a single input. The gradient's own gradient is then this workload.
    is_linear: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        WORKLOAD_TYPES.append(cls)

    def apply(self, *inputs: te.Tensor) -> Tensors:
        """Return the outputs as tensor expressions of `inputs`, whose batch may be symbolic."""
        raise NotImplementedError(f"{type(self).__name__} must implement apply(), its te.compute definition")

    @classmethod
    def get_default_task(cls) -> str:
        """Return the class name in snake case."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    @property
    def task(self) -> str:
        """The operator's name in layers files and tuning logs."""
        return self.get_default_task()

    @property
    def inputs(self) -> tuple[Operand, ...]:
        """The kernel's inputs, in calling order."""
        return (Operand("x", self.input_shape, getattr(self, "dtype", "float32")),)  # type: ignore[attr-defined]

    @property
    def outputs(self) -> tuple[Operand, ...]:
        """The kernel's outputs, in calling order."""
        return self._inferred_outputs

    @cached_property
    def _inferred_outputs(self) -> tuple[Operand, ...]:
        return tuple(
            Operand(f"y{index or ''}", expressions.evaluate_shape(y.shape, self.batch), str(y.dtype), is_batched)
            for index, y in enumerate(self.tensors()[1])
            for is_batched in [expressions.has_symbolic_batch(y)]
        )

    @property
    def flops(self) -> int:
        """Twice the multiply-adds, or a pool's comparisons or additions. Taps in the padding count."""
        return expressions.count_flops(self.tensors()[1], self.batch)

    @property
    def batch(self) -> int:
        return self.inputs[0].shape[0]

    @property
    def bytes(self) -> int:
        """The size of all inputs and outputs."""
        operands = self.inputs + self.outputs
        return sum(math.prod(operand.shape) * np.dtype(operand.dtype).itemsize for operand in operands)

    def with_batch(self, batch: int) -> Self:
        return replace(self, input_shape=(batch, *self.inputs[0].shape[1:]))  # type: ignore[type-var]

    def grad_input(self) -> Gradient:
        """Return the workload of the gradient with respect to the first input."""
        return DerivedGradient(self)

    def describe(self) -> tuple[str, dict[str, Any]]:
        """Return the task and its keywords as JSON values, without the batch. `from_description` is the inverse."""
        keywords = json.loads(json.dumps(self._keywords()))
        keywords["input_shape"][0] = None
        return self.task, keywords

    def tensors(self) -> tuple[Tensors, Tensors]:
        """Return the inputs and outputs as tensor expressions with a symbolic batch."""
        batch = tirx.Var("n", "int64")
        inputs = tuple(operand.create_placeholder(batch) for operand in self.inputs)
        return inputs, expressions.as_tuple(self.apply(*inputs))

    def space(self, target: TargetLike = "host") -> Sequence[dict[str, Any]]:
        """Return the configs that the tuner tries for this workload and its batch, the default first."""
        program = self.create_program(Machine.from_target(resolve_target(target)))
        return program.primary_scheduler.get_search_space(self.batch)

    def create_program(self, machine: Machine) -> Program:
        return Program(*self.tensors(), machine, relaxations=get_relaxations(self.get_input_check()))

    def get_input_check(self) -> InputCheck | None:
        """Return the workload that validates an input's values, if some values are invalid."""
        return None

    def get_axis_names(self, operand: Operand) -> str:
        """Return the names of the axes of `operand`, such as "N, H, W, C", or "" if the operator has none."""
        layout = getattr(self, "layout", "")
        return ", ".join(layout) if operand.batched and len(layout) == len(operand.shape) else ""

    def check_fits_in_memory(self) -> None:
        """Raise `ValueError` if the inputs and outputs exceed this machine's memory. Call it before allocating them."""
        name, shape, *_ = self.inputs[0]
        subject = f"{self.task} with a batch of {self.batch} ({name} has shape {shape})"
        check_physical_memory(subject, self.bytes, "its inputs and outputs")

    def _keywords(self) -> dict[str, Any]:
        return asdict(self)  # type: ignore[call-overload]

    def _check_operand_sizes(self, operands: Sequence[Operand] = ()) -> None:
        for name, shape, _, batched in operands or self.inputs + self.outputs:
            if math.prod(shape[batched:]) >= INDEX_LIMIT:
                subject = "one image" if batched else "it"
                raise ValueError(f"{name} has shape {shape}, but {subject} must have fewer than 2^31 elements")
            if math.prod(shape) >= 2**60:  # Its size in bytes would overflow int64.
                raise ValueError(f"{name} has shape {shape}, but the whole batch must have fewer than 2^60 elements")


@dataclass(frozen=True)
class Gradient(Workload):
    """A gradient of the workload `forward`."""

    forward: Any

    @property
    def dy(self) -> Operand:
        return _get_cotangent(self.forward.outputs[0])

    @property
    def flops(self) -> int:
        return self.forward.flops

    @property
    def batch(self) -> int:
        return self.forward.batch

    def with_batch(self, batch: int) -> Self:
        return replace(self, forward=self.forward.with_batch(batch))

    def get_axis_names(self, operand: Operand) -> str:
        return self.forward.get_axis_names(operand)

    def _keywords(self) -> dict[str, Any]:
        return self.forward.describe()[1]


@dataclass(frozen=True)
class DerivedGradient(Gradient):
    """The gradient of `forward.outputs[0]` with respect to `forward.inputs[index]`, derived from the definition.

    The kernel takes dy, then those inputs of `forward` that the gradient reads.
    """

    index: int = 0

    def __post_init__(self) -> None:
        if type(self.index) is not int or self.index not in range(len(self.forward.inputs)):
            raise ValueError(f"index must be an int in range({len(self.forward.inputs)}), not {self.index!r}")

    @property
    def task(self) -> str:
        return f"{self.forward.task}_grad" + (f"_{self.index}" if self.index else "")

    @cached_property
    def saved_indices(self) -> tuple[int, ...]:
        """The indices in `forward.inputs` of the inputs that the gradient reads."""
        if self.forward.is_linear:
            return ()
        batch = tirx.Var("n", "int64")
        inputs = [operand.create_placeholder(batch) for operand in self.forward.inputs]
        gradient = expressions.differentiate(self.forward.apply, inputs, self.index, self.dy.create_placeholder(batch))
        operations = expressions.collect_operations([gradient])
        # If dy has no batch axis, a batched input must supply the batch size.
        return tuple(i for i, x in enumerate(inputs) if x.op in operations or (i == 0 and not self.dy.batched))

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.dy, *(self.forward.inputs[index] for index in self.saved_indices)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (_get_cotangent(self.forward.inputs[self.index]),)

    def apply(self, *inputs: te.Tensor) -> Tensors:
        batch = next(x.shape[0] for x, operand in zip(inputs, self.inputs, strict=True) if operand.batched)
        saved = dict(zip(self.saved_indices, inputs[1:], strict=True))
        primals = [saved.get(i, operand.create_placeholder(batch)) for i, operand in enumerate(self.forward.inputs)]
        return (expressions.differentiate(self.forward.apply, primals, self.index, inputs[0]),)


@dataclass(frozen=True)
class InputCheck(Gradient):
    """Validates the values of the last input of the workload `forward`. Its output is non-zero if any is invalid."""

    relaxations: ClassVar[Relaxation] = Relaxation.NONE

    @property
    def task(self) -> str:
        return f"{self.forward.task}_check"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.forward.inputs[-1:]

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("is_invalid", (1,), "uint32", batched=False),)

    def format_error(self, values: np.ndarray) -> str:
        raise NotImplementedError

    def wrap_function(self, function: Callable[..., Any], check_function: Callable[..., Any]) -> Callable[..., None]:
        """Return the raw `function` of `forward`, preceded by `check_function`, which is this workload's."""
        index, dtype = len(self.forward.inputs) - 1, np.dtype("uint32")

        def call_checked(*arrays: Any) -> None:
            is_invalid = np.empty(1, dtype)
            check_function(arrays[index], is_invalid)
            if is_invalid.item():
                raise ValueError(self.format_error(np.from_dlpack(arrays[index])))
            function(*arrays)

        return call_checked


def get_relaxations(input_check: InputCheck | None) -> Relaxation:
    """Return what a kernel may assume of its inputs once `input_check` has passed."""
    return input_check.relaxations if input_check else Relaxation.NONE


def check_physical_memory(subject: str, required_bytes: int, purpose: str) -> None:
    """Raise `ValueError` if `subject` needs more than this machine's physical memory for `purpose`."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if required_bytes > physical_bytes:
        raise ValueError(
            f"{subject} needs {required_bytes >> 20:,} MiB for {purpose}, "
            f"but this machine has {physical_bytes >> 20:,} MiB of memory"
        )


def _get_cotangent(operand: Operand) -> Operand:
    return operand._replace(name=f"d{operand.name}")


def get_forward(op: Workload) -> Any:
    """Return the operator that `op` is, or is a gradient of."""
    return get_forward(op.forward) if isinstance(op, Gradient) else op
