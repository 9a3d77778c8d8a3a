"""XNNPACK, as LiteRT's default CPU delegate, on a one-layer model that runs on its own pre-filled buffers."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from benchmarks.cases import Arrays, Case
from benchmarks.libraries import PreparedCall, reject_counted_overhang, require_support


class _SequentialModel:
    """A LiteRT model in which each operator reads the result of the one before."""

    def __init__(self, input_shape: Sequence[int]) -> None:
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])
        self.graph.inputs = self.graph.outputs = [self._add_tensor(input_shape)]

    def _add_tensor(self, shape: Sequence[int], tensor_type: int = schema.TensorType.FLOAT32, buffer: int = 0) -> int:
        self.graph.tensors.append(schema.TensorT(shape=list(shape), type=tensor_type, buffer=buffer))
        return len(self.graph.tensors) - 1

    def _add_constant(self, array: np.ndarray) -> int:
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        tensor_type = getattr(schema.TensorType, array.dtype.name.upper())
        return self._add_tensor(array.shape, tensor_type, len(self.model.buffers) - 1)

    def add_operator(self, name: str, constants: Sequence[np.ndarray], shape: Sequence[int], options: Any) -> None:
        code = getattr(schema.BuiltinOperator, name)
        operator = schema.OperatorT(
            opcodeIndex=len(self.model.operatorCodes),
            inputs=[*self.graph.outputs, *map(self._add_constant, constants)],
            outputs=[self._add_tensor(shape)],
            builtinOptionsType=getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T")),
            builtinOptions=options,
        )
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        self.graph.operators.append(operator)
        self.graph.outputs = operator.outputs

    def serialize(self) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def initialize_library(threads: int) -> str:
    return f"LiteRT {version('ai-edge-litert')}"


def _create_model(case: Case, data: Arrays) -> bytes:
    layer, model = case.layer, _SequentialModel(case.input_shape)
    if layer.family == "avgpool":
        reject_counted_overhang(layer)
        require_support(layer.averages_padding or layer.named_padding, "average pools exclude only SAME padding")
    # The divisor of LiteRT's average pool never includes its own padding.
    named_padding = None if layer.averages_padding else layer.named_padding
    if not named_padding:
        # XNNPACK folds zero padding into the convolution that follows it.
        sides = np.array([(0, 0), *layer.read_padding, (0, 0)], np.int32)
        shape = case.input_shape + sides.sum(axis=1)
        if layer.family == "maxpool":
            model.add_operator("PADV2", [sides, np.array([-np.inf], np.float32)], shape, schema.PadV2OptionsT())
        else:
            model.add_operator("PAD", [sides], shape, schema.PadOptionsT())
    shared_options = {
        "padding": getattr(schema.Padding, named_padding or "VALID"),
        "strideH": layer.sh,
        "strideW": layer.sw,
        "fusedActivationFunction": getattr(schema.ActivationFunctionType, "RELU" if case.bias_relu else "NONE"),
    }
    if layer.is_pool:
        options = schema.Pool2DOptionsT(filterHeight=layer.kh, filterWidth=layer.kw, **shared_options)
        model.add_operator(
            "MAX_POOL_2D" if layer.family == "maxpool" else "AVERAGE_POOL_2D", [], case.output_shape, options
        )
        return model.serialize()
    shared_options |= {"dilationHFactor": layer.dh, "dilationWFactor": layer.dw}
    w, bias = data["w"], data.get("bias", np.zeros(layer.cout, np.float32))
    if layer.family == "depthwise":
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=layer.cout // layer.cin, **shared_options)
        model.add_operator("DEPTHWISE_CONV_2D", [w.transpose(1, 2, 3, 0), bias], case.output_shape, options)
    else:
        model.add_operator(
            "CONV_2D", [w.transpose(0, 2, 3, 1), bias], case.output_shape, schema.Conv2DOptionsT(**shared_options)
        )
    return model.serialize()


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    layer = case.layer
    require_support(case.layout == "NHWC", "NHWC only")
    require_support(
        not layer.is_pool or (layer.dilation == (1, 1) and layer.channel_window == 1), "undilated spatial pools only"
    )
    interpreter = Interpreter(model_content=_create_model(case, data), num_threads=threads)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], case.create_batch(data["x"]))
    return PreparedCall(
        interpreter.invoke, lambda _: interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    )
