"""The nodes of a network's graph, their traversal, and their construction with constant folding."""

import contextvars
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from tvm import te

from tvmconv.arguments import INDEX_LIMIT, Shape
from tvmconv.verification.evaluation import evaluate_tensors
from tvmconv.workloads.primitives import PRIMITIVES, get_shape

DTYPES = (
    "float32",
    "float64",
    "float16",
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)

# `with SOURCE_NAME.set(name):` attributes the nodes that are created in the block to that node of the model file.
SOURCE_NAME = contextvars.ContextVar("source_name", default="")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One tensor: an "input", a "constant" with its `value`, or a primitive applied to `inputs`."""

    op: str
    shape: Shape
    dtype: str
    inputs: tuple[Node, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    value: Any = None
    source: str = field(default_factory=SOURCE_NAME.get)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def scalar(self) -> Any:
        """The value of a constant with one element, else None."""
        return self.value.item() if self.is_constant and self.size == 1 else None

    def __repr__(self) -> str:
        return f"Node({self.op} {self.dtype}{list(self.shape)} {dict(self.attributes)} from {self.source!r})"


@dataclass(frozen=True)
class Graph:
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The nodes that the outputs depend on, each after its inputs."""
        return sort_nodes(self.outputs.values())

    @functools.cached_property
    def consumers(self) -> Mapping[Node, list[Node | None]]:
        """The distinct readers of each node. None stands for an output of the graph."""
        consumers: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                consumers[operand].append(node)
        for node in self.outputs.values():
            consumers[node].append(None)
        return consumers

    def rewrite(self, rule: Callable[[Node, list[Node]], Node | None]) -> Graph:
        """Replace each node by `rule(node, its replaced inputs)`. For None, the node keeps its operation."""
        replaced: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = [replaced[operand] for operand in node.inputs]
            with SOURCE_NAME.set(node.source):
                replaced[node] = rule(node, inputs) or replace_inputs(node, inputs)
        return Graph(self.inputs, {name: replaced[node] for name, node in self.outputs.items()})


def sort_nodes(roots: Iterable[Node]) -> list[Node]:
    nodes: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, is_expanded = pending.pop()
        if is_expanded:
            nodes[node] = None
        elif node not in nodes:
            pending += [(node, True), *((operand, False) for operand in reversed(node.inputs))]
    return list(nodes)


def create_input(shape: Sequence[int], dtype: DTypeLike) -> Node:
    return Node("input", _check_shape(tuple(map(int, shape))), _check_dtype(dtype))


def create_constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    array = np.asarray(value, dtype).view()
    array.flags.writeable = False  # A constant may have several consumers.
    return Node("constant", array.shape, _check_dtype(array.dtype), value=array)


def create_node(op: str, inputs: Sequence[Node], **attributes: Any) -> Node:
    """Apply the primitive `op`. The result is a constant if all of `inputs` are. Invalid operands raise ValueError."""
    pairs = tuple(sorted((name, _freeze_value(value)) for name, value in attributes.items()))
    placeholders, result = _define_primitive(op, tuple((node.shape, node.dtype) for node in inputs), pairs)
    shape, dtype = _check_shape(get_shape(result)), str(result.dtype)
    if 0 in shape:
        return create_constant(np.empty(shape, dtype))
    if not all(node.is_constant for node in inputs):
        return Node(op, shape, dtype, tuple(inputs), dict(pairs))
    arrays = [node.value for node in inputs]
    with np.errstate(all="ignore"):
        if op in _NUMPY_FUNCTIONS:
            return create_constant(_NUMPY_FUNCTIONS[op](*arrays, **dict(pairs)), dtype)
        return create_constant(evaluate_tensors([result], placeholders, arrays)[0].astype(dtype))


def replace_inputs(node: Node, inputs: Sequence[Node], **attributes: Any) -> Node:
    if tuple(inputs) == node.inputs and not attributes:
        return node
    return create_node(node.op, inputs, **{**node.attributes, **attributes})


# Weights pass through these, and must not be copied element by element.
_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, order: x.transpose(order),
    "broadcast": np.broadcast_to,
    "cast": lambda x, dtype: x.astype(dtype),
    "multiply": np.multiply,
}


@functools.lru_cache(1024)
def _define_primitive(op: str, operands: tuple[tuple[Shape, str], ...], attributes: Any) -> tuple[list[Any], Any]:
    placeholders = [te.placeholder(shape, dtype) for shape, dtype in operands]
    try:
        return placeholders, PRIMITIVES[op](*placeholders, **dict(attributes))
    except (TypeError, RuntimeError) as error:
        dtypes = ", ".join(dtype for _, dtype in operands)
        raise ValueError(f"{op} cannot take operands of {dtypes}: {str(error).splitlines()[-1]}") from None


def _freeze_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_freeze_value, value)) if isinstance(value, list | tuple | range) else value


def _check_dtype(dtype: DTypeLike) -> str:
    if (name := np.dtype(dtype).name) not in DTYPES:
        raise ValueError(f"the dtype {name} is not supported")
    return name


def _check_shape(shape: Shape) -> Shape:
    if math.prod(shape) >= INDEX_LIMIT:
        raise ValueError(f"a tensor has shape {shape}, but must have fewer than 2^31 elements")
    return shape
