"""Lowers microbenchmarks of multiply-add throughput and memory bandwidth.

Each takes a float32 matrix with one row for each thread, and repeats its work on that row `repeat_count` times.
"""

from collections.abc import Callable

import tvm
from tvm import tirx

from .ir.builder import PARALLEL_CYCLES, Builder, Index, Variable, View, declare_buffer, emit_min
from .ir.machine import Machine
from .ir.vectors import load_vector, store_vector

# The vectors of one loop iteration. As accumulators they hide the latency of every multiply-add unit.
BLOCK_VECTORS = 12
WIDE_BLOCK_VECTORS = 24


def get_chain_count(machine: Machine) -> int:
    return WIDE_BLOCK_VECTORS if machine.registers > WIDE_BLOCK_VECTORS else BLOCK_VECTORS


def lower_multiply_add_probe(machine: Machine) -> tvm.IRModule:
    """Return `main(data, repeat_count)`. A repeat is one vector multiply-add in each of `get_chain_count` chains."""
    lanes, chain_count = machine.get_lane_count("float32"), get_chain_count(machine)

    def emit_thread(builder: Builder, row: View, repeat_count: Index) -> None:
        factor = builder.bind_value(load_vector(row, chain_count * lanes, lanes))
        accumulators = [Variable(builder, load_vector(row, i * lanes, lanes), "chain") for i in range(chain_count)]
        with builder.open_loop(0, repeat_count):
            for accumulator in accumulators:
                accumulator.set(accumulator.value * factor + accumulator.value)
        for index, accumulator in enumerate(accumulators):
            store_vector(builder, row, index * lanes, accumulator.value)

    return _lower_probe(emit_thread, "repeat_count")


def lower_transfer_probe(machine: Machine, stream_count: int) -> tvm.IRModule:
    """Return `main(data, repeat_count, read_count, write_count)`, whose counts are blocks of `BLOCK_VECTORS`.

    It copies as many blocks as both counts allow, then reads or fills the rest, in `stream_count` interleaved streams.
    """
    lanes = machine.get_lane_count("float32")
    step = BLOCK_VECTORS // stream_count * lanes

    def emit_thread(builder: Builder, row: View, repeat_count: Index, read_count: Index, write_count: Index) -> None:
        destination = row.add_offset(read_count * BLOCK_VECTORS * lanes)

        def locate_block(view: View, block_count: Index, block: Index) -> list[tuple[View, int]]:
            streams = [
                builder.move_view(view.with_strides([step]), s * block_count + block) for s in range(stream_count)
            ]
            return [(stream, offset) for stream in streams for offset in range(0, step, lanes)]

        sums = [Variable(builder, load_vector(row, i * lanes, lanes), "sum") for i in range(BLOCK_VECTORS)]
        copy_count = builder.bind_index(emit_min(read_count, write_count))
        # The fences keep LLVM from calling memcpy or memset, and from merging the repeats.
        with builder.open_loop(0, repeat_count):
            with builder.open_loop(0, copy_count) as block:
                sources = locate_block(row, read_count, block)
                for source, target in zip(sources, locate_block(destination, write_count, block), strict=True):
                    store_vector(builder, *target, load_vector(*source, lanes))
                builder.emit_fence()
            with builder.open_loop(copy_count, read_count) as block:
                for accumulator, source in zip(sums, locate_block(row, read_count, block), strict=True):
                    accumulator.set(accumulator.value + load_vector(*source, lanes))
                builder.emit_fence()
            with builder.open_loop(copy_count, write_count) as block:
                for target in locate_block(destination, write_count, block):
                    store_vector(builder, *target, sums[0].value)
                builder.emit_fence()
        for index, accumulator in enumerate(sums):
            store_vector(builder, row, index * lanes, accumulator.value)

    return _lower_probe(emit_thread, "repeat_count", "read_count", "write_count")


def _lower_probe(emit_thread: Callable[..., None], *parameter_names: str) -> tvm.IRModule:
    row_count, row_size, *parameters = (tirx.Var(name, "int64") for name in ("row_count", "row_size", *parameter_names))
    data = declare_buffer([row_count, row_size], "float32", "data")
    builder = Builder("main", [row_count, row_size, *parameters])
    rows = builder.view_pointer(data.data, "float32", row_count * row_size)
    with (
        builder.open_parallel_region(row_count, PARALLEL_CYCLES + 1) as (first, stop),
        builder.open_loop(first, stop) as row,
    ):
        emit_thread(builder, rows.add_offset(row * row_size), *parameters)
    return builder.create_module([data, *parameters])
