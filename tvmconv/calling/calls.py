"""A kernel's function bound to concrete shapes, so that repeating a call checks almost nothing."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from tvmconv.arguments import Shape
from tvmconv.calling.arrays import as_argument, as_array, is_usable_in_place, resolve_outputs
from tvmconv.calling.results import create_allocator
from tvmconv.calling.torch_tensors import increment_version
from tvmconv.workloads import Operand

Call = Callable[[Sequence[np.ndarray], Any], Any]

MAX_CALLS = 1024


def store_call(calls: dict[Hashable, Call], key: Hashable, call: Call) -> None:
    # Unlike LRU eviction, clearing keeps a cache hit to one lookup. The kernels stay cached.
    if len(calls) >= MAX_CALLS:
        calls.clear()
    calls[key] = call


class CompiledFunction:
    """The first call with given shapes and dtypes validates them, and later calls only look them up."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, Call] = {}

    def _create_call(self, arrays: Sequence[np.ndarray], out: Any) -> Call:
        raise NotImplementedError

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        key: tuple[Any, ...] = ()
        for array in arrays:
            if type(array) is not np.ndarray:
                return self(*(as_array(f"argument {i}", value) for i, value in enumerate(arrays, 1)), out=out)
            key += array.shape, array.dtype
        call = self._calls.get(key)
        if call is None:
            store_call(self._calls, key, call := self._create_call(arrays, out))
        return call(arrays, out)


class ImmutableFunction(CompiledFunction):
    """Copies share the object, as for a Python function. TVM crashes when it serialises a tensor expression."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle a {type(self).__name__}; pickle its workload, and call build on that")


def check_arguments(
    inputs: Sequence[Operand], outputs: Sequence[Operand], arrays: Sequence[np.ndarray], out: Any
) -> None:
    for operand, array in zip(inputs, arrays, strict=True):
        operand.check(array.shape, array.dtype.name)
    resolve_outputs(out, outputs, [(operand.name, array) for operand, array in zip(inputs, arrays, strict=True)])


def bind_function(
    function: Callable[..., Any],
    outputs: Sequence[Operand],
    names: Sequence[str],
    example_inputs: Sequence[np.ndarray],
    single: bool,
) -> Call:
    """Returns `call(arrays, out)` for the shapes and dtypes of `example_inputs`. It returns a tuple unless `single`."""
    allocators = [create_allocator(operand) for operand in outputs]
    allocate_first, shape, dtype = allocators[0], outputs[0].shape, np.dtype(outputs[0].dtype)

    def call_with_conversion(arrays: Sequence[np.ndarray], out: Any) -> Any:
        destinations = resolve_outputs(out, outputs, list(zip(names, arrays, strict=True)))
        buffers = [
            destination if destination is not None and is_usable_in_place(destination) else allocate()[0]
            for destination, allocate in zip(destinations, allocators, strict=True)
        ]
        for value in out if isinstance(out, tuple) else (out,):
            increment_version(value)
        function(*map(as_argument, arrays), *map(as_argument, buffers))
        results = []
        for destination, buffer in zip(destinations, buffers, strict=True):
            if destination is not None and destination is not buffer:
                destination[...] = buffer
            results.append(buffer if destination is None else destination)
        return results[0] if single else tuple(results)

    def call_directly(arrays: Sequence[np.ndarray], out: Any) -> Any:
        arguments = arrays
        for array in arrays:
            if converts_inputs or not array.flags.carray:
                arguments = list(map(as_argument, arrays))
                break
        if out is None and single:
            out, argument = allocate_first()
        elif out is None:
            results, outputs_as_arguments = zip(*[allocate() for allocate in allocators], strict=True)
            function(*arguments, *outputs_as_arguments)
            return results
        elif single and not converts_outputs and _is_direct_output(out, shape, dtype, arrays):
            argument = out
        else:
            return call_with_conversion(arrays, out)
        function(*arguments, argument)
        return out

    # TVM takes other writeable C-contiguous arrays without conversion.
    converts_inputs = any(not a.dtype.isnative or a.dtype.name == "bfloat16" or not a.size for a in example_inputs)
    converts_outputs = dtype.name == "bfloat16" or 0 in shape
    return call_directly


def _is_direct_output(out: Any, shape: Shape, dtype: np.dtype, arrays: Sequence[np.ndarray]) -> bool:
    if type(out) is not np.ndarray or out.shape != shape or out.dtype != dtype or not out.flags.carray:
        return False
    for array in arrays:  # noqa: SIM110 - a generator would take longer than the test
        if np.may_share_memory(out, array):
            return False
    return True
