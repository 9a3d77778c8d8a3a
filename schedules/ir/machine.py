"""The properties of a CPU that the templates depend on."""

from dataclasses import dataclass, replace

import tvm
from tvm.target import codegen

KIB = 1024
LINE_BYTES = 64


@dataclass(frozen=True)
class Machine:
    """Derived from the target only, never from the host, so that a target always gives the same kernel."""

    vector_bytes: int
    registers: int
    # A load can mask lanes, so its range may extend past the end of an array.
    has_masked_loads: bool = False
    # A store can mask lanes, and any shuffle of two vectors is one instruction.
    has_masked_stores: bool = False
    # A multiply-add takes one lane of a register as a factor, so one load provides several factors.
    multiplies_by_lane: bool = False
    # Shifting two vectors into one costs less than loading it from an unaligned address.
    shifts_cheaply: bool = False
    # One load can split two or four vectors into vectors of every second or every fourth element.
    has_deinterleaving_loads: bool = False
    # The dtypes whose maximum instruction propagates a NaN in either operand.
    nan_maxima: tuple[str, ...] = ()
    # The templates fix the order of loads and multiply-adds. On ARM, LLVM's order spills registers, and an in-order
    # core stalls if an instruction uses the result of a recent one.
    needs_static_schedule: bool = False
    # The cost of a load relative to a multiply-add.
    load_cost: float = 1
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB

    @staticmethod
    def from_target(target: tvm.target.Target) -> Machine:
        triple = str(target.attrs["mtriple"])
        if triple.startswith("aarch64"):
            return _NEON
        if triple.startswith("arm"):
            return replace(_NEON, registers=16, nan_maxima=("float32",))
        if triple.startswith("x86_64") and codegen.target_has_features("avx512f", target):
            return Machine(
                64, 32, has_masked_loads=True, has_masked_stores=True, shifts_cheaply=True, l2_bytes=1024 * KIB
            )
        if triple.startswith("x86_64") and codegen.target_has_features("avx", target):
            return Machine(32, 16, has_masked_loads=True)
        return Machine(16, 16)

    @property
    def usable_registers(self) -> int:
        """Early loads occupy some registers, and so does LLVM's reordering of a long tile."""
        return self.registers - max(5 * (self.registers > 16), 2 * self.needs_static_schedule)

    @property
    def transposed_bytes(self) -> int:
        """The row size of the square blocks that a copy transposes with shuffles."""
        return max(self.vector_bytes // 2, 16)

    def prefers_swapped_quarters(self, dtype: str, lanes: int, step: float) -> bool:
        """Return whether inputs `step` apart load fastest in the lane order of `swap_middle_quarters`."""
        return step == 2 and self.vector_bytes == 32 and lanes == self.get_lane_count(dtype)

    def can_deinterleave(self, dtype: str, lanes: int) -> bool:
        """Return whether strided vectors of `lanes` are built by shifting the results of de-interleaving loads."""
        is_supported = self.has_deinterleaving_loads and self.shifts_cheaply and dtype == "float32"
        return is_supported and lanes == self.get_lane_count(dtype)

    def get_lane_count(self, dtype: str) -> int:
        return self.vector_bytes // get_item_size(get_register_dtype(dtype))


_NEON = Machine(
    vector_bytes=16,
    registers=32,
    multiplies_by_lane=True,
    shifts_cheaply=True,
    has_deinterleaving_loads=True,
    nan_maxima=("float32", "float64"),
    needs_static_schedule=True,
    load_cost=2,
    l2_bytes=256 * KIB,
)


def get_item_size(dtype: str) -> int:
    return max(tvm.DataType(dtype).bits // 8, 1)


def get_register_dtype(dtype: str) -> str:
    """Half-precision values are widened as they are loaded and rounded as they are stored."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def get_storage_dtype(dtype: str) -> str:
    """Return the element type of a buffer of `dtype`. LLVM would store a vector of bools as bits, not bytes."""
    return {"bfloat16": "uint16", "bool": "uint8"}.get(dtype, dtype)
