"""Counts executed aarch64 instructions under qemu, and aggregates them."""

import itertools
import os
import re
import subprocess
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

_MULTIPLY_ADD = r"(fmla|fmls|fmul|fmadd|fmsub|fnmadd|fnmsub) "
_BACKWARD_BRANCH = re.compile(r"(b|b\.\w+|cbn?z|tbn?z) .*#(-\d+)$")


class Instruction(NamedTuple):
    address: int
    text: str
    execution_count: int

    @property
    def is_vector_multiply_add(self) -> bool:
        """A sum's first term may be a multiply without an addend."""
        return bool(re.match(_MULTIPLY_ADD + "v", self.text))

    @property
    def is_scalar_multiply_add(self) -> bool:
        return bool(re.match(_MULTIPLY_ADD + "[hsd]", self.text))

    @property
    def is_vector_spill(self) -> bool:
        return bool(re.match(r"(ld|st)\w+ [{qdsh].*\[sp", self.text))

    @property
    def is_integer_spill(self) -> bool:
        return bool(re.match(r"(ld|st)\w+ [xw].*\[sp", self.text))


Profile = list[Instruction]


def run_command(*command: str | Path, **options: object) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def build_plugin(directory: Path) -> Path:
    major = int(re.findall(r"version (\d+)", run_command("qemu-aarch64", "--version"))[0])
    version, plugin = 1 if major < 9 else 2, directory / "count.so"
    source = Path(__file__).with_name("count.c")
    run_command("cc", "-O2", "-shared", "-fPIC", f"-DPLUGIN_VERSION={version}", source, "-o", plugin)
    return plugin


def collect_profiles(command: Sequence[str | Path], plugin: Path, cpu: str, llvm: str) -> list[Profile]:
    """Return one profile per pair of markers. `command` starts qemu-aarch64; `llvm` is the LLVM tools' suffix."""
    text = run_command(*command, env=os.environ | {"QEMU_PLUGIN": str(plugin), "QEMU_CPU": cpu})
    profiles = []
    for section in text.split("end\n")[:-1]:
        totals: Counter[tuple[int, int]] = Counter()
        for address, word, execution_count in (map(int, line.split()) for line in section.splitlines()):
            totals[address, word] += execution_count
        keys = sorted(totals)
        code = " ".join(hex(byte) for _, word in keys for byte in word.to_bytes(4, "little"))
        listing = run_command(f"llvm-mc{llvm}", "--disassemble", "--triple=aarch64", "--mattr=+all", input=code)
        lines = [" ".join(line.split("//")[0].split()) for line in listing.splitlines()]
        lines = [line for line in lines if line and not line.startswith(".")]
        profiles.append([Instruction(key[0], line, totals[key]) for key, line in zip(keys, lines, strict=True)])
    return profiles


def count_executed(profile: Profile, predicate: Callable[[Instruction], bool] = lambda _: True) -> int:
    return sum(instruction.execution_count for instruction in profile if predicate(instruction))


def count_vector_multiply_adds(profile: Profile) -> int:
    return count_executed(profile, lambda instruction: instruction.is_vector_multiply_add)


def find_hottest_loop(profile: Profile) -> Profile:
    """Return the shortest loop around the basic block with the most multiply-adds, without its cold paths."""
    blocks = [list(group) for _, group in itertools.groupby(profile, lambda instruction: instruction.execution_count)]
    hottest = max(blocks, key=lambda block: (count_vector_multiply_adds(block), count_executed(block)))
    first, last = hottest[0].address, hottest[-1].address
    branches = (
        (instruction, _BACKWARD_BRANCH.match(instruction.text))
        for instruction in profile
        if 2 * instruction.execution_count >= hottest[0].execution_count
    )
    loops = [(instruction.address + int(match[2]), instruction.address) for instruction, match in branches if match]
    enclosing_loops = [(start, stop) for start, stop in loops if start <= first and last <= stop]
    start, stop = min(enclosing_loops, key=lambda loop: loop[1] - loop[0], default=(first, last))
    return [
        instruction
        for instruction in profile
        if start <= instruction.address <= stop and 2 * instruction.execution_count >= hottest[0].execution_count
    ]


def estimate_cycles(loop: Profile, cpu: str, llvm: str) -> float:
    """Return llvm-mca's cycles for one iteration of the loop, assuming that every load hits L1."""
    iteration_count = 20
    options = (
        "--mtriple=aarch64",
        f"--mcpu={cpu}",
        f"--iterations={iteration_count}",
        "--all-views=false",
        "--summary-view",
    )
    report = run_command(f"llvm-mca{llvm}", *options, input="\n".join(instruction.text for instruction in loop))
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / iteration_count
