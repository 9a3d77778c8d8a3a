"""Divides the loops of a `LoopNest` into blocks, and blocks into tiles that are each one vector."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..analysis.loop_nest import Loop
from ..ir.affine import AffineVector
from ..ir.builder import Builder, Index, as_expr, emit_max, emit_min, unravel_index
from ..ir.integers import ceil_div, round_up

type Range = tuple[Index, Index]


@dataclass(frozen=True, eq=False)
class Segment:
    """`size` consecutive iterations of `loop`, from `start`, which is a multiple of `alignment`."""

    loop: Loop
    start: Index
    size: int = 1
    alignment: int = 1


# The lanes of a tile are its points in row-major order.
type Tile = tuple[Segment, ...]


def get_coordinates(tile: Tile) -> list[AffineVector]:
    """Return the value of each loop's variable in each lane."""
    sizes = [segment.size for segment in tile]
    grid = np.indices(sizes).reshape(len(sizes), math.prod(sizes))
    return [AffineVector.from_index(s.start, steps, s.alignment) for s, steps in zip(tile, grid, strict=True)]


def get_offsets(tile: Tile, strides: Sequence[int]) -> AffineVector:
    offsets = AffineVector.from_index(0)
    for coordinate, stride in zip(get_coordinates(tile), strides, strict=True):
        offsets = offsets.add(coordinate.scale(stride))
    return offsets


@dataclass(frozen=True, eq=False)
class Tiling:
    """Each block size is a multiple of the tile size, or the whole extent."""

    loops: tuple[Loop, ...]
    tile_sizes: tuple[int, ...]
    block_sizes: tuple[int, ...]

    @staticmethod
    def create(loops: Sequence[Loop], tile_sizes: Sequence[int], block_sizes: Sequence[int]) -> Tiling:
        """Clamp the sizes to the extents, and round the blocks up to whole tiles."""
        tiles = [clamp_to_extent(size, loop) for size, loop in zip(tile_sizes, loops, strict=True)]
        triples = zip(block_sizes, tiles, loops, strict=True)
        blocks = [clamp_to_extent(round_up(max(block, 1), tile), loop) for block, tile, loop in triples]
        return Tiling(tuple(loops), tuple(tiles), tuple(blocks))

    @property
    def lane_count(self) -> int:
        return math.prod(self.tile_sizes)

    @property
    def block_counts(self) -> list[Index]:
        return [
            emit_max(ceil_div(loop.extent, size), 0) for loop, size in zip(self.loops, self.block_sizes, strict=True)
        ]

    @property
    def block_count(self) -> Index:
        return math.prod(self.block_counts)

    @property
    def tile_counts(self) -> list[int]:
        """The maximum number of tiles of a block along each loop."""
        return [ceil_div(block, tile) for block, tile in zip(self.block_sizes, self.tile_sizes, strict=True)]

    @property
    def slot_counts(self) -> list[int]:
        """Like `tile_counts`, with the single points that end a loop of symbolic extent."""
        triples = zip(self.tile_counts, self.tile_sizes, self.loops, strict=True)
        return [count if isinstance(loop.extent, int) else count + max(size - 2, 0) for count, size, loop in triples]

    @property
    def is_one_block(self) -> bool:
        return all(isinstance(count, int) and count == 1 for count in self.block_counts)

    def emit_block_ranges(self, builder: Builder, block_index: Index) -> list[Range]:
        coordinates = unravel_index(builder, block_index, self.block_counts) if self.loops else []
        ranges = []
        for loop, size, coordinate in zip(self.loops, self.block_sizes, coordinates, strict=True):
            start = builder.bind_index(coordinate * size, "start")
            is_whole = size == 1 or (isinstance(loop.extent, int) and loop.extent % size == 0)
            ranges.append(
                (start, builder.bind_index(start + size if is_whole else emit_min(start + size, loop.extent)))
            )
        return ranges

    def iterate_tiles(self, builder: Builder, ranges: Sequence[Range], outer: Tile = ()) -> Iterator[Tile]:
        """Open the loops over a block, and yield once for each shape of tile. The caller emits the loop body."""
        if (depth := len(outer)) == len(self.loops):
            yield outer
            return
        for segment in self._iterate_segments(builder, depth, ranges[depth]):
            yield from self.iterate_tiles(builder, ranges, (*outer, segment))

    def _iterate_segments(self, builder: Builder, depth: int, block: Range) -> Iterator[Segment]:
        loop, size, (start, stop) = self.loops[depth], self.tile_sizes[depth], block
        is_static = isinstance(loop.extent, int)
        has_remainder = size > 1 and not (is_static and loop.extent % size == 0)
        whole_stop = builder.bind_index(stop - stop % size) if has_remainder else stop
        if self.block_sizes[depth] == size and not has_remainder:
            yield Segment(loop, start, size, size)
            return
        with builder.open_loop(start, whole_stop, size, loop.variable.name) as position:
            yield Segment(loop, position, size, size)
        if has_remainder and is_static:
            with builder.open_if(as_expr(stop) > as_expr(whole_stop)):
                yield Segment(loop, loop.extent // size * size, loop.extent % size)
        elif has_remainder:
            with builder.open_loop(whole_stop, stop, 1, loop.variable.name) as position:
                yield Segment(loop, position)


def clamp_to_extent(size: int, loop: Loop) -> int:
    return max(min(size, loop.extent), 1) if isinstance(loop.extent, int) else size
