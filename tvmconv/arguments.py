"""Validates arguments, and converts each accepted form to one canonical value."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]
Pair = tuple[int, int]
Ints = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

# Kernels index one image with int32.
INDEX_LIMIT = 2**31

LAYOUTS = ("NHWC", "NCHW")
FILTER_LAYOUTS = ("HWIO", "OIHW", "OHWI")
DEFAULT_FILTER_LAYOUT = {"NHWC": "HWIO", "NCHW": "OIHW"}
PADDING_MODES = ("VALID", "SAME", "SAME_LOWER")
FLOAT_DTYPES = ("float32", "float64", "float16", np.dtype(ml_dtypes.bfloat16).name)
POOL_DTYPES = (*FLOAT_DTYPES, "int8", "uint8", "int32", "int64")


def parse_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return the member of `choices` that equals `value`, ignoring case."""
    message = f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}"
    if not isinstance(value, str):
        raise TypeError(message)
    for choice in choices:
        if choice.lower() == value.lower():
            return choice
    raise ValueError(message)


def parse_flag(name: str, value: object) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def parse_dtype(name: str, value: Any, choices: Collection[str]) -> str:
    dtype_name = np.dtype(value).name if isinstance(value, np.dtype | type) else str(value).lower()
    if dtype_name not in choices:
        raise TypeError(f"{name} must be one of {', '.join(choices)}, not {dtype_name}")
    return dtype_name


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_shape(value: object) -> bool:
    """Return whether `value` is a flat sequence, and so a shape rather than an image."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1
    return isinstance(value, tuple | list) and not any(map(_is_sequence, value))


def _parse_integer(value: Any, minimum: int, message: str) -> int:
    """Return `value` as an int. The error `message` describes the whole argument, of which `value` may be one part."""
    if isinstance(value, bool | np.bool_):
        raise TypeError(message)
    try:
        integer = operator.index(value)
    except TypeError:
        raise TypeError(message) from None
    if integer < minimum:
        raise ValueError(message)
    return integer


def parse_count(name: str, value: object) -> int:
    return _parse_integer(value, 1, f"{name} must be a positive int, not {value!r}")


def parse_divisor(name: str, value: object) -> int:
    message = f"{name} must be a non-zero int64, not {value!r}"
    divisor = _parse_integer(value, -(2**63), message)
    if divisor == 0 or divisor >= 2**63:
        raise ValueError(message)
    return divisor


def parse_shape(name: str, value: Any, axes: str) -> Shape:
    message = f"{name} must have 4 axes ({axes}) whose sizes are non-negative ints, not {value!r}"
    if not _is_sequence(value):
        raise TypeError(message)
    if len(value) != 4:
        raise ValueError(message)
    return tuple(_parse_integer(size, 0, message) for size in value)


def _to_layout_order(spatial: Sequence[Any], default: Any, layout: str) -> tuple[Any, ...]:
    return tuple(spatial["HW".index(axis)] if axis in "HW" else default for axis in layout)


def parse_steps(name: str, value: Any, layout: str) -> Shape:
    """Return a stride, dilation or window as four values in layout order."""
    message = f"{name} must be a positive int, (h, w), or four values in {layout} order, not {value!r}"
    steps = [_parse_integer(part, 1, message) for part in (value if _is_sequence(value) else (value, value))]
    if len(steps) not in (2, 4):
        raise ValueError(message)
    if max(steps) >= INDEX_LIMIT:
        raise ValueError(f"{name} must be less than 2^31, not {value!r}")
    if len(steps) == 2:
        return _to_layout_order(steps, 1, layout)
    if steps[0] != 1:
        raise ValueError(f"{name} must be 1 along the batch, not {value!r}")
    return tuple(steps)


def parse_padding(value: Any, layout: str) -> tuple[str | Pair, ...]:
    """Return a padding mode or (before, after) for each axis, in layout order."""
    if isinstance(value, str):
        return (parse_choice("padding", value, PADDING_MODES),) * 4
    message = (
        "padding must be 'VALID', 'SAME', 'SAME_LOWER', a non-negative int, (h, w), "
        f"((top, bottom), (left, right)), or four pairs in {layout} order, not {value!r}"
    )

    def parse_pair(part: Any) -> Pair:
        sides = part if _is_sequence(part) else (part, part)
        if len(sides) != 2:
            raise ValueError(message)
        return _parse_integer(sides[0], 0, message), _parse_integer(sides[1], 0, message)

    parts = value if _is_sequence(value) else (value, value)
    pairs = tuple(map(parse_pair, parts))
    if len(pairs) == 2:
        return _to_layout_order(pairs, (0, 0), layout)
    # A flat list of four ints is ambiguous: ONNX and PyTorch order them differently.
    if len(pairs) != 4 or not all(map(_is_sequence, parts)):
        raise ValueError(message)
    if pairs[0] != (0, 0):
        raise ValueError(f"padding must be (0, 0) along the batch, not {value!r}")
    return pairs
