"""A model file: its format, its signature, and its graph for concrete input shapes."""

import hashlib
import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tvmconv import arguments, runtime
from tvmconv.arguments import Shape
from tvmconv.importers.formats import detect_format, load_importer
from tvmconv.importers.source import ModelSource, Signature, TensorInfo
from tvmconv.runtime import cache
lazy from tvmconv.graph.node import Graph

type ShapesLike = Sequence[Sequence[int]] | Mapping[str, Sequence[int]] | None


@dataclass(frozen=True)
class Model:
    """`output_names` cuts the model at those tensors."""

    source: ModelSource
    output_names: tuple[str, ...] | None

    @staticmethod
    def read(model: Any, outputs: Sequence[str] | None = None) -> Model:
        """`model` is a path or an `onnx.ModelProto`."""
        names = None if outputs is None else _parse_output_names(outputs)
        if type(model).__name__ == "ModelProto":
            return Model(ModelSource("the model", model.SerializeToString(), Path.cwd()), names)
        if not isinstance(model, str | os.PathLike):
            raise TypeError(f"model must be the path of an ONNX or TFLite file, or an onnx.ModelProto, not {model!r}")
        path = Path(model).expanduser()
        return Model(ModelSource(os.fspath(model), path.read_bytes(), path.absolute().parent), names)

    @cached_property
    def signature(self) -> Signature:
        """It comes from the disk cache if possible, since importing a format's libraries is slow."""

        def read_signature() -> bytes:
            return pickle.dumps(self._call_importer("read_signature"))

        return pickle.loads(cache.get_or_create(f"signature {self._content_digest}", read_signature))

    @cached_property
    def digest(self) -> str:
        """A digest of the model with its external data, and of the code that compiles it."""
        return " ".join([self._content_digest, *self._external_digests.values()])

    def import_graph(self, shapes: Sequence[Shape]) -> Graph:
        # The model file was read once, so newer weights could belong to another graph.
        for name, digest in self._external_digests.items():
            if self._hash_external_file(name) != digest:
                raise ValueError(
                    f"{self.source.name}: its external data file {name!r} has changed since the model was read; "
                    "compile the model again"
                )
        names = (info.name for info in self.signature.inputs)
        return self._call_importer("import_graph", dict(zip(names, shapes, strict=True)))

    def resolve_inputs(self, shapes: ShapesLike) -> tuple[TensorInfo, ...]:
        """Return the inputs with `shapes` applied, which may name only some of them."""
        inputs = self.signature.inputs
        names = [info.name for info in inputs]
        if shapes is None:
            return inputs
        if not isinstance(shapes, Mapping):
            if len(inputs) == 1 and arguments.is_shape(shapes):
                shapes = [shapes]  # type: ignore[list-item]
            if not isinstance(shapes, Sequence) or len(shapes) != len(inputs):
                raise ValueError(f"shapes must have one shape for each of the inputs {names}, not {shapes!r}")
            shapes = dict(zip(names, shapes, strict=True))
        if unknown := [name for name in shapes if name not in names]:
            raise ValueError(f"{self.source.name} has no input {unknown[0]!r}; its inputs are {names}")
        resolved = tuple(
            info._replace(shape=_parse_shape(info, shapes[info.name])) if info.name in shapes else info
            for info in inputs
        )
        check_shapes(inputs, [info.shape for info in resolved])
        return resolved

    def get_fixed_shape(self, info: TensorInfo) -> Shape:
        """Return the shape of the input `info`, or raise ValueError if it has a symbolic size with no default."""
        shape: Any = info.shape
        # TFLite's converter marks nearly every batch as symbolic, and stores 1 as its size.
        if shape and not isinstance(shape[0], int) and detect_format(self.source) == "tflite":
            shape = (1, *shape[1:])
        if not all(isinstance(size, int) for size in shape):
            raise ValueError(
                f"{self.source.name}: the input {info.name!r} has the unresolved shape {format_shape(info.shape)}; "
                "give every size with --shape, or shapes= in Python"
            )
        return shape

    def __getstate__(self) -> dict[str, Any]:
        """The other cached properties depend on the version of tvmconv."""
        return {name: getattr(self, name) for name in ("source", "output_names", "_external_digests")}

    @cached_property
    def _external_digests(self) -> dict[str, str]:
        return {name: self._hash_external_file(name) for name in self.signature.external_files}

    def _hash_external_file(self, name: str) -> str:
        if not (path := self.source.directory / name).is_file():
            raise ValueError(f"{self.source.name}: its external data file {name!r} is missing")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def _content_digest(self) -> str:
        return f"{hashlib.sha256(self.source.content).hexdigest()} {self.output_names} {runtime.get_source_digest()}"

    def _call_importer(self, function: str, *values: Any) -> Any:
        return getattr(load_importer(self.source), function)(self.source, *values, self.output_names)


def format_shape(shape: Sequence[int | str | None]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "a scalar"


def format_tensor(info: TensorInfo) -> str:
    return f"{info.name!r}: {info.dtype} {format_shape(info.shape) if info.shape else 'scalar'}"


def check_arrays(inputs: Sequence[TensorInfo], arrays: Sequence[np.ndarray]) -> None:
    for (name, _, dtype), array in zip(inputs, arrays, strict=True):
        if array.dtype.name != dtype:
            raise TypeError(f"the input {name!r} has dtype {array.dtype.name}, but must be {dtype}")
    check_shapes(inputs, [array.shape for array in arrays])


def check_shapes(inputs: Sequence[TensorInfo], shapes: Sequence[Sequence[int | str | None]]) -> None:
    """Raise ValueError unless each of `shapes` has its input's rank and fixed sizes."""
    for (name, declared, _), shape in zip(inputs, shapes, strict=True):
        if len(shape) != len(declared) or any(
            isinstance(a, int) and a != b for a, b in zip(declared, shape, strict=True)
        ):
            raise ValueError(
                f"the input {name!r} has shape {format_shape(shape)}, but must be {format_shape(declared)}"
            )


def _parse_output_names(outputs: Any) -> tuple[str, ...]:
    names = [outputs] if isinstance(outputs, str) else outputs
    if not (isinstance(names, Sequence) and names and all(isinstance(name, str) for name in names)):
        raise TypeError(f"outputs must be a non-empty list of tensor names, not {outputs!r}")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the output {repeated[0]!r} is selected more than once")
    return tuple(names)


def _parse_shape(info: TensorInfo, shape: Any) -> Shape:
    if isinstance(shape, str) or not hasattr(shape, "__len__"):
        raise TypeError(f"the shape of the input {info.name!r} must be a tuple of ints, not {shape!r}")
    return tuple(arguments.parse_count(f"each size of the input {info.name!r}", size) for size in shape)
