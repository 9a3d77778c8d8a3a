"""Routes an accelerated layer's `torch.nn.functional` calls to its dispatcher.

An accelerated layer differs from a stock one by one attribute, a `LayerDispatcher`, which does not reference the layer.
The method that reads it is a wrapper on the class, so Python binds `self`: a shallow copy or a replica runs with its
own parameters and settings, and there is no reference cycle. Without the attribute, the wrapper calls the original.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.overrides import _get_current_function_mode

from tvmconv.torch.functional import Functions
from tvmconv.torch.layers import LAYER_TYPES, LayerType, find_base_class
from tvmconv.torch.modes import TransparentMode
from tvmconv.torch.translate import TRANSLATORS

# For each function that a TorchFunctionMode may receive: the method of `Functions`, and the keywords that it implies.
_REDIRECTED_FUNCTIONS: dict[Any, tuple[str, dict[str, Any]]] = {
    **{getattr(F, name): (name, {}) for name in TRANSLATORS},
    torch.max_pool1d: ("max_pool1d", {}),
    torch.max_pool2d: ("max_pool2d", {}),
    F.max_pool1d_with_indices: ("max_pool1d", {"return_indices": True}),
    F.max_pool2d_with_indices: ("max_pool2d", {"return_indices": True}),
}


class LayerDispatcher(Functions):
    """The dispatcher of a layer of `layer_class`. Creating one, as unpickling does, wraps the methods of that class."""

    def __init__(self, layer_class: type) -> None:
        super().__init__()
        self.layer_class = layer_class
        _wrap_class(layer_class)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerDispatcher, (self.layer_class,)


class RedirectMode(TransparentMode):
    """Sends the supported functions to `dispatcher`, and all others to PyTorch."""

    def __init__(self, dispatcher: LayerDispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for function, (name, implied_keywords) in _REDIRECTED_FUNCTIONS.items():
            if func is function and not self.dispatcher.is_intercepted():
                return getattr(self.dispatcher, name)(*args, **{**kwargs, **implied_keywords})
        return func(*args, **kwargs)


def _call_redirected(dispatcher: LayerDispatcher, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode = _get_current_function_mode()
    if isinstance(mode, RedirectMode) and mode.dispatcher is dispatcher:  # A subclass has called its base class.
        return function(*args, **kwargs)
    with RedirectMode(dispatcher):
        return function(*args, **kwargs)


def _wrap_method(owner: Any, method_name: str, layer_type: LayerType | None) -> None:
    """Wrap a method that `owner` defines. `layer_type` is None if `owner` is not PyTorch's own class."""
    original = vars(owner)[method_name]
    if not inspect.isfunction(original) or hasattr(original, "_tvmconv_wrapper"):
        return
    fast_path, function_name = None, None
    # The fast path is no equivalent of a method that another library has replaced.
    if layer_type and original.__globals__["__name__"] == owner.__module__:
        fast_path, function_name = layer_type.fast_path, layer_type.function_name

    @functools.wraps(original)
    def call_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._tvmconv_dispatcher
        if dispatcher is None:
            return original(self, *args, **kwargs)
        if fast_path is None or torch._C._len_torch_function_stack():
            return _call_redirected(dispatcher, original, self, *args, **kwargs)
        return fast_path(dispatcher, function_name, self, *args, **kwargs)

    vars(call_method)["_tvmconv_wrapper"] = True
    owner._tvmconv_dispatcher = None
    setattr(owner, method_name, call_method)


def _wrap_class(layer_class: type) -> None:
    base = find_base_class(layer_class)
    assert base is not None
    layer_type = LAYER_TYPES[base]
    _wrap_method(base, layer_type.method_name, layer_type)
    for method_name in "forward", layer_type.method_name:
        owner = next(candidate for candidate in layer_class.__mro__ if method_name in vars(candidate))
        if owner is not base:
            _wrap_method(owner, method_name, None)


class RedirectedForward:
    """Wraps a `forward` that another library has set on the instance, which hides the wrapper on the class."""

    def __init__(self, dispatcher: LayerDispatcher, forward: Callable[..., Any]) -> None:
        self.dispatcher = dispatcher
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call_redirected(self.dispatcher, self.__wrapped__, *args, **kwargs)


def create_dispatcher(layer: nn.Module) -> LayerDispatcher:
    return LayerDispatcher(type_before_parametrizations(layer))


def get_dispatcher(layer: nn.Module) -> LayerDispatcher | None:
    return vars(layer).get("_tvmconv_dispatcher")


def set_dispatcher(layer: nn.Module, dispatcher: LayerDispatcher | None) -> None:
    """Accelerate `layer` with `dispatcher`, or restore it if that is None."""
    attributes = vars(layer)
    attributes.pop("_tvmconv_dispatcher", None)
    if isinstance(attributes.get("forward"), RedirectedForward):
        attributes["forward"] = attributes["forward"].__wrapped__
    if dispatcher is not None:
        attributes["_tvmconv_dispatcher"] = dispatcher
        if "forward" in attributes:
            attributes["forward"] = RedirectedForward(dispatcher, attributes["forward"])
