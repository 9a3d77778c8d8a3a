"""`tvmconv.torch`'s forward functions on PyTorch's tensors and threads, channels-last for NHWC, with autograd off."""

from functools import partial

import torch

from benchmarks.cases import Arrays, Case
from benchmarks.libraries import PreparedCall, ours, pytorch, require_support
from tvmconv.torch import functional


def initialize_library(threads: int) -> str:
    pytorch.initialize_library(threads)
    return ours.initialize_library(threads)


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    layer, padding = case.layer, (case.layer.pt, case.layer.pl)
    require_support(padding == (layer.pb, layer.pr), "no asymmetric padding")
    require_support(layer.channel_window == 1, "no pool over channels")
    memory_format = torch.channels_last if case.layout == "NHWC" else torch.contiguous_format
    x = torch.from_numpy(data["x"]).expand(case.batch, -1, -1, -1).clone(memory_format=memory_format)
    geometry = layer.stride, padding, layer.dilation
    if layer.is_pool:
        run = partial(functional.max_pool2d, x, layer.window, *geometry, bool(layer.ceil_mode))
    else:
        w = torch.from_numpy(data["w"]).clone(memory_format=memory_format)
        run = partial(functional.conv2d, x, w, None, *geometry, layer.groups)
    run()
    fallback_reason = functional.shared_functions.fallback_reason
    require_support(fallback_reason is None, f"falls back to PyTorch: {fallback_reason}")
    return PreparedCall(run, lambda y: y.permute(case.permute_to_layout(0, 1, 2, 3)).numpy())
