"""Exported kernels on emulated boards. The selftest puts each array against a guard page at either end."""

import random
import re
from pathlib import Path

import pytest
from exported import get_emulator_command, require_programs, require_zig, run_program
from harness import create_conv, create_pool

from tvmconv import build, export
from tvmconv.arguments import FLOAT_DTYPES, LAYOUTS
from tvmconv.layers import read_layers

EXAMPLE = Path(__file__).parents[2] / "examples/board"
BOARDS = {"raspberry-pi-3": "cortex-a53", "raspberry-pi-4": "cortex-a72", "armv7": "cortex-a7"}


def create_random_layers(layout, rng):
    """Every operator and gradient, with channel counts that leave partial vectors. Pool inputs have NaNs."""

    def draw_geometry():
        def draw_pair(low, high):
            return rng.randint(low, high), rng.randint(low, high)

        sizes = {
            "size": draw_pair(9, 19),
            "window": draw_pair(2, 3),
            "stride": draw_pair(1, 2),
            "dilation": draw_pair(1, 2),
        }
        return sizes | {"batch": rng.randint(1, 3), "padding": rng.choice(["SAME", "VALID", 1])}

    def draw_depthwise(**options):
        return create_conv(layout, rng.choice([3, 7, 13, 22]), 1, rng.choice([1, 1, 2]), **draw_geometry(), **options)

    def draw_grouped():
        return create_conv(
            layout, rng.randint(1, 5), rng.choice([2, 3, 4, 9]), rng.choice([2, 3, 5, 8]), **draw_geometry()
        )

    def draw_max_pool(**options):
        return create_pool(layout, rng.choice([3, 7, 13, 22]), **draw_geometry(), **options)

    return [
        draw_depthwise(
            bias=True, activation=rng.choice(["relu6", "hardswish", "silu"]), dtype=rng.choice(FLOAT_DTYPES)
        ),
        draw_grouped(),
        rng.choice([draw_depthwise, draw_grouped])().grad_input(),
        rng.choice([draw_depthwise, draw_grouped])().grad_filter(),
        draw_max_pool(),
        draw_max_pool(return_indices=True, dtype=rng.choice([*FLOAT_DTYPES, "int8", "uint8", "int32", "int64"])),
        draw_max_pool(return_indices=rng.random() < 0.5).grad_input(),
    ]


@require_zig
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("board", BOARDS)
def test_random_layers_pass_on_the_board(board, layout, tmp_path):
    qemu = get_emulator_command(BOARDS[board])
    large = create_conv(layout, 37, size=(40, 40), batch=3)  # Enough work to be shared among threads.
    ops = [
        *create_random_layers(layout, random.Random(board + layout)),
        large if layout == "NHWC" else large.grad_filter(),
    ]
    export({f"layer{i}": op for i, op in enumerate(ops)}, target=board, out=tmp_path)
    assert "8 of 8 layers passed" in run_program(*qemu, tmp_path / "selftest", "--threads", "3", "--no-timing")


@require_zig
def test_half_precision_and_doubles_on_32_bits(tmp_path):
    qemu = get_emulator_command("cortex-a7")
    layers = {dtype: create_conv("NHWC", 5, size=(3, 4), dtype=dtype, activation="silu") for dtype in FLOAT_DTYPES}
    layers |= {f"pool_{dtype}": create_pool("NHWC", 5, 2, size=(4, 4), dtype=dtype) for dtype in FLOAT_DTYPES}
    export(layers, target="armv7", out=tmp_path)
    assert "8 of 8 layers passed" in run_program(*qemu, tmp_path / "selftest", "--no-timing")


@require_programs("aarch64-linux-gnu-gcc")
@pytest.mark.parametrize("cc", [pytest.param(None, marks=require_zig), "aarch64-linux-gnu-gcc -Wall -Werror"])
def test_the_example_links_with_gcc(cc, tmp_path):
    qemu, program = get_emulator_command("cortex-a53"), tmp_path / "main"
    export(read_layers(EXAMPLE / "layers.toml"), target="aarch64", out=tmp_path, cc=cc)
    for library in [tmp_path / "libkernels.a", "-pthread", "-lm"], [f"-L{tmp_path}", "-lkernels", "-Wl,-rpath,$ORIGIN"]:
        run_program("aarch64-linux-gnu-gcc", EXAMPLE / "main.c", f"-I{tmp_path}", *library, "-o", program)
        assert run_program(*qemu, program) == "at the impulse: 1.50, in the background: 0.50\n"


@pytest.mark.parametrize(
    ("target", "multiply_add"), [("jetson-orin", r"fmla\s+v\d+\.4s"), ("armv7", r"v(fma|mla|mul)\.f32\s+q")]
)
def test_convolutions_use_neon(target, multiply_add):
    op = create_conv("NHWC", 8)
    for workload in op, op.grad_input(), op.grad_filter():
        assert re.search(multiply_add, build(workload, target=target).source("asm"))


@require_zig
@pytest.mark.parametrize(("triple", "cpu"), [("arm64-linux-gnu", "cortex-a72"), ("arm-linux-gnueabihf", "cortex-a7")])
def test_other_spellings_of_a_triple(triple, cpu, tmp_path):
    qemu = get_emulator_command(cpu)
    export({"pool": create_pool("NHWC", 5, 2, size=(4, 4))}, target={"mtriple": triple}, out=tmp_path)
    assert "1 of 1 layers passed" in run_program(*qemu, tmp_path / "selftest", "--no-timing")
