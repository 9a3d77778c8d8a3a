"""The table of supported layer classes, each with an equivalent of the method that calls `torch.nn.functional`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from tvmconv.torch.dispatch import Dispatcher
from tvmconv.torch.translate import DENSE_CHANNEL_LIMIT, DENSE_REASON


def _run_convolution(
    dispatcher: Dispatcher, name: str, layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        input, padding = F.pad(input, layer._reversed_padding_repeated_twice, mode=layer.padding_mode), 0
    return dispatcher.dispatch(name, (input, weight, bias), (layer.stride, padding, layer.dilation, layer.groups))


def _run_max_pool(dispatcher: Dispatcher, name: str, layer: Any, input: Tensor) -> Any:
    settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode, layer.return_indices
    return dispatcher.dispatch(name, (input,), settings)


class LayerType(NamedTuple):
    """The method `method_name` of a layer class calls `torch.nn.functional.<function_name>`.

    `fast_path` is an optional equivalent of that method, which saves the overhead of a TorchFunctionMode.
    """

    function_name: str
    description: str
    method_name: str = "forward"
    fast_path: Callable[..., Any] | None = None


LAYER_TYPES: dict[type, LayerType] = {
    nn.AvgPool2d: LayerType("avg_pool2d", "an average pool"),
    nn.Conv1d: LayerType("conv1d", "a {grouping} convolution", "_conv_forward", _run_convolution),
    nn.Conv2d: LayerType("conv2d", "a {grouping} convolution", "_conv_forward", _run_convolution),
    nn.ConvTranspose1d: LayerType("conv_transpose1d", "a {grouping} transposed convolution"),
    nn.ConvTranspose2d: LayerType("conv_transpose2d", "a {grouping} transposed convolution"),
    nn.MaxPool1d: LayerType("max_pool1d", "a max-pool", fast_path=_run_max_pool),
    nn.MaxPool2d: LayerType("max_pool2d", "a max-pool", fast_path=_run_max_pool),
}

# The report also lists the unsupported convolutions and max-pools.
_LISTED_CLASSES = *LAYER_TYPES, nn.modules.conv._ConvNd, nn.modules.pooling._MaxPoolNd


def find_base_class(layer_class: type) -> type | None:
    """Return the key of `LAYER_TYPES` that `layer_class` derives from, or None."""
    return next((base for base in layer_class.__mro__ if base in LAYER_TYPES), None)


def list_layers(model: nn.Module) -> list[tuple[str, Any]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return [(name, layer) for name, layer in model.named_modules() if isinstance(layer, _LISTED_CLASSES)]


def get_unsupported_reason(layer: Any) -> str | None:
    """Return why no input of `layer` would run on a kernel, or None."""
    if find_base_class(type(layer)) is None:
        return f"there is no kernel for {type(layer).__name__}"
    is_dense = isinstance(layer, nn.modules.conv._ConvNd) and layer.groups == 1
    return DENSE_REASON if is_dense and min(layer.in_channels, layer.out_channels) >= DENSE_CHANNEL_LIMIT else None


def describe_layer(layer: Any) -> str:
    base = find_base_class(type(layer))
    assert base is not None
    grouping = None
    if isinstance(layer, nn.modules.conv._ConvNd):
        grouping = "narrow dense" if layer.groups == 1 else "grouped"
        if layer.groups == layer.in_channels > 1:
            grouping = "depthwise"
    return LAYER_TYPES[base].description.format(grouping=grouping)
