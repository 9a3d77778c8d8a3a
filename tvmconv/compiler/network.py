"""`compile`: from a model file to a callable network."""

import hashlib
import io
import json
import math
import pickle
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tvm.target import Target

from tvmconv.arguments import Shape
from tvmconv.calling import calls
from tvmconv.calling.arrays import as_array
from tvmconv.compiler.executable import Executable
from tvmconv.compiler.models import Model, ShapesLike, check_arrays, format_tensor
from tvmconv.compiler.network_code import StageInfo, compile_network
from tvmconv.importers.source import TensorInfo
from tvmconv.records import history
from tvmconv.records.record import get_cpu_key
from tvmconv.runtime import cache, objects
from tvmconv.runtime.lock import LOCK
from tvmconv.toolchain.targets import TargetLike, get_unsupported_reason, resolve_target
from tvmconv.workloads.base import check_physical_memory
lazy from tvmconv.compiler.network_plan import NetworkPlan
lazy from tvmconv.compiler.profile import Profile, measure_profile

# A network with symbolic sizes keeps the code and the weights of this many input shapes in memory.
MAX_LOADED_SHAPES = 16


class Network:
    """A model, made by `compile`. Call it with its inputs, in the file's order or by name."""

    def __init__(self, model: Model, inputs: tuple[TensorInfo, ...], target: Target) -> None:
        self.model, self.inputs, self.target = model, inputs, target
        self._digest = model.digest
        # The logs that `tune` wrote for this network, the latest first. They precede all others.
        self.logs: tuple[Path, ...] = ()
        self._executables: dict[tuple[Shape, ...], Executable] = {}
        self._calls: dict[Hashable, calls.Call] = {}

    @property
    def has_fixed_shapes(self) -> bool:
        return all(isinstance(size, int) for info in self.inputs for size in info.shape)

    @cached_property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """If an input has a symbolic size, these are as the file declares them."""
        if not self.has_fixed_shapes:
            return self.model.signature.outputs
        owner = self._executables.get(self.get_fixed_shapes()) or self.create_plan()
        return tuple(TensorInfo(operand.name, operand.shape, operand.dtype) for operand in owner.outputs)

    @property
    def stages(self) -> tuple[StageInfo, ...]:
        return self.load_executable().stages

    @property
    def flops(self) -> int:
        """Twice the multiply-adds of the convolutions and matrix products. Taps in the padding count."""
        return sum(stage.workload.flops for stage in self.stages)

    @property
    def arena_bytes(self) -> int:
        return self.load_executable().arena_bytes

    @property
    def peak_live_bytes(self) -> int:
        """The size of the largest set of intermediate tensors that are live together."""
        return self.load_executable().peak_live_bytes

    def get_fixed_shapes(self) -> tuple[Shape, ...]:
        """Return the input shapes, or raise ValueError if one has a symbolic size with no default."""
        return tuple(map(self.model.get_fixed_shape, self.inputs))

    def create_plan(self, shapes: Sequence[Shape] | None = None) -> NetworkPlan:
        return NetworkPlan.create(self.model.import_graph(self.get_fixed_shapes() if shapes is None else shapes))

    def load_executable(self, shapes: tuple[Shape, ...] | None = None) -> Executable:
        """Return the code for `shapes`, from memory, from the disk cache, or compiled now."""
        shapes = self.get_fixed_shapes() if shapes is None else shapes
        if reason := get_unsupported_reason(self.target):
            raise RuntimeError(
                f"a network compiled for {self.target.attrs['mcpu']} cannot run here: {reason}; "
                "export it, or compile it with target='host'"
            )

        with LOCK, history.prepend_logs(self.logs):
            if shapes not in self._executables:
                entry = cache.get_or_create(self._get_cache_key(shapes), lambda: self._create_cache_entry(shapes))
                code = pickle.load(stream := io.BytesIO(entry))
                executable = Executable(replace(code, constants=memoryview(entry)[stream.tell() :]))
                if len(self._executables) >= MAX_LOADED_SHAPES:
                    del self._executables[next(iter(self._executables))]
                    self._calls.clear()
                self._executables[shapes] = executable
            return self._executables[shapes]

    def unload(self) -> None:
        """Release the loaded code. The next call loads it again, with the tuning records that are then active."""
        with LOCK:
            self._executables.clear()
            self._calls.clear()

    def parse_inputs(self, values: Sequence[Any], named: dict[str, Any]) -> list[np.ndarray]:
        """Return the arguments of a call as arrays, in the order of `inputs`, and check their shapes and dtypes."""
        names = [info.name for info in self.inputs]
        if len(values) == 1 and isinstance(values[0], Mapping) and not named:
            named = dict(values[0])
            values = []
        if len(values) > len(names) or named.keys() != set(names[len(values) :]):
            given = f"{len(values)} by position" + (f" and {list(named)} by name" if named else "")
            raise TypeError(f"the network takes the inputs {names}, but received {given}")
        values = [*values, *map(named.get, names[len(values) :])]
        arrays = [as_array(f"the input {name!r}", value) for name, value in zip(names, values, strict=True)]
        check_arrays(self.inputs, arrays)
        return arrays

    def __call__(self, /, *values: Any, **named: Any) -> Any:
        """Return the output, or a tuple of several. `out=` takes arrays for them, as for a kernel."""
        out = named.pop("out") if "out" in named and all(info.name != "out" for info in self.inputs) else None
        is_direct = not named and all(type(value) is np.ndarray for value in values)
        arrays = values if is_direct else self.parse_inputs(values, named)
        call = self._calls.get(key := tuple([(array.shape, array.dtype) for array in arrays]))
        if call is None:
            arrays = self.parse_inputs(arrays, {})
            call = self.load_executable(tuple(array.shape for array in arrays)).bind(arrays)
            calls.store_call(self._calls, key, call)
        return call(arrays, out)

    def profile(self, /, *values: Any, **named: Any) -> Profile:
        """Call the network repeatedly on these inputs, and return the time of each stage. Print it for a table."""
        arrays = self.parse_inputs(values, named)
        return measure_profile(self.load_executable(tuple(array.shape for array in arrays)), arrays)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(format_tensor, tensors)) for tensors in (self.inputs, self.outputs))
        return f"<Network {self.model.source.name!r} for {self.target.attrs['mcpu']}: ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model, not code. A network for the host runs on the host that unpickles it."""
        target = "host" if self.target is resolve_target("host") else json.loads(str(self.target))
        return _restore_network, (self.model, self.inputs, target), {"logs": self.logs}

    def _create_cache_entry(self, shapes: tuple[Shape, ...]) -> bytes:
        """The constants follow the pickle, since unpickling would copy them."""
        plan = self.create_plan(shapes)
        self._check_fits_in_memory(plan)
        code = compile_network(plan, self.target, "main", lambda module, _: objects.get_object_code(module), True)
        return pickle.dumps(replace(code, constants=b"")) + code.constants

    def _check_fits_in_memory(self, plan: NetworkPlan) -> None:
        constants = {node for stage in plan.stages for node in stage.inputs if node.is_constant}
        tensors: list[Any] = [*plan.inputs, *plan.outputs, *constants]
        required_bytes = plan.arena_bytes + sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in tensors)
        subject = f"{self.model.source.name} with the input shapes {[x.shape for x in plan.inputs]}"
        check_physical_memory(subject, required_bytes, "its tensors")

    def _get_cache_key(self, shapes: tuple[Shape, ...]) -> str:
        active_logs = history.list_active_logs(get_cpu_key(self.target))
        logs = [(kind, str(path), hashlib.sha256(path.read_bytes()).hexdigest()) for kind, path in active_logs]
        return json.dumps(["network", self._digest, shapes, str(self.target), logs])


def _restore_network(model: Model, inputs: tuple[TensorInfo, ...], target: TargetLike) -> Network:
    return Network(model, inputs, resolve_target(target))


def compile(
    model: Any, shapes: ShapesLike = None, *, target: TargetLike = "host", outputs: Sequence[str] | None = None
) -> Network:
    """Compile an ONNX or TFLite file, or an `onnx.ModelProto`, into one native function.

    `shapes` fixes symbolic input sizes, as a list or by input name. Without it, each new input shape compiles on its
    first call. `outputs` names the tensors to compute, in place of the model's outputs.
    """
    resolved_target, source = resolve_target(target), Model.read(model, outputs)
    network = Network(source, source.resolve_inputs(shapes), resolved_target)
    if network.has_fixed_shapes and get_unsupported_reason(resolved_target):
        network.outputs  # noqa: B018 - this validates a network for another CPU
    elif network.has_fixed_shapes:
        network.load_executable()
    return network
