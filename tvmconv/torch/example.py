"""Runs an accelerated model on an example input to record its workloads, without changing the model's state."""

import contextlib
import copy
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from tvmconv.torch.interception import get_dispatcher
from tvmconv.torch.layers import list_layers
from tvmconv.workloads import Workload


def record_workloads(model: nn.Module, example_input: Any) -> list[tuple[str, Workload]]:
    """Return the layer name and the workload of each kernel call."""
    dispatchers = {name: dispatcher for name, layer in list_layers(model) if (dispatcher := get_dispatcher(layer))}
    try:
        for dispatcher in dispatchers.values():
            dispatcher.recorded_workloads = []
        with torch.no_grad(), _isolate_state(model):
            example_input = _copy_state(example_input, {})
            if isinstance(example_input, Mapping):
                model(**example_input)
            elif isinstance(example_input, tuple):
                model(*example_input)
            else:
                model(example_input)
        return [(name, op) for name, dispatcher in dispatchers.items() for op in dispatcher.recorded_workloads or ()]
    finally:
        for dispatcher in dispatchers.values():
            dispatcher.recorded_workloads = None


def _copy_state(value: Any, copies: dict[int, Any]) -> Any:
    """Copy tensors and built-in containers recursively, and share all other objects. `copies` preserves aliasing."""
    if id(value) in copies:
        return copies[id(value)]
    result: Any
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        result = copies[id(value)] = copy.deepcopy(value) if isinstance(value, nn.Parameter) else value.detach().clone()
        result.__dict__ = vars(value) | vars(result)
    elif type(value) in (dict, OrderedDict, defaultdict, list, deque):
        result = copies[id(value)] = copy.copy(value)
        for key, element in value.items() if isinstance(value, dict) else enumerate(value):
            result[key] = _copy_state(element, copies)
    elif type(value) is tuple:
        result = tuple(_copy_state(element, copies) for element in value)
    else:
        result = value.copy() if type(value) in (set, np.ndarray) else value
    return result


def _replace_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


@contextlib.contextmanager
def _isolate_state(model: nn.Module) -> Iterator[None]:
    """Within the block, `model` is in evaluation mode and has copies of its attributes, and the RNGs are forked.

    Evaluation mode alone is insufficient: quantisation observers, for example, update their buffers in any mode.
    """
    copies: dict[int, Any] = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for module in list(model.modules()):
            stack.callback(setattr, module, "training", module.training)
            # A lazy module's first call changes its class and removes its hooks, so its initialisation is kept.
            if not isinstance(module, nn.modules.lazy.LazyModuleMixin):
                attributes = dict(vars(module))
                stack.callback(_replace_attributes, module, attributes)
                _replace_attributes(module, {name: _copy_state(value, copies) for name, value in attributes.items()})
            module.training = False
        yield
