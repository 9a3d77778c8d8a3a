"""Eager PyTorch on tensors of its own, channels-last for NHWC, with autograd off."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.cases import Arrays, Case
from benchmarks.libraries import PreparedCall, require_support

Tensors = dict[str, torch.Tensor]


def initialize_library(threads: int) -> str:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return torch.__version__


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    memory_format = torch.channels_last if case.layout == "NHWC" else torch.contiguous_format
    tensors = {}
    for name, array in data.items():
        tensor = torch.tensor(array, dtype=torch.int64 if name == "indices" else getattr(torch, case.dtype))
        if name in ("x", "dy", "indices"):
            tensor = tensor.expand(case.batch, -1, -1, -1)
        tensors[name] = tensor if name == "bias" else tensor.clone(memory_format=memory_format)

    def read_result(result: torch.Tensor) -> np.ndarray:
        array = result.double().numpy()
        return array if case.direction == "filter" else array.transpose(case.permute_to_layout(0, 1, 2, 3))

    return PreparedCall((_prepare_pool if case.layer.is_pool else _prepare_convolution)(case, tensors), read_result)


def _prepare_pool(case: Case, tensors: Tensors) -> Callable[[], torch.Tensor]:
    layer, x = case.layer, tensors["x"]
    if layer.channel_window > 1:
        require_support(case.direction == "forward", "no gradient of a pool over channels from indices")
        return partial(x.unflatten(1, (layer.cout, layer.channel_window)).amax, 2)
    require_support((layer.pt, layer.pl) == (layer.pb, layer.pr), "no asymmetric padding in pools")
    if layer.family == "avgpool":
        geometry = (
            layer.window,
            layer.stride,
            (layer.pt, layer.pl),
            bool(layer.ceil_mode),
            bool(layer.count_include_pad),
        )
        if case.direction == "forward":
            return partial(functional.avg_pool2d, x, *geometry)
        return partial(torch.ops.aten.avg_pool2d_backward.default, tensors["dy"], x, *geometry, None)
    geometry = layer.window, layer.stride, (layer.pt, layer.pl), layer.dilation, bool(layer.ceil_mode)
    if case.direction == "forward":
        return partial(torch.max_pool2d, x, *geometry)
    backward = torch.ops.aten.max_pool2d_with_indices_backward.default
    return partial(backward, tensors["dy"], x, *geometry, tensors["indices"])


def _prepare_convolution(case: Case, tensors: Tensors) -> Callable[[], torch.Tensor]:
    layer, x, w = case.layer, tensors["x"], tensors["w"]
    # PyTorch pads symmetrically, so the remainder needs a padded copy.
    symmetric = min(layer.pt, layer.pb), min(layer.pl, layer.pr)
    remainder = layer.pl - symmetric[1], layer.pr - symmetric[1], layer.pt - symmetric[0], layer.pb - symmetric[0]
    pad_input = partial(functional.pad, x, remainder) if any(remainder) else lambda: x
    geometry = layer.stride, symmetric, layer.dilation
    if case.bias_relu:
        return lambda: torch.conv2d(pad_input(), w, tensors["bias"], *geometry, layer.groups).relu_()
    if case.direction == "forward":
        return lambda: torch.conv2d(pad_input(), w, None, *geometry, layer.groups)

    dy, backward = tensors["dy"], torch.ops.aten.convolution_backward.default
    arguments = w, None, *geometry, False, (0, 0), layer.groups
    if case.direction == "filter":
        return lambda: backward(dy, pad_input(), *arguments, (False, True, False))[1]
    gradient = partial(backward, dy, pad_input(), *arguments, (True, False, False))
    if any(remainder):
        return lambda: functional.pad(gradient()[0], [-side for side in remainder])
    return lambda: gradient()[0]
