"""The state of a PyTorch tensor that DLPack does not export. Each function accepts any other value too."""

import sys
from typing import Any

lazy import torch


def _is_tensor(value: Any) -> bool:
    # Without PyTorch in sys.modules there are no tensors, and it need not be installed.
    return sys.modules.get("torch") is not None and isinstance(value, torch.Tensor)


def _is_lazy(tensor: Any) -> bool:
    """Whether PyTorch negates, conjugates or zeroes the values only when an operator reads them."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def _check_storage(name: str, tensor: Any) -> None:
    """Rejects wrappers, such as masked, fake and distributed tensors. DLPack would export uninitialised memory."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch._is_functional_tensor(tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__} that wraps its values, but must be a dense tensor")


def materialize_input(name: str, value: Any) -> Any:
    """Returns `value`, or a copy if it is a tensor whose memory differs from its values."""
    if not _is_tensor(value):
        return value
    _check_storage(name, value)
    return value.clone() if _is_lazy(value) else value


def check_output(value: Any) -> None:
    """Rejects a tensor that cannot be updated in place through its memory."""
    if not _is_tensor(value):
        return
    _check_storage("out", value)
    if _is_lazy(value):
        raise ValueError("out is a lazily negated, conjugated or zeroed tensor, but its memory must hold its values")
    if value.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out is an inference tensor, which is read-only outside torch.inference_mode()")


def increment_version(value: Any) -> None:
    """Records an in-place update, so that autograd rejects a backward pass that saved the previous values."""
    if _is_tensor(value):
        torch.autograd.graph.increment_version(value)
