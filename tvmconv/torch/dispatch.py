"""Routes a call of a `torch.nn.functional` function to a kernel, or to PyTorch."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from tvmconv.calling import calls
from tvmconv.torch import modes, operators
from tvmconv.torch.gate import Gate, has_saved_tensor_hooks, is_in_backward_pass
from tvmconv.torch.runner import Runner, runner_cache
from tvmconv.torch.translate import TRANSLATORS, translate_call
from tvmconv.workloads import Workload

Tensors = tuple[Any, ...]  # (input,) or (input, weight, bias), where bias may be None.
Settings = tuple[Any, ...]  # The other arguments, in PyTorch's order.


class Dispatcher:
    """The routing state of one layer, or of the public functions. It references no layer and no tensor."""

    def __init__(self, immediate_size_count: int = 1) -> None:
        self.gate = Gate(immediate_size_count)
        self.fallback_reason: str | None = None  # Why the latest eager call ran in PyTorch.
        self.recorded_workloads: list[Workload] | None = None  # A list while an example input runs.
        self._intercepted = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.gate.immediate_size_count,)

    def is_intercepted(self) -> bool:
        """Return whether a mode must see this call as PyTorch's own function."""
        if torch.compiler.is_compiling():
            return modes.has_intercepting_function_mode()
        intercepted = modes.has_intercepting_mode()
        # A checkpoint's recomputation takes the route of its forward pass, so that it saves the same tensors.
        if intercepted != self._intercepted and not (is_in_backward_pass() and has_saved_tensor_hooks()):
            self._intercepted = intercepted
        if self._intercepted:
            self.fallback_reason = "under a TorchFunctionMode or TorchDispatchMode"
        return self._intercepted

    def dispatch(self, name: str, tensors: Tensors, settings: Settings) -> Any:
        """Return the result of `torch.nn.functional.<name>(*tensors, *settings)`."""
        compiling = torch.compiler.is_compiling()
        has_mode = compiling or torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
        if not ((has_mode or self._intercepted) and self.is_intercepted()):
            result = _get_unsupported_reason(tensors)
            if result is None:
                if len(tensors) > 1 and torch.is_autocast_enabled("cpu"):  # Autocast applies to no pool.
                    tensors = tuple([_apply_autocast(tensor) for tensor in tensors])
                run = _trace_call if compiling else self._run_kernel
                spatial_rank = TRANSLATORS[name].spatial_rank
                if spatial_rank == 2 and tensors[0].dim() == 4:
                    result = run(name, tensors, settings, True)
                else:
                    result = _run_unsqueezed(run, name, tensors, settings, spatial_rank)
            reason = result if type(result) is str else None
            if not compiling:
                self.fallback_reason = reason
            if reason is None:
                return result
        return getattr(F, name)(*tensors, *settings)

    def _run_kernel(self, name: str, tensors: Tensors, settings: Settings, batched: bool) -> Any:
        """Return the result for tensors with 4 axes, or the reason for a fallback."""
        requires_grad = tensors[0].requires_grad and torch.is_grad_enabled()
        metadata = tuple([None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors])
        settings_key = _create_settings_key(settings)
        key = self, name, metadata, settings_key, batched, requires_grad
        try:
            runner = runner_cache.get(key)
        except TypeError:
            return "an argument is not an int or a sequence of ints"
        if runner is None:
            x = tensors[0]
            signature = name, x.shape[1], x.dtype, x.stride(1) == 1, metadata[1:], settings_key
            # In deterministic mode the route, and so the rounding, must not depend on earlier calls.
            force = self.recorded_workloads is not None or torch.are_deterministic_algorithms_enabled()
            if x.numel() and not self.gate.admit_size(signature, x.shape[2:], force=force):
                return "a new image size, which has not recurred often enough to be compiled"
            op = translate_call(name, metadata, settings, batched, requires_grad)
            runner = op if isinstance(op, str) else Runner(op)
            calls.store_call(runner_cache, key, runner)  # type: ignore[arg-type]
        if isinstance(runner, str):
            return runner
        if self.recorded_workloads is not None:
            self.recorded_workloads.append(runner.op)
        input_count = len(runner.inputs)
        result = operators.call_kernel(runner, tensors[:input_count])
        return operators.finish_result(result, tensors[input_count:], runner.has_workspace)


def _trace_call(name: str, tensors: Tensors, settings: Settings, batched: bool) -> Any:
    # The module imports PyTorch's compiler, which takes seconds. Dynamo cannot trace a `lazy` import.
    from tvmconv.torch import tracing

    return tracing.trace_call(name, tensors, settings, batched)


def _run_unsqueezed(run: Callable[..., Any], name: str, tensors: Tensors, settings: Settings, spatial_rank: int) -> Any:
    """Add the missing batch and height axes to `tensors`, call `run`, and remove those axes from its result."""
    leading_axis_count = tensors[0].dim() - spatial_rank
    if leading_axis_count not in (1, 2) or (len(tensors) > 1 and tensors[1].dim() != spatial_rank + 2):
        return "input or weight has the wrong number of axes"
    images, added_axes, batched = list(tensors), [], leading_axis_count == 2
    if not batched:
        images[0] = images[0].unsqueeze(0)
        added_axes.append(0)
    if spatial_rank == 1:
        images[:2] = [tensor.unsqueeze(2) for tensor in images[:2]]
        added_axes.append(2)
    result = run(name, tuple(images), settings, batched)
    if isinstance(result, tuple):
        return tuple([output.squeeze(added_axes) for output in result])
    return result if isinstance(result, str) else result.squeeze(added_axes)


def _create_settings_key(settings: Settings) -> Hashable:
    """Return a cache key that distinguishes 1, 1.0 and True, which compare equal."""
    key: list[Any] = []
    for value in settings:
        if type(value) is int:
            key.append(value)
        elif isinstance(value, (tuple, list)):
            for element in value:
                if type(element) is not int:
                    key.append((*value, *map(type, value)))
                    break
            else:
                key.append(tuple(value))
        else:
            key.append((type(value), value))
    return tuple(key)


def _apply_autocast(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype("cpu"))


def _get_unsupported_reason(tensors: Tensors) -> str | None:
    for tensor in tensors[:2] if tensors[-1] is None else tensors:
        if type(tensor) not in operators.BASE_TENSOR_TYPES:
            return "a subclass of Tensor, or no tensor"
        if not tensor.is_cpu:
            return "not on the CPU"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "not a strided tensor"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "under torch.func or forward-mode differentiation"
    return "under the tracer of torch.onnx.export" if torch._C._is_tracing() else None
