"""One module per library, imported only in that library's process. Peers run on Python 3.14, without tvmconv.

A module has `initialize_library(threads)`, which returns its version, and `prepare_call(case, data, threads)`,
which does all that a user could do ahead of time. It returns a `PreparedCall`, or raises `NotImplementedError`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.layers import Layer


class PreparedCall(NamedTuple):
    run: Callable[[], Any]  # The timed call.
    read: Callable[[Any], np.ndarray]  # Converts its result to the form that `Case.matches_expected` takes.


def require_support(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


def reject_counted_overhang(layer: Layer) -> None:
    """Libraries that take `read_padding` instead of `ceil_mode` cannot count the padding but omit the overhang."""
    require_support(not (layer.averages_padding and layer.ceil_mode), "no ceil_mode with count_include_pad")
