"""What an importer receives, and what it reports about a model before any shape is known."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class TensorInfo(NamedTuple):
    """An input or output of a model. A symbolic size is its name, or None if it has none."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: str


@dataclass(frozen=True)
class ModelSource:
    """The bytes of a model file. `name` identifies it in messages, and external data is relative to `directory`."""

    name: str
    content: bytes
    directory: Path


class Signature(NamedTuple):
    """The inputs that the selected outputs depend on, in the file's order, and the external data files' locations."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    external_files: tuple[str, ...] = ()
