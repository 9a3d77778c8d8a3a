"""Winograd's minimal filtering for three taps (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks").

A line of `size` outputs is `output(input(inputs) * filter(weights))`, which takes `size + 2` products. The functions
accept TIR vectors and NumPy arrays. A constant is added as a product, so that it becomes one multiply-add.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

type Line = Sequence[Any]
type LineTransform = Callable[..., Line]

TAPS = 3


class Transforms(NamedTuple):
    input: LineTransform
    filter: LineTransform
    output: LineTransform


def _transform_input_2(d0: Any, d1: Any, d2: Any, d3: Any) -> Line:
    return d0 - d2, d1 + d2, d2 - d1, d3 - d1


def _transform_filter_2(g0: Any, g1: Any, g2: Any) -> Line:
    even = (g0 + g2) * 0.5
    return g0, g1 * 0.5 + even, g1 * -0.5 + even, g2


def _transform_output_2(m0: Any, m1: Any, m2: Any, m3: Any) -> Line:
    return m0 + m1 + m2, m1 - m2 + m3


def transform_head(y0: Any, y1: Any) -> Line:
    """The adjoint of the output transform of size 2."""
    return y0, y0 + y1, y0 - y1, y1


def transform_filter_gradient(u0: Any, u1: Any, u2: Any, u3: Any) -> Line:
    """The adjoint of the filter transform of size 2."""
    return (u1 + u2) * 0.5 + u0, (u1 - u2) * 0.5, (u1 + u2) * 0.5 + u3


def _transform_input_4(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> Line:
    even, odd, even_difference, odd_difference = d2 * -4.0 + d4, d1 * -4.0 + d3, d4 - d2, d3 - d1
    return (
        (d2 - d0) * -4.0 + even_difference,
        even + odd,
        even - odd,
        odd_difference * 2.0 + even_difference,
        odd_difference * -2.0 + even_difference,
        odd_difference * -4.0 + (d5 - d3),
    )


def _transform_filter_4(g0: Any, g1: Any, g2: Any) -> Line:
    first, second = (g0 + g2) * (-1 / 6), g0 * (1 / 24) + g2 * (1 / 6)
    return g0 * 0.25, g1 * (-1 / 6) + first, g1 * (1 / 6) + first, g1 * (1 / 12) + second, g1 * (-1 / 12) + second, g2


def _transform_output_4(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> Line:
    even, odd, far_even, far_odd = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return m0 + even + far_even, far_odd * 2.0 + odd, far_even * 4.0 + even, far_odd * 8.0 + (odd + m5)


# By the outputs of a line. Size 2 combines only the inputs of an output's own window, and is exact for integers.
TRANSFORMS = frozendict(
    {
        2: Transforms(_transform_input_2, _transform_filter_2, _transform_output_2),
        4: Transforms(_transform_input_4, _transform_filter_4, _transform_output_4),
    }
)


def transform_square(
    transform: LineTransform,
    side: int,
    load: Callable[[int, int], Any],
    bind_line: Callable[[Line], Line] = tuple,
) -> Iterator[tuple[int, int, Any]]:
    """Apply `transform` to the rows and then the columns of `load(row, column)`. Yield each (row, column, value)."""
    rows = [bind_line(transform(*(load(row, column) for column in range(side)))) for row in range(side)]
    for column, line in enumerate(zip(*rows, strict=True)):
        for row, value in enumerate(bind_line(transform(*line))):
            yield row, column, value
