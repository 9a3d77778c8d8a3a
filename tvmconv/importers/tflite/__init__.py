"""Imports TFLite models through their flatbuffer schema, without TensorFlow."""

from collections.abc import Mapping, Sequence

from tvmconv.arguments import Shape
from tvmconv.graph.node import Graph
from tvmconv.importers.conversion import convert_model, create_signature
from tvmconv.importers.source import ModelSource, Signature
from tvmconv.importers.tflite.model import read_model


def read_signature(source: ModelSource, outputs: Sequence[str] | None = None) -> Signature:
    return create_signature(read_model(source, outputs))


def import_graph(source: ModelSource, shapes: Mapping[str, Shape], outputs: Sequence[str] | None = None) -> Graph:
    return convert_model(read_model(source, outputs), shapes)
