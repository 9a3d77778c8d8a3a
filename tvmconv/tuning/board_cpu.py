"""Checks that each board has the target's CPU, since its times are recorded for that CPU."""

import threading

from tvm.target import Target, codegen

from tvmconv.records import logs
from tvmconv.toolchain.targets import get_architecture, resolve_target
from tvmconv.tuning.session import CpuModel

_X86_LEVEL_FEATURES = ("sse4.2", "avx2", "avx512f")


def _is_generic(target: Target) -> bool:
    """Return whether `target` names an instruction set, not a CPU model."""
    name = str(target.attrs["mcpu"])
    return name == "generic" or name.startswith("x86-64") or str(target) == str(resolve_target("armv7"))


def _find_mismatch(target: Target, cpu: CpuModel) -> str | None:
    """Return why `cpu` does not belong to `target`, or None if it does."""
    board = Target({"kind": "llvm", "mtriple": cpu.triple, "mcpu": cpu.name})
    if (architecture := get_architecture(board)) != get_architecture(target):
        return f"its architecture is {architecture!r}, not {get_architecture(target)!r}"
    if not _is_generic(target):
        return None if cpu.name == target.attrs["mcpu"] else f"its CPU is {cpu.name!r}"
    for feature in _X86_LEVEL_FEATURES if architecture == "x86_64" else ():
        if codegen.target_has_features(feature, target) and not codegen.target_has_features(feature, board):
            return f"its CPU, {cpu.name!r}, lacks {feature}"
    return None


class BoardCpuChecker:
    """A generic target accepts any model of its instruction set, but all boards of one run must have the same."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._first_name: str | None = None
        self._lock = threading.Lock()

    def check_cpu(self, cpu: CpuModel | None, board_name: str) -> None:
        """Raise `ValueError` if times measured on `cpu` do not belong in the run."""
        target_name = self._target.attrs["mcpu"]
        if cpu is None:
            logs.emit_warning(f"{board_name} has a TVM without LLVM, so its CPU cannot be compared with {target_name}")
            return
        if mismatch := _find_mismatch(self._target, cpu):
            raise ValueError(
                f"{board_name} does not match the target {target_name}: {mismatch}; "
                "change the target, or give this board another key"
            )
        with self._lock:
            self._first_name = self._first_name or cpu.name
        if cpu.name != self._first_name:
            raise ValueError(
                f"{board_name} has the CPU {cpu.name!r} and another has {self._first_name!r}, "
                "so their times cannot be compared; give each CPU its own key"
            )
