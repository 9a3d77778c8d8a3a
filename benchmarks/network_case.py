"""What the network benchmark sends to each library. The peers import it, so it does not import tvmconv."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class NetworkCase:
    """`shapes` are those of the inputs, in the file's order. `tolerance` bounds each output's relative L2 error."""

    path: Path
    shapes: Sequence[tuple[int, ...]]
    tolerance: float

    @property
    def is_tflite(self) -> bool:
        return self.path.suffix == ".tflite"

    def matches_expected(self, results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
        pairs = [(a.astype(np.float64), b.astype(np.float64)) for a, b in zip(results, expected, strict=True)]
        return all(a.shape == b.shape and np.linalg.norm(a - b) <= self.tolerance * np.linalg.norm(b) for a, b in pairs)


class TfliteTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    value: np.ndarray | None = None


class TfliteOperator(NamedTuple):
    """`options` are the fields of the table `options_name`, as in the schema's object API."""

    name: str
    inputs: Sequence[int]
    output: int
    options_name: str | None
    options: dict[str, Any]


@dataclass
class TfliteModel:
    """The contents of a TFLite file, which only the peers' Python has a serialiser for."""

    tensors: list[TfliteTensor] = field(default_factory=list)
    operators: list[TfliteOperator] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
