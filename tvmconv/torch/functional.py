"""Functions with the signatures of those in `torch.nn.functional`."""

from typing import Any

from torch import Tensor

from tvmconv.arguments import Ints
from tvmconv.torch.dispatch import Dispatcher


class Functions(Dispatcher):
    """One method for each entry of `TRANSLATORS`. Each accelerated layer has an instance of its own."""

    def conv1d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        """`torch.nn.functional.conv1d`, on tvmconv's CPU kernels where they are faster."""
        return self.dispatch("conv1d", (input, weight, bias), (stride, padding, dilation, groups))

    def conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        """`torch.nn.functional.conv2d`, on tvmconv's CPU kernels where they are faster."""
        return self.dispatch("conv2d", (input, weight, bias), (stride, padding, dilation, groups))

    def conv_transpose1d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        """`torch.nn.functional.conv_transpose1d`, on tvmconv's CPU kernels where they are faster."""
        settings = stride, padding, output_padding, groups, dilation
        return self.dispatch("conv_transpose1d", (input, weight, bias), settings)

    def conv_transpose2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        """`torch.nn.functional.conv_transpose2d`, on tvmconv's CPU kernels where they are faster."""
        settings = stride, padding, output_padding, groups, dilation
        return self.dispatch("conv_transpose2d", (input, weight, bias), settings)

    def max_pool1d(
        self,
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """`torch.nn.functional.max_pool1d`, on tvmconv's CPU kernels."""
        settings = kernel_size, stride, padding, dilation, ceil_mode, return_indices
        return self.dispatch("max_pool1d", (input,), settings)

    def max_pool2d(
        self,
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """`torch.nn.functional.max_pool2d`, on tvmconv's CPU kernels."""
        settings = kernel_size, stride, padding, dilation, ceil_mode, return_indices
        return self.dispatch("max_pool2d", (input,), settings)

    def avg_pool2d(
        self,
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """`torch.nn.functional.avg_pool2d`, on tvmconv's CPU kernels."""
        settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        return self.dispatch("avg_pool2d", (input,), settings)


# The public functions cannot distinguish their callers, and several layers may differ in image size alone.
shared_functions = Functions(immediate_size_count=4)

avg_pool2d = shared_functions.avg_pool2d
conv1d = shared_functions.conv1d
conv2d = shared_functions.conv2d
conv_transpose1d = shared_functions.conv_transpose1d
conv_transpose2d = shared_functions.conv_transpose2d
max_pool1d = shared_functions.max_pool1d
max_pool2d = shared_functions.max_pool2d
