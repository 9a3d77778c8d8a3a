"""Lowers the entry function of a network, which calls separately compiled kernels in order."""

from collections.abc import Sequence
from typing import NamedTuple

import tvm
from tvm import tirx

from .ir.builder import Builder, View, as_expr, declare_buffer

_CLOCK_MONOTONIC = 1


class KernelCall(NamedTuple):
    """Each of the kernel's `arguments` is (the index of one of the driver's arrays, an offset in elements)."""

    symbol: str
    arguments: tuple[tuple[int, int], ...]


def lower_driver(
    name: str, arrays: Sequence[tuple[Sequence[int], str]], calls: Sequence[KernelCall], is_packed: bool
) -> tvm.IRModule:
    """Return a function of `arrays`, each a (shape, dtype), with TVM's calling convention if `is_packed`, else C's.

    The packed function has a first parameter of int64[n, 2]. Unless n is 0, it receives a `timespec` before each call
    and after the last.
    """
    row_count = tirx.Var("timestamp_count", "int64")
    timestamps = declare_buffer([row_count, 2], "int64", "timestamps")
    parameters = [declare_buffer(shape, dtype, f"array{index}") for index, (shape, dtype) in enumerate(arrays)]
    builder = Builder(name, [])
    pointers = [
        parameter.data if is_packed else tirx.Var(parameter.name, parameter.data.ty) for parameter in parameters
    ]
    views = [builder.view_pointer(pointer, dtype) for pointer, (_, dtype) in zip(pointers, arrays, strict=True)]
    clock: View | None = builder.view_pointer(timestamps.data, "int64") if is_packed else None

    def record_time(index: int) -> None:
        if clock:
            with builder.open_if(row_count > as_expr(index)):
                call = tirx.call_extern("int32", "clock_gettime", _CLOCK_MONOTONIC, clock.get_pointer(2 * index))
                builder.add_statement(tirx.Evaluate(call))

    for index, (symbol, arguments) in enumerate(calls):
        record_time(index)
        addresses = [views[array].get_pointer(offset) for array, offset in arguments]
        builder.check_status(tirx.call_extern("int32", symbol, *addresses))
    record_time(len(calls))
    return builder.create_module([timestamps, *parameters] if is_packed else pointers, is_packed)
