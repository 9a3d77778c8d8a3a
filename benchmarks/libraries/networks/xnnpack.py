"""XNNPACK, as LiteRT's default CPU delegate, on a TFLite file or on an ONNX model's twin, with pre-filled buffers."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.libraries import PreparedCall, require_support
from benchmarks.libraries.xnnpack import initialize_library as initialize_library
from benchmarks.network_case import NetworkCase, TfliteModel


def _serialise_model(twin: TfliteModel) -> bytes:
    graph = schema.SubGraphT(tensors=[], operators=[], inputs=twin.inputs, outputs=twin.outputs)
    model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[graph], buffers=[schema.BufferT()])
    for shape, dtype, value in twin.tensors:
        graph.tensors.append(schema.TensorT(shape=list(shape), type=getattr(schema.TensorType, dtype.upper())))
        if value is not None:
            graph.tensors[-1].buffer = len(model.buffers)
            model.buffers.append(schema.BufferT(data=np.frombuffer(value.tobytes(), np.uint8)))
    for index, (name, inputs, output, options_name, options) in enumerate(twin.operators):
        model.operatorCodes.append(schema.OperatorCodeT(builtinCode=getattr(schema.BuiltinOperator, name)))
        graph.operators.append(operator := schema.OperatorT(opcodeIndex=index, inputs=inputs, outputs=[output]))
        if options_name:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options_name)
            operator.builtinOptions = getattr(schema, f"{options_name}T")(**options)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _create_call(interpreter: Interpreter, inputs: Sequence[np.ndarray]) -> PreparedCall:
    pairs = list(zip(interpreter.get_input_details(), inputs, strict=True))
    for details, array in pairs:
        interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    for details, array in pairs:
        interpreter.set_tensor(details["index"], array.astype(details["dtype"]))
    indices = [details["index"] for details in interpreter.get_output_details()]
    return PreparedCall(interpreter.invoke, lambda _: list(map(interpreter.get_tensor, indices)))


def compute_reference(case: NetworkCase, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    call = _create_call(Interpreter(str(case.path), experimental_op_resolver_type=resolver), inputs)
    return call.read(call.run())


def _is_delegated(interpreter: Interpreter) -> bool:
    """Return whether one delegate node computes every output, from no other operator's result."""
    operators = interpreter._get_ops_details()
    delegates = [operator for operator in operators if operator["op_name"] == "DELEGATE"]
    results = {index for operator in operators for index in operator["outputs"]}
    outputs = {details["index"] for details in interpreter.get_output_details()}
    return (
        len(delegates) == 1 and results.isdisjoint(delegates[0]["inputs"]) and outputs <= set(delegates[0]["outputs"])
    )


def prepare_call(case: NetworkCase, data: dict[str, Any], threads: int) -> PreparedCall:
    content = case.path.read_bytes() if case.is_tflite else _serialise_model(data["twin"])
    interpreter = Interpreter(model_content=content, num_threads=threads)
    call = _create_call(interpreter, data["inputs"])
    # A twin that runs partly on LiteRT's slower kernels would understate XNNPACK.
    require_support(case.is_tflite or _is_delegated(interpreter), "XNNPACK does not accept every operator of the twin")
    return call
