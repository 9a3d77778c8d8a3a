"""A kernel whose inputs after the first are constants."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from tvmconv.calling import calls
from tvmconv.calling.arrays import as_argument
from tvmconv.calling.results import allocate_aligned
from tvmconv.workloads import Operand


class BoundKernel(calls.ImmutableFunction):
    """Made by `Kernel.bind`. `values` are the `constants` in the layout that `function` reads."""

    def __init__(
        self,
        infer_operands: Callable[[Sequence[np.ndarray]], tuple[list[Operand], list[Operand]]],
        function: Callable[..., Any],
        constants: Sequence[np.ndarray],
        values: Sequence[np.ndarray],
        has_single_output: bool,
    ) -> None:
        super().__init__()
        self._infer_operands, self._has_single_output = infer_operands, has_single_output
        # These have the shapes and dtypes of the constants, but no memory.
        self._placeholders = [np.broadcast_to(np.zeros((), array.dtype), array.shape) for array in constants]
        arguments = list(map(_copy_to_argument, values))
        self._function = lambda x, *outputs: function(x, *arguments, *outputs)

    def _create_call(self, arrays: Sequence[np.ndarray], out: Any) -> calls.Call:
        if len(arrays) != 1:
            raise TypeError(f"a bound kernel takes 1 array, not {len(arrays)}")
        inputs, outputs = self._infer_operands(all_arrays := [*arrays, *self._placeholders])
        calls.check_arguments(inputs, outputs, all_arrays, out)
        return calls.bind_function(self._function, outputs, [inputs[0].name], arrays, self._has_single_output)


def _copy_to_argument(array: np.ndarray) -> Any:
    copy = allocate_aligned(array.shape, array.dtype.newbyteorder("="))
    copy[...] = array
    return tvm_ffi.from_dlpack(as_argument(copy))
