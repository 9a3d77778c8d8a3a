"""Whole models: accelerating and restoring them, and listing their workloads."""

import contextlib
import re
from dataclasses import replace
from typing import Any

from torch import nn

from tvmconv.compiler.kernel import build
from tvmconv.torch.example import record_workloads
from tvmconv.torch.interception import create_dispatcher, get_dispatcher, set_dispatcher
from tvmconv.torch.layers import get_unsupported_reason, list_layers
from tvmconv.torch.runner import get_gradient_rules
from tvmconv.workloads import CONV_TASKS, MaxPool2d, Workload


def accelerate[Model: nn.Module](model: Model, example_input: Any = None) -> Model:
    """Route the supported convolutions and pools of `model` to tvmconv's kernels, in place, and return it.

    `example_input` is the model's argument, a tuple of arguments or a dict of keywords. With it the kernels compile
    now, and in training mode so do those of the gradients.
    """
    with contextlib.ExitStack() as rollback:
        _install_dispatchers(model, rollback, keep_existing=True)
        if example_input is not None:
            for op in _collect_workloads(model, example_input, model.training).values():
                build(op).function(threads="torch")
        rollback.pop_all()
    return model


def restore[Model: nn.Module](model: Model) -> Model:
    """Undo `accelerate`, in place, and return `model`."""
    for _, layer in list_layers(model):
        set_dispatcher(layer, None)
    return model


def workloads(model: nn.Module, example_input: Any, *, training: bool = False) -> dict[str, Workload]:
    """Return the workloads that the accelerated model runs for `example_input`, by C identifier.

    With `training`, they are those of a training step. `model` need not be accelerated, and is not modified.
    """
    with contextlib.ExitStack() as rollback:
        _install_dispatchers(model, rollback, keep_existing=False)
        return _collect_workloads(model, example_input, training)


def _install_dispatchers(model: nn.Module, rollback: contextlib.ExitStack, *, keep_existing: bool) -> None:
    for _, layer in list_layers(model):
        existing = get_dispatcher(layer)
        if not get_unsupported_reason(layer) and not (existing and keep_existing):
            rollback.callback(set_dispatcher, layer, existing)
            set_dispatcher(layer, create_dispatcher(layer))


def _collect_workloads(model: nn.Module, example_input: Any, training: bool) -> dict[str, Workload]:
    workloads_by_name: dict[str, Workload] = {}
    for layer_name, forward in record_workloads(model, example_input):
        identifier = re.sub(r"^(?![A-Za-z])", "layer", re.sub(r"\W", "_", layer_name, flags=re.ASCII))
        for suffix, op in (_get_training_workloads(forward) if training else {"": forward}).items():
            name = identifier + suffix
            while workloads_by_name.setdefault(name, op) != op:  # One layer, called with several sizes.
                name += "_again"
    return workloads_by_name


def _get_training_workloads(op: Workload) -> dict[str, Workload]:
    """Return the forward and backward workloads of a training step, by name suffix."""
    if "float" not in op.inputs[0].dtype:
        return {"": op}
    if isinstance(op, MaxPool2d):
        op = replace(op, return_workspace=not op.return_indices)
    suffixes = ("_grad_input", "_grad_filter") if op.task in CONV_TASKS else ("_grad",)
    return {"": op} | {suffix: rule.op for suffix, rule in zip(suffixes, get_gradient_rules(op), strict=True) if rule}
