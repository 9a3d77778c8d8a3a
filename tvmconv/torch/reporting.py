"""Reports which of a model's layers run on tvmconv's kernels."""

from typing import NamedTuple

from torch import nn

from tvmconv.terminal import escape_control_characters
from tvmconv.torch.interception import get_dispatcher
from tvmconv.torch.layers import describe_layer, get_unsupported_reason, list_layers


class LayerReport(NamedTuple):
    taken: bool
    reason: str


class Report(dict[str, LayerReport]):
    """A model's convolutions and pools, by name. It prints as a table."""

    def __str__(self) -> str:
        names = [escape_control_characters(name) for name in self]
        width = max(map(len, names), default=0)
        rows = [
            f"{name:{width}}  {'tvmconv' if taken else 'PyTorch'}  {reason}"
            for name, (taken, reason) in zip(names, self.values(), strict=True)
        ]
        return "\n".join([*rows, f"{sum(layer.taken for layer in self.values())} of {len(self)} layers taken"])


def report(model: nn.Module) -> Report:
    """Return which layers run on a kernel, and why the others do not. A layer that has run reports its latest call."""
    return Report((name, _create_layer_report(layer)) for name, layer in list_layers(model))


def _create_layer_report(layer: nn.Module) -> LayerReport:
    dispatcher = get_dispatcher(layer)
    if dispatcher is None:
        return LayerReport(False, get_unsupported_reason(layer) or "not accelerated")
    if not all(parameter.is_cpu for parameter in layer.parameters()):
        return LayerReport(False, "not on the CPU")
    if dispatcher.fallback_reason:
        return LayerReport(False, dispatcher.fallback_reason)
    return LayerReport(True, describe_layer(layer))
