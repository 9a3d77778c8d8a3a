"""Turns the records of a TFLite file into named tensors and operations, each with its converter."""

from collections.abc import Sequence
from functools import partial

from tvmconv.graph.node import DTYPES, Node, create_input
from tvmconv.importers.conversion import Model, Operands, Operation, TensorId, convert_subgraph
from tvmconv.importers.source import ModelSource, TensorInfo
from tvmconv.importers.tflite import arithmetic, layers, movement
from tvmconv.importers.tflite.constants import load_constant
from tvmconv.importers.tflite.decoding import Operator, Options, Subgraph, Tensor, decode_subgraphs

CONVERTERS = arithmetic.CONVERTERS | layers.CONVERTERS | movement.CONVERTERS

# The reason why an operator is unsupported, by a part of its type's name.
_UNSUPPORTED_REASONS = {
    "control flow is not supported": ("WHILE", "CALL_ONCE", "STABLEHLO_CASE"),
    "recurrent layers are not supported": ("LSTM", "RNN", "SVDF"),
    "state between calls is not supported": ("VAR_HANDLE", "_VARIABLE"),
    "its result's shape depends on the input's values": ("NON_MAX", "UNIQUE", "WHERE", "Detection_PostProcess"),
}


def read_model(source: ModelSource, outputs: Sequence[str] | None) -> Model:
    subgraphs = decode_subgraphs(source)
    return _create_model(source.name, subgraphs, [0], outputs or ()).select_outputs(outputs)


def _create_model(
    name: str, subgraphs: Sequence[Subgraph], call_stack: Sequence[int], requested_names: Sequence[str] = ()
) -> Model:
    """Return the subgraph whose index is last in `call_stack`."""
    subgraph = subgraphs[call_stack[-1]]
    names = _name_tensors(subgraph, requested_names)
    variables = {*subgraph.inputs, *(index for operator in subgraph.operators for index in operator.outputs)}
    operations = []
    for operator in filter(lambda operator: operator.outputs, subgraph.operators):
        results = [subgraph.tensors[index] for index in operator.outputs]
        reason = _find_unsupported_reason(operator, subgraph.tensors)
        operations.append(
            Operation(
                # Operators have no names. A fused one's result lists the original nodes, with semicolons between.
                name=(results[0].name or names[operator.outputs[0]]).partition(";")[0],
                type=operator.type,
                # The constants of an unsupported operator need not be readable.
                inputs=[index for index in operator.inputs if not reason or index in variables],
                outputs=operator.outputs,
                convert=(
                    partial(_convert_composite, operator, subgraphs, call_stack)
                    if operator.type == "STABLEHLO_COMPOSITE"
                    else partial(_convert_operator, operator, results[0].dtype)
                ),
                unsupported_reason=reason,
                infer_outputs=partial(_create_placeholders, results),
            )
        )
    tensors: dict[TensorId, TensorInfo] = {
        index: TensorInfo(names[index], tensor.shape, tensor.dtype) for index, tensor in enumerate(subgraph.tensors)
    }
    outputs = list(dict.fromkeys(subgraph.outputs))
    return Model(name, operations, tensors, subgraph.inputs, outputs, lambda i: load_constant(subgraph.tensors[i]))


def _name_tensors(subgraph: Subgraph, requested_names: Sequence[str]) -> list[str]:
    """Return a unique name for each tensor: that in the signature, unless its own is one of `requested_names`."""
    names = [
        tensor.name if tensor.name in requested_names else subgraph.signature_names.get(index, tensor.name)
        for index, tensor in enumerate(subgraph.tensors)
    ]
    used_names = {""}
    for index in dict.fromkeys([*subgraph.inputs, *subgraph.outputs, *range(len(names))]):
        while names[index] in used_names:
            names[index] = f"{names[index] or 'tensor'}_{index}"
        used_names.add(names[index])
    return names


def _find_unsupported_reason(operator: Operator, tensors: Sequence[Tensor]) -> str | None:
    operands = [tensors[index] for index in (*operator.inputs, *operator.outputs) if index is not None]
    if operator.type == "FAKE_QUANT" or any(tensor.is_quantized for tensor in operands):
        return "quantised tensors are not supported; convert the model to float32 or float16"
    if operator.type not in CONVERTERS and operator.type != "STABLEHLO_COMPOSITE":
        for reason, parts in _UNSUPPORTED_REASONS.items():
            if any(part in operator.type for part in parts):
                return reason
        return "control flow is not supported" if operator.type == "IF" else "the operator is not supported"
    if dtypes := sorted({tensor.dtype for tensor in operands}.difference(DTYPES)):
        return f"the dtype {dtypes[0]} is not supported"
    return None


def _convert_operator(operator: Operator, output_dtype: str, operands: Operands) -> Node | Sequence[Node]:
    options: Options = operator.options | {"OutputDtype": output_dtype}
    result = CONVERTERS[operator.type](options, *operands)
    if activation := options["FusedActivationFunction"]:
        return arithmetic.apply_fused_activation(activation, result)
    return result


def _convert_composite(
    operator: Operator, subgraphs: Sequence[Subgraph], call_stack: Sequence[int], operands: Operands
) -> list[Node]:
    """Inline the subgraph that defines the operator."""
    if (index := operator.options["DecompositionSubgraphIndex"]) in call_stack or index < 0:
        raise ValueError(f"its decomposition, subgraph {index}, is recursive or does not exist")
    return convert_subgraph(_create_model("", subgraphs, [*call_stack, index]), operands)


def _create_placeholders(tensors: Sequence[Tensor], operands: Operands) -> list[Node | None]:
    return [
        create_input([size or 0 for size in tensor.shape], tensor.dtype)
        if all(tensor.shape) and tensor.dtype in DTYPES
        else None
        for tensor in tensors
    ]
