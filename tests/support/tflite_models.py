"""Writes TFLite files from nested tables, with the schema package's builder functions, and evaluates them."""

from pathlib import Path

import flatbuffers
import numpy as np
import tflite

from tvmconv.graph.node import create_constant
from tvmconv.importers.source import ModelSource
from tvmconv.importers.tflite import import_graph

EXTERNAL_DATA_OFFSET = 1 << 16


class Table:
    """A flatbuffer table. A field is a number, a string, an array, a table, or a list of tables."""

    def __init__(self, schema_name, /, **fields):
        self.schema_name, self.fields = schema_name, fields


def _pack_value(builder, value):
    if isinstance(value, Table):
        fields = {name: _pack_value(builder, field) for name, field in value.fields.items()}
        getattr(tflite, f"{value.schema_name}Start")(builder)
        for name, field in fields.items():
            getattr(tflite, f"{value.schema_name}Add{name}")(builder, field)
        return getattr(tflite, f"{value.schema_name}End")(builder)
    if isinstance(value, list):
        offsets = [_pack_value(builder, element) for element in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    return builder.CreateString(value) if isinstance(value, str) else value


def to_int32(*values):
    return np.array(values, "int32")


class ModelBuilder:
    """Tensors and operators are added to the last subgraph."""

    def __init__(self):
        self.buffers, self.codes, self.subgraphs, self.external_data = [Table("Buffer")], [], [], b""
        self.start_subgraph()

    def start_subgraph(self):
        self.tensors, self.operators = [], []

    def finish_subgraph(self, inputs, outputs):
        boundary = {"Inputs": to_int32(*inputs), "Outputs": to_int32(*outputs)}
        self.subgraphs.append(Table("SubGraph", Tensors=self.tensors, Operators=self.operators, **boundary))
        self.start_subgraph()
        return self

    def add_tensor(self, name, shape, dtype="float32", **fields):
        tensor_type = getattr(tflite.TensorType, str(dtype).upper())
        self.tensors.append(Table("Tensor", Name=name, Shape=to_int32(*shape), Type=tensor_type, **fields))
        return len(self.tensors) - 1

    def add_constant(self, array, *, shape=None, is_external=False, **fields):
        if is_external:
            offset = EXTERNAL_DATA_OFFSET + len(self.external_data)
            self.buffers.append(Table("Buffer", Offset=offset, Size=array.nbytes))
            self.external_data += array.tobytes()
        else:
            self.buffers.append(Table("Buffer", Data=np.frombuffer(array.tobytes(), "uint8")))
        index = len(self.buffers) - 1
        return self.add_tensor(f"constant{index}", shape or array.shape, array.dtype, Buffer=index, **fields)

    def add_operator(self, name, inputs, outputs, options=None, **fields):
        name, _, custom_code = name.partition(":")
        self.codes.append(
            Table("OperatorCode", BuiltinCode=getattr(tflite.BuiltinOperator, name), CustomCode=custom_code)
        )
        if options:
            union = "BuiltinOptions" if hasattr(tflite.BuiltinOptions, options.schema_name) else "BuiltinOptions2"
            fields |= {union: options, f"{union}Type": getattr(getattr(tflite, union), options.schema_name)}
        fields |= {"OpcodeIndex": len(self.codes) - 1, "Inputs": to_int32(*inputs), "Outputs": to_int32(*outputs)}
        self.operators.append(Table("Operator", **fields))

    def serialize(self, **fields):
        builder = flatbuffers.Builder()
        fields |= {"OperatorCodes": self.codes, "Subgraphs": self.subgraphs, "Buffers": self.buffers}
        builder.Finish(_pack_value(builder, Table("Model", Version=3, **fields)), b"TFL3")
        content = bytes(builder.Output())
        return content.ljust(EXTERNAL_DATA_OFFSET, b"\0") + self.external_data if self.external_data else content


def create_source(content):
    return ModelSource("model.tflite", content, Path())


def evaluate_model(content, x, outputs=None):
    """Return the outputs by name of a model whose one input is named x, computed by constant folding."""
    graph = import_graph(create_source(content), {"x": x.shape}, outputs)
    graph = graph.rewrite(lambda node, _: create_constant(x) if node.op == "input" else None)
    return {name: node.value for name, node in graph.outputs.items()}
