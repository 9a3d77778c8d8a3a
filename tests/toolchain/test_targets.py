"""Spellings of target triples."""

import pytest

from tvmconv.toolchain.targets import get_architecture, resolve_target


@pytest.mark.parametrize(
    ("triple", "expected_triple", "expected_architecture"),
    [
        ("arm64-linux-gnu", "aarch64-linux-gnu", "aarch64"),
        ("AArch64-Linux-GNU", "aarch64-linux-gnu", "aarch64"),
        ("amd64-pc-linux-gnu", "x86_64-pc-linux-gnu", "x86_64"),
        ("x86-64-linux-gnu", "x86_64-linux-gnu", "x86_64"),
        ("arm-linux-gnueabihf", "armv7l-unknown-linux-gnueabihf", "arm"),
        ("armv7a-linux-gnueabihf", "armv7l-unknown-linux-gnueabihf", "arm"),
        ("thumbv7neon-unknown-linux-gnueabihf", "armv7l-unknown-linux-gnueabihf", "arm"),
        ("armv8l-linux-gnueabihf", "armv8a-unknown-linux-gnueabihf", "arm"),
    ],
)
def test_triples_are_normalised(triple, expected_triple, expected_architecture):
    target = resolve_target({"mtriple": triple})
    assert (target.attrs["mtriple"], get_architecture(target)) == (expected_triple, expected_architecture)
    assert target.attrs.get("mfloat-abi") == ("hard" if expected_architecture == "arm" else None)
    assert str(resolve_target(target)) == str(target)


@pytest.mark.parametrize(
    ("triple", "message"),
    [
        ("aarch64_be-linux-gnu", "big-endian"),
        ("armeb-linux-gnueabihf", "big-endian"),
        ("armv7eb-linux-gnueabihf", "big-endian"),
        ("armebv7-linux-gnueabihf", "big-endian"),
        ("armv7b-linux-gnueabihf", "big-endian"),
        ("x86_64-linux-gnux32", "32-bit pointers"),
        ("aarch64-linux-gnu_ilp32", "32-bit pointers"),
        ("arm64_32-apple-watchos", "must be for x86_64"),
        ("armv7m-none-eabi", "must be for x86_64"),
        ("riscv64-linux-gnu", "must be for x86_64"),
        ("", "must be for x86_64"),
    ],
)
def test_unsupported_triples_are_rejected(triple, message):
    with pytest.raises(ValueError, match=message):
        resolve_target({"mtriple": triple})
