"""The table of ONNX operators, and the accessors that their converters share.

A converter takes a node's inputs in order, with None for an omitted one, and its attributes as snake_case keywords.
Where an opset moved an attribute to an input, one parameter receives either. A converter that has the parameter
`opset` or `output_count` receives the model's opset or the node's number of outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmconv.graph.node import Node

type Converter = Callable[..., Node | Sequence[Node]]
# An attribute, or the input that replaced it.
type Values = Node | Sequence[Any]

# By operator type, with its domain as a prefix unless that is the default one.
CONVERTERS: dict[str, Converter] = {}


def register[Function: Converter](*operator_types: str) -> Callable[[Function], Function]:
    def add_converter(converter: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(operator_types, converter))
        return converter

    return add_converter


def get_array(value: Values, name: str) -> np.ndarray:
    """Return the value of the operand `name`, which must be known at compile time."""
    if isinstance(value, Node) and not value.is_constant:
        raise ValueError(f"its operand {name!r} depends on the input data, but must be known at compile time")
    return value.value if isinstance(value, Node) else np.asarray(value)


def get_list(value: Values | None, name: str) -> list[Any]:
    """Return the elements of `get_array`, or [] for an omitted operand."""
    return [] if value is None else get_array(value, name).ravel().tolist()


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(str, choices))}")
