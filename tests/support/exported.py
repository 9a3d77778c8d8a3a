"""Runs exported programs, natively or under qemu-user."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

require_zig = pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs the arm extra")


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def get_emulator_command(cpu):
    """Return the command prefix that emulates `cpu`. Skip the test if the emulator is missing."""
    qemu, sysroot = "qemu-aarch64", "/usr/aarch64-linux-gnu"
    if cpu == "cortex-a7":
        qemu, sysroot = "qemu-arm", "/usr/arm-linux-gnueabihf"
    if not shutil.which(qemu) or not Path(sysroot, "lib/libc.so.6").exists():
        pytest.skip("needs Debian's qemu-user, libc6-arm64-cross and libc6-armhf-cross")
    return qemu, "-cpu", cpu, "-L", sysroot


def run_program(*command, status=0, **environment):
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)
    assert process.returncode == status, process.stdout + process.stderr
    return process.stdout
