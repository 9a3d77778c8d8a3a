"""Detects the PyTorch modes that observe or replace operators, and so must not be bypassed by a direct kernel call."""

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext


class TransparentMode(TorchFunctionMode):
    """The base class of tvmconv's own modes, which change no result."""


def has_intercepting_function_mode() -> bool:
    # DeviceContext is `torch.set_default_device`, which affects factory functions only.
    return not all(isinstance(mode, (TransparentMode, DeviceContext)) for mode in _get_current_function_mode_stack())


def has_intercepting_mode() -> bool:
    """Return whether a TorchDispatchMode or TorchFunctionMode is active. Tracers such as `make_fx` use them."""
    if torch._C._len_torch_dispatch_stack():
        return True
    return torch._C._len_torch_function_stack() > 0 and has_intercepting_function_mode()
