"""The registered operators, and autograd for them and for direct kernel calls.

An operator's dispatch takes longer than a small kernel, so it is used only where PyTorch must see the call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tvmconv.torch.modes import has_intercepting_mode
from tvmconv.torch.runner import Runner
from tvmconv.workloads import CONV_TASKS

BASE_TENSOR_TYPES = Tensor, torch.nn.Parameter


def _drop_none(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _run_job(job: str, tensors: Sequence[Tensor], output_count: int) -> Any:
    """Validate the arguments of a registered operator, which any caller may supply, and run its kernel."""
    runner = Runner.from_job(job)
    if (len(tensors), output_count) != (len(runner.inputs), len(runner.outputs)):
        raise TypeError(
            f"the {runner.op.task} job has {len(runner.inputs)} inputs and {len(runner.outputs)} outputs, "
            f"but the operator call has {len(tensors)} and {output_count}"
        )
    runner.check_inputs(tensors)
    return runner(*tensors)


@torch.library.custom_op("tvmconv::run", mutates_args=(), device_types="cpu")
def run(job: str, first: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> Tensor:
    """Run a workload that has one output."""
    return _run_job(job, _drop_none(first, second, third), 1)


@torch.library.custom_op("tvmconv::pool_with_winners", mutates_args=(), device_types="cpu")
def pool_with_winners(job: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """Run a max-pool that also returns its argmax, as indices or as a workspace."""
    return _run_job(job, [x], 2)


def call_kernel(runner: Runner, tensors: Sequence[Tensor]) -> Any:
    """Run a workload differentiably, by the cheapest route that is valid for `tensors`."""
    requires_grad, direct = False, not has_intercepting_mode()
    for tensor in tensors:
        requires_grad |= tensor.requires_grad
        # Autograd creates batched and all-zero gradients that have no storage.
        direct = (
            direct
            and type(tensor) in BASE_TENSOR_TYPES
            and torch._C._has_storage(tensor)
            and not tensor._is_zerotensor()
        )
    if not direct:
        return (run if len(runner.outputs) == 1 else pool_with_winners)(runner.job, *tensors)
    if requires_grad and torch.is_grad_enabled():
        return KernelFunction.apply(runner, *tensors)
    return runner(*tensors)


def finish_result(result: Any, unused_inputs: Sequence[Tensor | None], has_workspace: bool) -> Any:
    """Convert a kernel's result to the function's: drop a workspace, and add a bias that the kernel did not take."""
    if has_workspace:
        return result[0]
    if unused_inputs and unused_inputs[0] is not None:
        return result.add_(unused_inputs[0].view(-1, 1, 1))
    return result


def _save_for_backward(ctx: Any, runner: Runner, inputs: Sequence[Tensor], output: Any) -> None:
    """Save only the tensors that the required gradients read."""
    values = *inputs[: len(runner.gradient_rules)], None, output[1] if isinstance(output, tuple) else None
    saved: list[Tensor | None] = [None] * len(values)
    for index, rule in enumerate(runner.gradient_rules):
        if rule and inputs[index].requires_grad:
            for source in rule.sources:
                saved[source] = values[source]
    ctx.runner = runner
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)  # Otherwise autograd allocates a zero gradient for the argmax.


def _compute_gradients(ctx: Any, cotangent: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs_gradient = ctx.needs_input_grad[1:]
    gradients: list[Tensor | None] = [None] * len(needs_gradient)
    if cotangent is not None:
        runner: Runner = ctx.runner
        rule_count = len(runner.gradient_rules)
        if torch._C._has_storage(cotangent):  # One copy of an expanded gradient serves every kernel.
            cotangent = cotangent.contiguous(memory_format=runner.outputs[0].memory_format)
        values = list(ctx.saved_tensors)
        values[rule_count] = cotangent
        for index, rule in enumerate(runner.gradient_rules):
            if rule and needs_gradient[index]:
                gradients[index] = call_kernel(rule.runner, [values[source] for source in rule.sources])
        if any(needs_gradient[rule_count:]):  # The bias.
            gradients[rule_count] = cotangent.sum((0, 2, 3))
    return None, *gradients


class KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: Runner, *inputs: Tensor) -> Any:
        output = runner(*inputs)
        _save_for_backward(ctx, runner, inputs, output)
        return output

    backward = staticmethod(_compute_gradients)


def _allocate_fake_outputs(job: str, first: Tensor, *_: Tensor | None) -> Any:
    return Runner.from_job(job).allocate_outputs(first.shape[0])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save_for_backward(ctx, Runner.from_job(inputs[0]), _drop_none(*inputs[1:]), output)


for _operator in run, pool_with_winners:
    _operator.register_fake(_allocate_fake_outputs)
    _operator.register_autograd(_compute_gradients, setup_context=_setup_context)


@register_flop_formula(torch.ops.tvmconv.run)
def _count_flops(job: str, first_shape: Sequence[int], *_: Any, **__: Any) -> int:
    op = Runner.from_job(job).op
    return op.flops * first_shape[0] if op.task in CONV_TASKS else 0  # PyTorch counts no FLOPs for pooling.
