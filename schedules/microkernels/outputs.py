"""Applies the epilogue to a window tile's accumulators, and stores the results."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ..analysis.geometry import Geometry
from ..ir.builder import Builder, Index, View, as_expr
from ..ir.expressions import Expr
from ..ir.integers import round_down_to_power_of_two, round_up_to_power_of_two
from ..ir.machine import Machine
from ..ir.vector_loader import VectorLoader
from ..ir.vectors import (
    broadcast,
    concatenate,
    create_constant_vector,
    prevent_narrowing,
    shuffle,
    shuffle_lanes,
    store_masked,
    store_vector,
)
from .accumulators import Accumulators
from .epilogue import Epilogue
from .lanes import Lane, Vector
from .window_tile_plan import VectorLayout


@dataclass(frozen=True)
class Destination:
    """Views by (row, column, channel), and the image and the output channel of their origins."""

    outputs: Sequence[View]
    epilogue_reads: Sequence[View]
    image: Index
    channel: Index

    def move_to_channel(self, builder: Builder, channel: Index) -> Destination:
        outputs, reads = (
            [builder.move_view(view, 0, 0, channel) for view in views] for views in (self.outputs, self.epilogue_reads)
        )
        return Destination(outputs, reads, self.image, self.channel + channel)


class OutputWriter:
    """Stores each vector of the tile at the (row, column) `origin` once."""

    def __init__(
        self,
        builder: Builder,
        machine: Machine,
        geometry: Geometry,
        layout: VectorLayout,
        epilogue: Epilogue | None,
        destination: Destination,
        origin: tuple[Index, Index],
    ) -> None:
        self.vectors = layout.accumulators
        self._builder, self._machine, self._geometry, self._epilogue = builder, machine, geometry, epilogue
        self._origin = destination.image, *origin, destination.channel
        self._pending = dict(layout.stores)
        self._views = [builder.move_view(view, *origin, 0) for view in destination.outputs]
        views = [builder.move_view(view, *origin, 0) for view in destination.epilogue_reads]
        self._reads = [
            (VectorLoader(builder, machine, view, (self._get_offsets(view, vector) for vector in layout.stores)), view)
            for view in views
        ]
        self._batch_size = epilogue.interleaved_vectors if epilogue else 1

    def store_vectors(self, accumulators: Accumulators, is_complete: Callable[[int], bool] | None = None) -> None:
        """Store full batches of the vectors whose accumulators are complete. Without `is_complete`, store the rest."""
        ready = [
            vector
            for vector, selections in self._pending.items()
            if is_complete is None or all(map(is_complete, {index for index, _ in selections}))
        ]
        for _, group in itertools.groupby(sorted(ready, key=len), lambda vector: round_up_to_power_of_two(len(vector))):
            vectors = list(group)
            while len(vectors) >= (self._batch_size if is_complete else 1):
                count = round_down_to_power_of_two(min(len(vectors), self._batch_size))
                self._store_batch(vectors[:count], accumulators)
                del vectors[:count]

    def get_coordinate(self, vector: Vector, axis: int, dtype: str) -> Expr:
        """Return each lane's image, row, column or channel, for an `axis` of 0 to 3."""
        origin = as_expr(self._origin[axis]).astype(dtype)
        steps = [(0, *self._get_position(lane))[axis] for lane in vector]
        if len(set(steps)) == 1:
            return origin + steps[0]
        width = round_up_to_power_of_two(len(vector))
        return tirx.Add(broadcast(origin, width), create_constant_vector((*steps, *[0] * (width - len(steps))), dtype))

    def _store_batch(self, vectors: Sequence[Vector], accumulators: Accumulators) -> None:
        """The epilogue runs on the concatenation of `vectors`, which interleaves their dependency chains."""
        builder, width = self._builder, round_up_to_power_of_two(len(vectors[0]))

        def join_parts(parts: Iterable[Expr]) -> Expr:
            return concatenate([broadcast(part, width) for part in parts]) if len(vectors) > 1 else next(iter(parts))

        def load_read(index: int) -> Expr:
            loader, view = self._reads[index]
            return join_parts(loader.load_vector(self._get_offsets(view, vector)) for vector in vectors)

        values = [self._pop_values(vector, accumulators) for vector in vectors]
        results = [join_parts(parts) for parts in zip(*values, strict=True)]
        if self._epilogue:
            results = self._epilogue.emit(
                builder,
                [builder.bind_value(prevent_narrowing(result)) for result in results],
                load_read,
                lambda axis, dtype: join_parts(self.get_coordinate(vector, axis, dtype) for vector in vectors),
            )
        for view, result in zip(self._views, results, strict=True):
            joined = broadcast(result, width * len(vectors))
            for index, vector in enumerate(vectors):
                part = shuffle([joined], range(index * width, (index + 1) * width)) if len(vectors) > 1 else joined
                store = store_masked if self._machine.has_masked_stores and len(vector) < width else store_vector
                store(builder, view, view.get_offset(*self._get_position(vector[0])), part, len(vector))

    def _pop_values(self, vector: Vector, accumulators: Accumulators) -> list[Expr]:
        selections = self._pending.pop(vector)
        indices = sorted({index for index, _ in selections})
        selections = [(indices.index(index), lane) for index, lane in selections]
        sources = map(accumulators.get_values, indices)
        return [shuffle_lanes(values, selections) for values in zip(*sources, strict=True)]

    def _get_position(self, lane: Lane) -> tuple[int, int, int]:
        return lane.row, lane.column, lane.group * self._geometry.group_outputs + lane.output

    def _get_offsets(self, view: View, vector: Vector) -> tuple[int, ...]:
        return tuple(view.get_offset(*self._get_position(lane)) for lane in vector)
