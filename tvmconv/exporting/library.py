"""`export`: validates its arguments, builds the files in a temporary directory, and installs them."""

import os
import tempfile
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from tvm.target import Target

from tvmconv import arguments
from tvmconv.compiler.network import Network
from tvmconv.compiler.network_plan import NetworkPlan
from tvmconv.exporting import names, selftest, sizes, sources
from tvmconv.exporting.artifacts import ArtifactBuilder
from tvmconv.exporting.installation import Installation
from tvmconv.exporting.sources import C_TYPES, Layer
from tvmconv.exporting.system_names import SystemNames
from tvmconv.records import history
from tvmconv.toolchain.c_compiler import Toolchain
from tvmconv.toolchain.targets import TargetLike, resolve_target
from tvmconv.workloads import Workload


class ExportResult(dict[str, str]):
    """The C function of each layer, or of the network under the export's name.

    `tuned_stage_count` of the `stage_count` stages used a tuning record. A layer counts as one stage.
    """

    def __init__(self, functions: Mapping[str, str], tuned_flags: Iterable[bool]) -> None:
        super().__init__(functions)
        flags = list(tuned_flags)
        self.stage_count, self.tuned_stage_count = len(flags), sum(flags)


def export(
    layers: Network | Mapping[str, Workload],
    *,
    target: TargetLike | None = None,
    out: str | os.PathLike[str],
    name: str | None = None,
    cc: str | os.PathLike[str] | None = None,
    tvm_module: bool = False,
) -> ExportResult:
    """Write `<name>.h`, `lib<name>.a`, `lib<name>.so` and `selftest` into `out`, for a network or a dict of layers.

    A network becomes the function `<name>_run`, with its weights. Its `name` defaults to "model", and `target` to its
    own. Each layer becomes a function. Their `name` defaults to "kernels", and they need a `target`.

    `cc` is a C compiler for the target, with any options. `tvm_module` adds `<name>_tvm.so`, the layers for TVM's own
    runtime. Tuning records apply as they do to `build`. An earlier export of the same `name` is replaced entirely. No
    file that tvmconv did not generate is replaced, and a failure leaves `out` unchanged.
    """
    tvm_module = arguments.parse_flag("tvm_module", tvm_module)
    if isinstance(layers, Network):
        resolved_target = resolve_target(layers.target if target is None else target)
        name = names.parse_export_name(names.DEFAULT_NETWORK_NAME if name is None else name)
        layers.get_fixed_shapes()
        if tvm_module:
            raise ValueError("tvm_module=True is for layers, and cannot export a network")
    else:
        resolved_target = resolve_target(target)  # type: ignore[arg-type]
        name = names.parse_export_name(names.DEFAULT_NAME if name is None else name)
        _check_layers(layers, resolved_target)
    installation = Installation.plan(Path(out).expanduser().resolve(), name, tvm_module)
    with tempfile.TemporaryDirectory(prefix="tvmconv-") as build_directory:
        toolchain = Toolchain.find(resolved_target, cc, Path(build_directory))
        reserved = SystemNames.read(toolchain)
        names.check_header_name(name, toolchain)
        builder = ArtifactBuilder(name, resolved_target, toolchain)
        if isinstance(layers, Network):
            result = _build_network(layers, name, resolved_target, builder, reserved)
        else:
            result = _build_layers(layers, name, tvm_module, builder, reserved)
        installation.apply(Path(build_directory))
    return result


def _build_network(
    network: Network, name: str, target: Target, builder: ArtifactBuilder, reserved: Container[str]
) -> ExportResult:
    graph = network.model.import_graph(network.get_fixed_shapes())
    plan = NetworkPlan.create(graph)
    sizes.check_network_size(network.model.source.name, plan, target)
    with history.prepend_logs(network.logs):
        code = builder.compile_network(plan)
    parameters = names.assign_parameter_names([operand.name for operand in code.inputs + code.outputs], reserved)
    function = sources.describe_network(name, parameters, code, Path(network.model.source.name).name)
    builder.write_network(function, code)
    builder.write_selftest(selftest.create_network_table(name, function, graph, code.constants))
    return ExportResult({name: function.name}, (stage.tuned for stage in code.stages))


def _build_layers(
    layers: Mapping[str, Workload], name: str, tvm_module: bool, builder: ArtifactBuilder, reserved: Container[str]
) -> ExportResult:
    functions = names.assign_function_names(layers, name, reserved)
    named_layers = []
    for layer_name, op in layers.items():
        parameters = names.assign_parameter_names([operand.name for operand in op.inputs + op.outputs], reserved)
        named_layers.append(Layer(layer_name, functions[layer_name], parameters, op))
    kernels = builder.write_layers(named_layers, tvm_module)
    builder.write_selftest(selftest.create_layer_table(name, named_layers))
    return ExportResult(functions, (any(config.tuned for config in kernel.configs) for kernel in kernels))


def _check_layers(layers: object, target: Target) -> None:
    if not isinstance(layers, Mapping):
        raise TypeError(f"layers must be a dict from names to workloads such as Conv2d, or a Network, not {layers!r}")
    if not layers:
        raise ValueError("layers is empty; there is nothing to export")
    for name, op in layers.items():
        if not isinstance(name, str) or not isinstance(op, Workload):
            raise TypeError(f"layers must map names to workloads such as Conv2d, not {name!r} to {op!r}")
        for operand in op.inputs + op.outputs:
            if operand.dtype not in C_TYPES:
                raise TypeError(
                    f"layer {name!r}: operand {operand.name!r} has dtype {operand.dtype}, "
                    f"but export supports only {', '.join(C_TYPES)}"
                )
        sizes.check_layer_size(name, op, target)
        sizes.check_reference_memory(name, op)
