"""A builder for the TIR that templates emit: loops, values, memory, functions and parallel regions."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
from tvm import tirx

from .expressions import Expr
from .machine import get_item_size, get_storage_dtype

# An int while it is known at compile time, else an int64 expression.
type Index = Any

# Waking other threads takes about as long as this many cycles of work.
PARALLEL_CYCLES = 5000

# TIR has no compiler barriers. These emit no instruction.
_BARRIERS = """
define void @tvmconv_fence() {
  call void asm sideeffect "", "~{memory}"()
  ret void
}
define void @tvmconv_pin(<4 x float> %value) {
  call void asm sideeffect "", "X"(<4 x float> %value)
  ret void
}
"""
_FENCE_CALL = tirx.Evaluate(tirx.call_extern("void", "tvmconv_fence"))


@functools.lru_cache(maxsize=4096)
def _create_constant(value: int) -> Expr:
    return tirx.IntImm("int64", value)


def as_expr(index: Index) -> Expr:
    return _create_constant(index) if isinstance(index, int) else index


def as_index(value: Any) -> Index:
    return int(value) if isinstance(value, int | tirx.IntImm) else value.astype("int64")


def emit_min(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.Min(as_expr(a), as_expr(b))


def emit_max(a: Index, b: Index) -> Index:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.Max(as_expr(a), as_expr(b))


def emit_quotient(dividend: Index, divisor: Index) -> Index:
    """Divide non-negative indices. `//` would add sign corrections, which TVM miscompiles when they are nested."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    return tirx.truncdiv(as_expr(dividend), as_expr(divisor))


def clamp_start(start: Index, size: int, extent: Index) -> Index:
    """Move a range of `size` back as far as necessary to end within `extent`."""
    return start if isinstance(extent, int) and extent % size == 0 else emit_min(start, extent - size)


def declare_buffer(shape: Sequence[Index], dtype: str, name: str) -> Expr:
    """Return a buffer that is aligned to its elements only."""
    extents = [as_expr(extent) for extent in shape]
    return tirx.decl_buffer(extents, dtype, name, data_alignment=get_item_size(dtype), layout=None)


@dataclass(frozen=True, eq=False)
class View:
    """Elements of a flat buffer, addressed by coordinates from a run-time origin."""

    buffer: Expr
    dtype: str
    strides: tuple[int, ...] = ()
    origin: Index = 0

    def with_strides(self, strides: Sequence[int]) -> View:
        return replace(self, strides=tuple(strides))

    def get_offset(self, *coordinates: Index) -> Index:
        return sum(c * stride for c, stride in zip(coordinates, self.strides, strict=True) if stride)

    def add_offset(self, offset: Index) -> View:
        return replace(self, origin=self.origin + offset)

    def get_index(self, offset: int) -> Expr:
        if isinstance(self.origin, int):
            return _create_constant(self.origin + offset)
        return tirx.Add(self.origin, _create_constant(offset))

    def get_pointer(self, offset: Index) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self.buffer, [as_expr(self.origin + offset)]))


class Variable:
    """A mutable value that LLVM keeps in a register."""

    def __init__(self, builder: Builder, initial: Expr, name: str) -> None:
        self._builder = builder
        # TVM would allocate a vector of bools as bits, and store it as bytes.
        self._dtype = str(initial.ty.dtype).replace("boolx", "uint8x")
        self._buffer = tirx.decl_buffer((1,), self._dtype, name, scope="local", layout=None)
        builder.add_statement(tirx.AllocBuffer(self._buffer))
        self.value = tirx.BufferLoad(self._buffer, [_create_constant(0)])
        if self._dtype != str(initial.ty.dtype):
            self.value = tirx.NE(self.value, tirx.Broadcast(tirx.const(0, "uint8"), initial.ty.dtype.lanes))
        self.set(initial)

    def set(self, value: Expr) -> None:
        if isinstance(self.value, tirx.NE):
            value = tirx.Cast(self._dtype, value)
        self._builder.add_statement(tirx.BufferStore(self._buffer, value, [_create_constant(0)]))


@dataclass
class _Frame:
    """The buffers that a function can access, and the scratch memory that it must free."""

    buffers: list[Expr] = field(default_factory=list)
    allocations: list[Expr] = field(default_factory=list)


class Builder:
    """The functions of one kernel. Statements are appended to the innermost open block."""

    def __init__(self, name: str, symbols: Sequence[Expr]) -> None:
        self._name = name
        self._symbols = list(symbols)
        self._blocks: list[list[Any]] = [[]]
        self._frames = [_Frame()]
        self._bound_values: set[Expr] = set()
        self._functions: dict[Any, Any] = {}

    def add_statement(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def bind_index(self, index: Index, name: str = "i") -> Index:
        """Compute `index` once."""
        if isinstance(index, int | tirx.Var | tirx.IntImm):
            return int(index) if isinstance(index, tirx.IntImm) else index
        variable = tirx.Var(name, index.ty)
        self.add_statement(tirx.Bind(variable, index))
        return variable

    def bind_value(self, value: Expr, name: str = "value") -> Expr:
        """Compute `value` once. TVM's analyser would expand a chain of `bind_index` variables in exponential time."""
        if value not in self._bound_values:
            value = Variable(self, value, name).value
            self._bound_values.add(value)
        return value

    def move_view(self, view: View, *coordinates: Index) -> View:
        """Return `view` with its origin at `coordinates`."""
        return replace(view, origin=self.bind_index(view.origin + view.get_offset(*coordinates), "origin"))

    def emit_fence(self) -> None:
        """Prevent LLVM from sharing loads across this point, which would need more registers than there are."""
        self.add_statement(_FENCE_CALL)

    def pin_value(self, value: Expr) -> None:
        """Force a vector of four floats to be computed here, before any later load."""
        if value.ty.dtype == "float32x4":
            self.add_statement(tirx.Evaluate(tirx.call_extern("void", "tvmconv_pin", value)))

    @contextmanager
    def open_loop(self, start: Index, stop: Index, step: int = 1, name: str = "i") -> Iterator[Index]:
        if isinstance(start, int) and isinstance(stop, int) and 0 < stop - start <= step:
            yield start
            return
        counter = tirx.Var(name, "int64")
        with self._open_block() as body:
            yield counter
        bounds = as_expr(start), as_expr(stop - start)
        self.add_statement(tirx.For(counter, *bounds, tirx.ForKind.SERIAL, body[0], step=_create_constant(step)))

    @contextmanager
    def open_covering_loop(self, extent: Index, step: int, name: str = "i") -> Iterator[Index]:
        """Loop over ranges of `step`. A partial last range moves back to overlap the previous one."""
        with self.open_loop(0, extent, step, name) as start:
            yield self.bind_index(clamp_start(start, step, extent), name)

    @contextmanager
    def open_if(self, condition: Expr) -> Iterator[None]:
        with self._open_block() as body:
            yield
        self.add_statement(tirx.IfThenElse(condition, body[0], None))

    def allocate_scratch(self, dtype: str, size: Index, name: str) -> View:
        """Allocate memory that lasts until the current function returns. In a parallel region it is per thread."""
        size_bytes = as_expr(emit_max(size, 1) * get_item_size(dtype)).astype("uint64")
        pointer = self.bind_index(tirx.TVMBackendAllocWorkspace(1, 0, size_bytes, 0, 8), name)
        self._emit_assert(tirx.Not(tirx.isnullptr(pointer)), "cannot allocate a kernel's scratch memory")
        self._frames[-1].allocations.append(pointer)
        return self.view_pointer(pointer, dtype, size, name)

    def view_pointer(self, pointer: Expr, dtype: str, size: Index = 1, name: str = "array") -> View:
        buffer = declare_buffer([size], get_storage_dtype(dtype), name)
        self._add_buffer(buffer, tirx.reinterpret(buffer.data.ty, pointer))
        return View(buffer, dtype)

    @contextmanager
    def open_function(self, name: str, arrays: Sequence[tuple[Expr, str, Index]]) -> Iterator[list[View]]:
        """Define a function of `arrays`, each a (pointer, dtype, size), and call it. Yields their views."""
        buffers = [
            declare_buffer([size], get_storage_dtype(dtype), f"array{index}")
            for index, (_, dtype, size) in enumerate(arrays)
        ]
        with self._define_function(name, self._symbols, buffers) as function:
            yield [View(buffer, dtype) for buffer, (_, dtype, _) in zip(buffers, arrays, strict=True)]
        pointers = [tirx.reinterpret(buffer.data.ty, array[0]) for buffer, array in zip(buffers, arrays, strict=True)]
        self._emit_call(function, [*self._symbols, *pointers])

    @contextmanager
    def open_parallel_region(
        self, task_count: Index, cycles: Index, values: Sequence[Index] = ()
    ) -> Iterator[tuple[Index, Index]]:
        """Define a function that runs a range of the tasks, and call it once on each thread. Yields the range.

        It can use the enclosing function's buffers, the arguments' symbolic sizes, and the variables in `values`.
        """
        captured = [v for v in values if not isinstance(v, int) and not any(map(v.same_as, self._symbols))]
        first, stop = tirx.Var("first", "int64"), tirx.Var("stop", "int64")
        buffers, symbols = list(self._frames[-1].buffers), [*self._symbols, *captured]
        with self._define_function(f"part{len(self._functions)}", [first, stop, *symbols], buffers) as function:
            yield first, stop
        self._emit_launch(function, [*symbols, *(buffer.data for buffer in buffers)], task_count, cycles)

    def check_status(self, call: Expr) -> None:
        """Emit `call`, and return an error from the current function unless its result is 0."""
        status = self.bind_value(call, "status")
        self._emit_assert(tirx.EQ(status, tirx.const(0, "int32")), "a kernel ran out of memory")

    def create_module(self, parameters: Sequence[Expr], is_packed: bool = True) -> tvm.IRModule:
        """`parameters` are buffers for TVM's calling convention. For C's they are pointers, and 0 means success."""
        self._free_scratch()
        if not is_packed:
            self.add_statement(tirx.Return(tirx.const(0, "int32")))
        body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_BARRIERS), _to_sequence(self._blocks[0]))
        entry = tirx.PrimFunc(parameters, body, None if is_packed else tvm.ir.PrimType("int32"))
        entry = entry.with_attr("global_symbol", self._name)
        return tvm.IRModule({tvm.ir.GlobalVar(self._name): entry, **self._functions})

    @contextmanager
    def _define_function(self, name: str, scalars: Sequence[Expr], buffers: Sequence[Expr]) -> Iterator[Any]:
        function = tvm.ir.GlobalVar(f"{self._name}_{name}")
        pointers = [tirx.Var(buffer.name, buffer.data.ty) for buffer in buffers]
        self._frames.append(_Frame())
        with self._open_block() as body:
            for buffer, pointer in zip(buffers, pointers, strict=True):
                self._add_buffer(buffer, pointer)
            yield function
            self._free_scratch()
            self.add_statement(tirx.Return(tirx.const(0, "int32")))
        self._frames.pop()
        self._functions[function] = tirx.PrimFunc([*scalars, *pointers], body[0], tvm.ir.PrimType("int32"))

    def _emit_call(self, function: Any, arguments: Sequence[Expr]) -> None:
        self.check_status(tvm.ir.Call(function, list(arguments), ret_ty="int32"))

    def _emit_launch(self, function: Any, arguments: list[Expr], task_count: Index, cycles: Index) -> None:
        def emit_range_call(first: Expr, stop: Expr) -> None:
            with self.open_if(first < stop):
                self._emit_call(function, [first, stop, *arguments])

        zero, one = _create_constant(0), _create_constant(1)
        task_count = as_expr(self.bind_index(task_count, "task_count"))
        with self._open_block() as serial:
            emit_range_call(zero, task_count)
        if isinstance(cycles, int) and cycles <= PARALLEL_CYCLES:
            self.add_statement(serial[0])
            return
        with self._open_block() as threaded:
            # TVM gives a thread its range only by running a loop over it. LLVM reduces this loop to its bounds.
            stop, count = (Variable(self, zero, name) for name in ("stop", "count"))
            task = tirx.Var("task", "int64")
            with self._open_block() as loop_body:
                stop.set(task + 1)
                count.set(count.value + 1)
            self.add_statement(tirx.For(task, zero, task_count, tirx.ForKind.PARALLEL, loop_body[0]))
            emit_range_call(stop.value - count.value, stop.value)
        launch = tirx.AttrStmt(0, "pragma_parallel_launch_point", one, threaded[0])
        is_parallel = tirx.And(tirx.GT(as_expr(cycles), _create_constant(PARALLEL_CYCLES)), tirx.GT(task_count, one))
        self.add_statement(tirx.IfThenElse(is_parallel, launch, serial[0]))

    def _add_buffer(self, buffer: Expr, pointer: Expr) -> None:
        self.add_statement(tirx.DeclBuffer(buffer, data=pointer))
        self._frames[-1].buffers.append(buffer)

    def _free_scratch(self) -> None:
        for pointer in reversed(self._frames[-1].allocations):
            self.add_statement(tirx.Evaluate(tirx.TVMBackendFreeWorkspace(1, 0, pointer)))

    def _emit_assert(self, condition: Expr, message: str) -> None:
        if self._frames[-1].allocations:
            with self.open_if(tirx.Not(condition)):
                self._free_scratch()
        # The constructor takes the condition first, whatever its parameters are called.
        self.add_statement(tirx.AssertStmt(condition, tvm.ir.StringImm("MemoryError"), [tvm.ir.StringImm(message)]))

    @contextmanager
    def _open_block(self) -> Iterator[list[Any]]:
        """Yield a list that contains the enclosed statements, as one statement, after the block has ended."""
        result: list[Any] = []
        self._blocks.append([])
        yield result
        result.append(_to_sequence(self._blocks.pop()))


def _to_sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)


def unravel_index(builder: Builder, index: Index, extents: Sequence[Index]) -> list[Index]:
    """Return the coordinates of `index` in a row-major grid of `extents`."""
    coordinates: list[Index] = []
    for extent in reversed(extents[1:]):
        if isinstance(extent, int) and extent == 1:
            coordinates.append(0)
            continue
        coordinates.append(builder.bind_index(tirx.truncmod(as_expr(index), as_expr(extent))))
        index = builder.bind_index(tirx.truncdiv(as_expr(index), as_expr(extent)))
    return [0 if isinstance(extents[0], int) and extents[0] == 1 else index, *reversed(coordinates)]
