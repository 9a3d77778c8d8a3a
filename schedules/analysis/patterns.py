"""The patterns of sliding-window stages, as `recognition` returns them."""

from dataclasses import dataclass
from typing import Any, Literal

from ..ir.builder import Builder, Index
from ..ir.expressions import Expr
from ..ir.operations import to_register_constant
from ..ir.vectorizer import ExpressionVectorizer
from .geometry import Geometry

Kind = Literal["product", "maximum", "other"]


@dataclass(frozen=True)
class Selection:
    """A term `value if key == index else 0`. `index` is the row-major index of the output pixel, or of the tap."""

    key: Expr
    # The indices in `Window.images` of the key's read and the value's.
    images: tuple[int, int]
    # Whether `index` is the output pixel's.
    by_position: bool
    # The same term for an image that stores precomputed keys.
    term_of_keys: Expr

    def emit_keys(self, builder: Builder, saved: Expr) -> Expr:
        return ExpressionVectorizer([self.key]).emit(builder, lambda _: saved)[0]


@dataclass(frozen=True, eq=False)
class Window:
    """`out[n, row, column, group's output] = reduce(terms)` over the taps and the group's inputs."""

    geometry: Geometry
    batch: Index
    kind: Kind
    # The reads at the window's indices. Max-pool's gradient has two: the head and the argmax.
    images: list[Expr]
    # The weights, with the strides of (row tap, column tap, input, group, output).
    filter: Any
    filter_strides: tuple[int, ...]
    terms: list[Expr]
    reducer: Any
    # The stage's variables for the batch, the row, the column and the channel.
    axis_variables: tuple[Expr, ...]
    # The reduce variables for the row tap, the column tap and the group's input; None for an extent of 1.
    tap_variables: tuple[Expr | None, ...]
    # The reduce variables of extent 1, which are always 0.
    idle_variables: list[Expr]
    selection: Selection | None


@dataclass(frozen=True, eq=False)
class FilterGradient:
    """`out[taps, input, output] = sum(image[window] * head[n, row, column, output])` over n, rows and columns."""

    geometry: Geometry
    batch: Index
    image: Any
    head: Any
    filter_strides: tuple[int, ...]


def get_identities(reducer: Any) -> list[Expr]:
    return [to_register_constant(identity) for identity in reducer.identity_element]
