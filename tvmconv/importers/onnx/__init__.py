"""Imports ONNX models."""

from collections.abc import Mapping, Sequence

from tvmconv.arguments import Shape
from tvmconv.graph.node import Graph
from tvmconv.importers.conversion import convert_model, create_signature
from tvmconv.importers.onnx.decoding import find_external_files
from tvmconv.importers.onnx.model import read_model, read_whole_model
from tvmconv.importers.source import ModelSource, Signature

__all__ = ["import_graph", "read_signature", "read_whole_model"]


def read_signature(source: ModelSource, outputs: Sequence[str] | None) -> Signature:
    model = read_model(source, outputs)
    return create_signature(model)._replace(external_files=find_external_files(model))


def import_graph(source: ModelSource, shapes: Mapping[str, Shape], outputs: Sequence[str] | None) -> Graph:
    return convert_model(read_model(source, outputs), shapes)
