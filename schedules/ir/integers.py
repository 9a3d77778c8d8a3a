"""Integer rounding."""

from typing import Any


def ceil_div(dividend: Any, divisor: int) -> Any:
    return (dividend + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def round_down_to_power_of_two(value: int) -> int:
    return 1 << value.bit_length() - 1
