"""Target names, and whether a target's code can run on this machine."""

import difflib
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from numpy._core._multiarray_umath import __cpu_features__
from tvm.target import Target, codegen

type TargetLike = str | Mapping[str, Any] | Target


def _create_x86_options(cpu: str) -> dict[str, Any]:
    return {"mtriple": "x86_64-linux-gnu", "mcpu": cpu}


def _create_aarch64_options(cpu: str) -> dict[str, Any]:
    return {"mtriple": "aarch64-linux-gnu", "mcpu": cpu, "mattr": ["+neon"]}


TARGETS = {
    "x86-64-v3": _create_x86_options("x86-64-v3"),
    "x86-64-v4": _create_x86_options("x86-64-v4"),
    "aarch64": _create_aarch64_options("generic"),
    "cortex-a53": _create_aarch64_options("cortex-a53"),
    "cortex-a72": _create_aarch64_options("cortex-a72"),
    "cortex-a76": _create_aarch64_options("cortex-a76"),
    "armv7": {
        "mtriple": "armv7l-unknown-linux-gnueabihf",
        "mcpu": "cortex-a7",
        "mattr": ["+neon"],
        "mfloat-abi": "hard",
    },
    "raspberry-pi-3": _create_aarch64_options("cortex-a53"),
    "raspberry-pi-4": _create_aarch64_options("cortex-a72"),
    "raspberry-pi-5": _create_aarch64_options("cortex-a76"),
    "jetson-orin": _create_aarch64_options("cortex-a78ae"),
    "rk3588": _create_aarch64_options("cortex-a76"),
}

# Each architecture's canonical name in a triple, and the spellings of LLVM, Debian and `uname -m` for it.
_ARCHITECTURES = {
    "x86_64": "x86_64|amd64|x64",
    "aarch64": "aarch64|arm64",
    "armv6k": "armv6(h?l|kz?)?",
    "armv7l": "arm|armhf|(arm|thumb)v7(a|ve|h?l|neon)?",
    "armv8a": "(arm|thumb)v8[al]?",
}

# LLVM's names for the instructions that our kernels may compile to, and NumPy's. LLVM lists what a CPU
# model should have; NumPy asks the CPU itself, which in a virtual machine may offer less.
_NUMPY_FEATURES = {
    "ssse3": "SSSE3",
    "sse4.1": "SSE41",
    "sse4.2": "SSE42",
    "popcnt": "POPCNT",
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA3",
    "f16c": "F16C",
    "fma4": "FMA4",
    "xop": "XOP",
    "avx512f": "AVX512F",
    "avx512cd": "AVX512CD",
    "avx512vl": "AVX512VL",
    "avx512bw": "AVX512BW",
    "avx512dq": "AVX512DQ",
    "avx512ifma": "AVX512IFMA",
    "avx512vnni": "AVX512VNNI",
    "avx512vbmi": "AVX512VBMI",
    "avx512vbmi2": "AVX512VBMI2",
    "avx512bitalg": "AVX512BITALG",
    "avx512vpopcntdq": "AVX512VPOPCNTDQ",
    "avx512fp16": "AVX512FP16",
    "fullfp16": "ASIMDHP",
    "fp16fml": "ASIMDFHM",
    "dotprod": "ASIMDDP",
    "sve": "SVE",
}
# Those that NumPy does not report; for them the CPU's model is trusted.
_MODEL_FEATURES = {"bmi", "bmi2", "lzcnt", "movbe", "sse4a", "tbm", "gfni", "avxvnni", "avxneconvert", "avx512bf16"}
_MODEL_FEATURES |= {"avx10.1", "avx10.2", "egpr", "ndd", "bf16", "i8mm", "sve2", "sme", "rcpc", "cssc", "mops"}


def _create_unknown_name_error(kind: str, name: str, known: Collection[str]) -> ValueError:
    close_matches = difflib.get_close_matches(name.lower(), known, n=5)
    hint = f"did you mean {', '.join(close_matches)}?" if close_matches else f"choose from {', '.join(known)}"
    return ValueError(f"unknown {kind} {name!r}; {hint}")


def _normalise_triple(triple: str) -> str:
    """Return `triple` with the canonical spelling of its architecture, or raise `ValueError` if it is unsupported."""
    spelling, *fields = triple.lower().replace("x86-64", "x86_64").split("-")
    if re.fullmatch(r"(arm|thumb|aarch64)\w*(eb|_be|\db)|(arm|thumb)eb\w*", spelling):
        raise ValueError(f"target's mtriple {triple!r} is big-endian, but only little-endian targets are supported")
    if fields and re.search("x32|ilp32", fields[-1]):
        raise ValueError(f"target's mtriple {triple!r} has 32-bit pointers on a 64-bit CPU, which is not supported")
    architecture = next((name for name, pattern in _ARCHITECTURES.items() if re.fullmatch(pattern, spelling)), None)
    if architecture is None:
        raise ValueError(f"target's mtriple must be for x86_64, aarch64 or 32-bit arm (v6 to v8), not {triple!r}")
    # Without the vendor field LLVM does not parse the ABI, and calls helper functions that the EABI lacks.
    if architecture.startswith("arm") and fields[:1] == ["linux"]:
        fields.insert(0, "unknown")
    return "-".join([architecture, *fields])


def get_architecture(target: Target) -> str:
    """Return the instruction set of a resolved target: "x86_64", "aarch64" or, for 32 bits, "arm"."""
    name = str(target.attrs["mtriple"]).split("-")[0]
    return "arm" if name.startswith("arm") else name


def _get_cpu_features(target: Target) -> set[str]:
    return set(map(str, codegen.llvm_get_cpu_features(target)))


def _find_missing_features(features: set[str]) -> set[str]:
    return {name for name in features & _NUMPY_FEATURES.keys() if not __cpu_features__.get(_NUMPY_FEATURES[name])}


def _create_host_target() -> Target:
    triple = _normalise_triple(codegen.llvm_get_system_triple())
    model = {"kind": "llvm", "mtriple": triple, "mcpu": codegen.llvm_get_system_cpu()}
    missing = sorted(_find_missing_features(_get_cpu_features(Target(model))))
    return Target(model | {"mattr": [f"-{name}" for name in missing]} if missing else model)


@functools.cache
def _get_named_target(name: str) -> Target:
    return _create_host_target() if name == "host" else Target({"kind": "llvm", **TARGETS[name]})


def _create_target(options: Mapping[str, Any]) -> Target:
    if options.get("kind", "llvm") != "llvm":
        raise ValueError(f"target must be of kind 'llvm', not {options['kind']!r}")
    triple = _normalise_triple(str(options.get("mtriple", codegen.llvm_get_system_triple())))
    architecture = triple.split("-")[0]
    cpu = str(options.get("mcpu", "x86-64" if architecture == "x86_64" else "generic")).lower()
    # LLVM would only log a misspelt CPU, and build generic code.
    if not codegen.llvm_is_valid_cpu(cpu, triple):
        known = codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple}))
        raise _create_unknown_name_error(f"{architecture} mcpu", cpu, list(map(str, known)))
    defaults = {"mfloat-abi": "hard"} if triple.endswith("eabihf") else {}
    return Target({**defaults, **options, "kind": "llvm", "mtriple": triple, "mcpu": cpu})


def resolve_target(target: TargetLike) -> Target:
    """Return the TVM target, with an explicit `mtriple` and `mcpu`, for a name, a dict or a `Target`."""
    if isinstance(target, str):
        if target.lower() not in ("host", *TARGETS):
            raise _create_unknown_name_error("target", target, ("host", *TARGETS))
        return _get_named_target(target.lower())
    if isinstance(target, Target):
        return _create_target(dict(target.export()))
    if isinstance(target, Mapping):
        return _create_target(target)
    raise TypeError(f"target must be a name such as 'host', a dict or a tvm.target.Target, not {target!r}")


def get_unsupported_reason(target: Target) -> str | None:
    """Return why this machine cannot run code built for a resolved target, or None if it can."""
    host = _get_named_target("host")
    target_architecture, host_architecture = get_architecture(target), get_architecture(host)
    if target_architecture != host_architecture:
        return f"it is for {target_architecture}, and this machine is {host_architecture}"
    required = _get_cpu_features(target)
    missing = _find_missing_features(required) | (required & _MODEL_FEATURES) - _get_cpu_features(host)
    return f"this CPU lacks {', '.join(sorted(missing))}" if missing else None
