"""Migrates the accelerated models that release 0.1.0 pickled. Those pickles name the classes and the function here.

A layer in such a pickle has a patch as its `forward` or `_conv_forward` attribute, and the patch references the layer.
"""

from typing import Any

from tvmconv.torch import interception


class Patch:
    attribute = "forward"

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.layer, self.hidden = state["layer"], state["hidden"]
        if vars(self.layer):
            self._migrate_layer()
        else:  # The patch is part of the layer's state, which pickle passes to this attribute next.
            vars(self.layer)["__setstate__"] = self._load_layer

    def _load_layer(self, state: Any) -> None:
        del vars(self.layer)["__setstate__"]
        self.layer.__setstate__(state)
        self._migrate_layer()

    def _migrate_layer(self) -> None:
        attributes = vars(self.layer)
        attributes.pop("__prepare_scriptable__", None)
        if attributes.get(self.attribute) is self:
            del attributes[self.attribute]
            if self.hidden is not None:
                attributes[self.attribute] = self.hidden
        interception.set_dispatcher(self.layer, interception.create_dispatcher(self.layer))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the method that the patch replaced. Another library's wrapper in the pickle may reference the patch."""
        if self.hidden is not None:
            return self.hidden(*args, **kwargs)
        return getattr(type(self.layer), self.attribute)(self.layer, *args, **kwargs)


class ConvPatch(Patch):
    attribute = "_conv_forward"


PoolPatch = SubclassPatch = Patch
_refuse_scripting = None  # The value of `__prepare_scriptable__`, which the migration removes.
