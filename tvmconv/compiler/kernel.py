"""`build`: from a workload or tensor expressions to a cached, callable kernel."""

import functools
import hashlib
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import te
from tvm.target import Target

from tvmconv import arguments, runtime
from tvmconv.calling import calls
from tvmconv.calling.arrays import as_array
from tvmconv.compiler import signatures
from tvmconv.compiler.bound_kernel import BoundKernel
from tvmconv.compiler.cache_key import hash_expression
from tvmconv.compiler.configs import (
    Config,
    ConfigLike,
    ParsedConfig,
    allows_records,
    fill_default_configs,
    parse_config,
    select_overrides,
)
from tvmconv.records import history, logs
from tvmconv.runtime.lock import LOCK
from tvmconv.schedules import Machine, Program
from tvmconv.toolchain.targets import TargetLike, get_unsupported_reason, resolve_target
from tvmconv.workloads import Operand, Tensors, Workload
from tvmconv.workloads.base import InputCheck, get_relaxations

MAX_KERNELS = 512

# The bound calls of the NumPy functions, keyed by their unparsed arguments.
resolved_calls: dict[Hashable, calls.Call] = {}


class Kernel(calls.ImmutableFunction):
    """A compiled workload or expression, made by `build`. Call it on arrays, with any batch size."""

    def __init__(
        self,
        inputs: Tensors,
        outputs: Tensors,
        target: Target,
        config: ParsedConfig,
        has_single_output: bool,
        matches: Sequence[history.Match] = (),
        input_check: InputCheck | None = None,
    ) -> None:
        super().__init__()
        self.target = target
        self._inputs, self._outputs, self._has_single_output = inputs, outputs, has_single_output
        self._input_names = [tensor.name for tensor in inputs]
        self._input_check = input_check
        self._relaxations = get_relaxations(input_check)
        self._functions: dict[runtime.Threads, tvm_ffi.Function] = {}
        self._unsupported_reason = get_unsupported_reason(target)
        # With default configs, a disk-cache hit skips the analysis. A kernel for another CPU is not compiled yet,
        # so the analysis validates it.
        needs_analysis = config is not None or matches or self._unsupported_reason
        self._overrides = select_overrides(self._program, config, matches) if needs_analysis else {}
        # The source digest covers the heuristics, and therefore the default configs.
        stage_knobs = {index: dict(override) for index, override in self._overrides.items()}
        identity = [hash_expression([inputs, outputs]), stage_knobs, self._relaxations.value, json.loads(str(target))]
        identity_json = json.dumps([*identity, runtime.get_source_digest()], sort_keys=True)
        self.cache_key = hashlib.sha256(identity_json.encode()).hexdigest()
        if self._unsupported_reason is None:
            self.function()

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self._inputs, self._outputs, Machine.from_target(self.target), relaxations=self._relaxations)

    @functools.cached_property
    def configs(self) -> tuple[Config, ...]:
        """The config of each stage, in execution order."""
        with LOCK:
            return fill_default_configs(self._program, self._overrides)

    @property
    def config(self) -> Config:
        """The config of the primary stage."""
        return self.configs[self._program.primary_index]

    def function(self, threads: runtime.Threads = "shared") -> tvm_ffi.Function:
        """Return the raw function. It takes C-contiguous inputs, then outputs, with bfloat16 as uint16.

        With `threads="torch"` it runs on PyTorch's threads and uses their count.
        """
        if self._unsupported_reason is not None:
            raise RuntimeError(
                f"a kernel built for {self.target.attrs['mcpu']} cannot run here: {self._unsupported_reason}; "
                "build it with target='host'"
            )
        if threads not in self._functions:
            self._functions[threads] = runtime.load_kernel(self.cache_key, self.module, threads)
        return self._functions[threads]

    def module(self, name: str = "main") -> tvm.runtime.Module:
        """Compile a new LLVM module whose function is called `name`."""
        with LOCK:
            return self._program.build(self._overrides, self.target, name=name)

    def source(self, kind: str = "tir") -> str:
        """Return the kernel as scheduled TIR ("tir"), LLVM IR ("ll") or assembly ("asm")."""
        kind = arguments.parse_choice("source", kind, ("tir", "ll", "asm"))
        with LOCK:
            if kind == "tir":
                return self._program.lower(self._overrides).script()
            return self.module().inspect_source(kind)

    def bind(self, *constants: Any) -> BoundKernel:
        """Return a function of the first input alone. It holds copies of `constants`, the other inputs.

        Weights are packed once, in the order in which the kernel reads them.
        """
        self.function()
        names = self._input_names[1:]
        if not names or len(constants) != len(names):
            raise TypeError(f"bind takes the inputs after the first ({', '.join(names)}), not {len(constants)} arrays")
        arrays = list(map(as_array, names, constants, strict=True))
        for operand, array in zip(signatures.infer_operands(self._inputs[1:], (), arrays)[0], arrays, strict=True):
            operand.check(array.shape, array.dtype.name)
        with LOCK:
            machine, indices = Machine.from_target(self.target), range(1, len(self._inputs))
            program = Program(
                self._inputs, self._outputs, machine, constant_indices=indices, relaxations=self._relaxations
            )
            function = runtime.load_kernel(
                f"{self.cache_key} bound", lambda: program.build(self._overrides, self.target)
            )
            packed = program.pack_constants(self._overrides, dict(zip(indices, arrays, strict=True)))
        values = [packed.get(index, array) for index, array in zip(indices, arrays, strict=True)]
        return BoundKernel(
            self._infer_operands, self._add_input_check(function), arrays, values, self._has_single_output
        )

    def _infer_operands(self, arrays: Sequence[np.ndarray]) -> tuple[list[Operand], list[Operand]]:
        return signatures.infer_operands(self._inputs, self._outputs, arrays)

    def _add_input_check(self, function: Callable[..., Any]) -> Callable[..., Any]:
        check = self._input_check
        return check.wrap_function(function, build(check).function()) if check else function

    def _create_call(self, arrays: Sequence[np.ndarray], out: Any) -> calls.Call:
        inputs, outputs = self._infer_operands(arrays)
        calls.check_arguments(inputs, outputs, arrays, out)
        function = self._add_input_check(self.function())
        return calls.bind_function(function, outputs, self._input_names, arrays, self._has_single_output)


@functools.lru_cache(MAX_KERNELS)
def _build_workload_kernel(
    op: Workload, target_json: str, config_json: str, matches: tuple[history.Match, ...]
) -> Kernel:
    """The cache key is JSON because, unlike a tuple, it distinguishes True from 1."""
    inputs, outputs = op.tensors()
    target, config = Target(json.loads(target_json)), json.loads(config_json)
    return Kernel(inputs, outputs, target, config, len(outputs) == 1, matches, op.get_input_check())


def build(
    op: Workload | te.Tensor | Sequence[te.Tensor],
    inputs: Sequence[te.Tensor] | None = None,
    *,
    target: TargetLike = "host",
    config: ConfigLike = None,
) -> Kernel:
    """Compile a workload, or tensor expressions of the placeholders `inputs`.

    `config` is a complete or partial dict of the primary stage's knobs, or a list with one such dict or None for each
    stage. A kernel of a list of tensors returns a tuple.
    """
    resolved_target, parsed_config = resolve_target(target), parse_config(config)
    if isinstance(op, Workload):
        if inputs is not None:
            raise TypeError(f"a workload takes no inputs, but inputs is {inputs!r}; pass target= and config= by name")
        with LOCK:  # Threads that build the same kernel then share one compilation.
            matches = history.find_matches(op, resolved_target) if allows_records(parsed_config) else ()
            config_json = json.dumps(parsed_config, sort_keys=True)
            return _build_workload_kernel(op.with_batch(1), str(resolved_target), config_json, matches)
    outputs = signatures.as_tensors("op, unless it is a Workload such as Conv2d,", op)
    placeholders = signatures.as_tensors("inputs", inputs)
    signatures.check_signature(placeholders, outputs)
    with LOCK:
        return Kernel(placeholders, outputs, resolved_target, parsed_config, isinstance(op, te.Tensor))


def clear_caches() -> None:
    """Clear the in-memory kernel caches, so that later calls select their configs again. The disk cache is kept."""
    with LOCK:
        _build_workload_kernel.cache_clear()
        resolved_calls.clear()


@contextmanager
def apply_history_best(log: logs.PathLike) -> Iterator[None]:
    """Within the block, and in every thread, workloads take their configs from `log` before any other."""
    path = Path(log).expanduser().absolute()
    path.open("rb").close()  # Report a missing file now, not at a later call.
    with LOCK:
        history.applied_logs.insert(0, path)
        clear_caches()
    try:
        yield
    finally:
        with LOCK:
            history.applied_logs.remove(path)
            clear_caches()
