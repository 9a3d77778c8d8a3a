"""Decides which image sizes to compile, so that a model with varying shapes does not compile on every call."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

# One compilation costs about as much time as the kernel saves in this many calls of a large layer.
COMPILE_THRESHOLD_CALLS = 100
MAX_COMPILED_SIZES = 16
MAX_PENDING_SIZES = 256
MAX_SIGNATURES = 512


def has_saved_tensor_hooks() -> bool:
    """Return whether saved-tensor hooks are active, as they are under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


@dataclass
class SizeHistory:
    """The image sizes seen with one call signature."""

    admitted: set[Hashable] = field(default_factory=set)
    call_counts: dict[Hashable, int] = field(default_factory=dict)


class Gate:
    """Admits the first `immediate_size_count` sizes of each call signature at once, and later ones when they recur."""

    def __init__(self, immediate_size_count: int = 1) -> None:
        self.immediate_size_count = immediate_size_count
        self.histories: dict[Hashable, SizeHistory] = {}

    def admit_size(self, signature: Hashable, size: Hashable, *, force: bool = False) -> bool:
        """Count one call, and return whether `size` is to be compiled. `force` admits it unconditionally."""
        if signature not in self.histories and len(self.histories) >= MAX_SIGNATURES:
            self.histories.clear()
        history = self.histories.setdefault(signature, SizeHistory())
        admitted, call_counts = history.admitted, history.call_counts
        if force or size in admitted or len(admitted) < self.immediate_size_count:
            admitted.add(size)
            return True
        if len(admitted) >= MAX_COMPILED_SIZES:
            return False
        if size not in call_counts and len(call_counts) >= MAX_PENDING_SIZES:
            call_counts.clear()
        call_count = call_counts[size] = call_counts.get(size, 0) + 1
        if call_count < COMPILE_THRESHOLD_CALLS:
            return False
        if not has_saved_tensor_hooks():
            admitted.add(size)
            return True
        # A checkpoint's recomputation must save the same tensors as its forward pass: admit after the backward pass.
        if is_in_backward_pass():
            torch.autograd.Variable._execution_engine.queue_callback(lambda: admitted.add(size))
        return False
