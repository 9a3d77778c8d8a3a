"""Times the compilation of tensor expressions against their size. Linear time gives a ratio near that of the sizes."""

import argparse
import time
from collections.abc import Callable

from tvm import te

from tvmconv.schedules import Machine, Program
from tvmconv.te import conv2d
from tvmconv.toolchain.targets import resolve_target

SHAPE = 1, 16, 16, 16


def add_elementwise(x: te.Tensor, w: te.Tensor, index: int) -> te.Tensor:
    return te.compute(SHAPE, lambda *i: x(*i) * 0.5 + index)


def add_transpose(x: te.Tensor, w: te.Tensor, index: int) -> te.Tensor:
    return te.compute(SHAPE, lambda n, h, v, c: x[n, h, v, c] + x[n, v, h, c] * (index + 2))


def add_convolution(x: te.Tensor, w: te.Tensor, index: int) -> te.Tensor:
    return conv2d(x, w, padding="SAME")


def measure_compile_seconds(add_operation: Callable[..., te.Tensor], count: int) -> tuple[float, int]:
    """Return the CPU seconds from tensors to object code, and the number of stages."""
    x, w, target = te.placeholder(SHAPE), te.placeholder((3, 3, 1, 16)), resolve_target("host")
    y = x
    for index in range(count):
        y = add_operation(y, w, index)
    start = time.process_time()
    program = Program([x, w], [y], Machine.from_target(target))
    program.build({}, target).inspect_source("asm")
    return time.process_time() - start, len(program.stages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[30, 300], help="operations in each expression")
    counts = parser.parse_args().counts
    for add_operation in add_elementwise, add_transpose, add_convolution:
        for count in counts:
            seconds, stage_count = measure_compile_seconds(add_operation, count)
            name = add_operation.__name__.removeprefix("add_")
            print(f"{name:12} {count:5} operations {stage_count:5} stages {seconds:7.2f} s", flush=True)


if __name__ == "__main__":
    main()
