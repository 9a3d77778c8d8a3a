"""Scratch buffers that hold a copy of one region of an image."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..ir.builder import Builder, Index, Variable, View, as_expr
from ..ir.expressions import Expr
from ..ir.machine import LINE_BYTES, Machine, get_item_size, get_register_dtype
from ..microkernels.copy import emit_copy
from ..microkernels.tasks import Region

# Lines at a multiple of this stride map to a few sets of the cache, and cause conflict misses.
CONFLICT_STRIDE_BYTES = 256


@dataclass(frozen=True)
class ScratchImage:
    """The layout of a region of `extents` (rows, columns, channels) in scratch."""

    name: str
    extents: tuple[int, int, int]
    channels_last: bool

    def allocate_views(self, builder: Builder, dtypes: Sequence[str]) -> list[View]:
        """Allocate one buffer for each of `dtypes`. Their strides are equal, since a tile uses one offset for all."""
        dtypes = list(map(get_register_dtype, dtypes))
        item_size, size, strides = max(map(get_item_size, dtypes)), 1, [0, 0, 0]
        for axis in (2, 1, 0) if self.channels_last else (1, 0, 2):
            strides[axis] = size + LINE_BYTES // item_size * (size * item_size % CONFLICT_STRIDE_BYTES == 0)
            size = strides[axis] * self.extents[axis]
        return [builder.allocate_scratch(dtype, size, self.name).with_strides(strides) for dtype in dtypes]


class ScratchKey:
    """Identifies the contents of a thread's scratch buffer, so that it is refilled only when they change."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._key = builder, Variable(builder, as_expr(-1), "scratch_key")

    @contextmanager
    def open_if_changed(self, key: Index) -> Iterator[None]:
        with self._builder.open_if(self._key.value != as_expr(key)):
            self._key.set(as_expr(key))
            yield


def copy_input_region(
    builder: Builder,
    machine: Machine,
    region: Region,
    scratch: View,
    image: View,
    convert: Callable[[Expr], Expr] | None = None,
) -> None:
    source = builder.move_view(image, *region.input_origin, 0)
    emit_copy(builder, machine, scratch, source, region.grid.input_extents, convert=convert)


def view_as_image(builder: Builder, scratch: View, origin: Sequence[Index]) -> View:
    """Return `scratch`, which holds the region at `origin`, with the coordinates of the whole image."""
    return builder.move_view(scratch, -origin[0], -origin[1], 0)
