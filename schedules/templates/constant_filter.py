"""Packs a constant filter at compile time, in the layout that a task otherwise creates in its scratch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..ir.builder import View
from ..microkernels.channels import PackedFilter


@dataclass(frozen=True, eq=False)
class ConstantFilter:
    """The chunks follow each other. `strides` are those of `Window.filter_strides`."""

    tensor: Any
    strides: tuple[int, ...]
    layout: PackedFilter

    @property
    def size(self) -> int:
        return self.layout.size * self.layout.channels.chunk_count

    def pack(self, array: np.ndarray) -> np.ndarray:
        weights, packed = np.ascontiguousarray(array).reshape(-1), np.zeros(self.size, array.dtype)
        source, target = View(None, array.dtype.name, self.strides), View(None, array.dtype.name)
        for chunk in range(self.layout.channels.chunk_count):
            origin = source.get_offset(0, 0, 0, *self.layout.channels.get_origin(chunk))
            views = target.add_offset(chunk * self.layout.size), source.add_offset(origin)
            for target_region, source_region, extents in self.layout.iterate_copies(*views):
                _view_region(packed, target_region, extents)[...] = _view_region(weights, source_region, extents)
        return packed


def _view_region(array: np.ndarray, view: View, extents: tuple[int, ...]) -> np.ndarray:
    return as_strided(array[view.origin :], extents, [stride * array.itemsize for stride in view.strides])
