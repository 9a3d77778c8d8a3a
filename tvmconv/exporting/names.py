"""C identifiers for an export, its layers and their operands."""

import itertools
import re
from collections.abc import Collection, Container, Sequence

from tvmconv.exporting import system_names
from tvmconv.toolchain.c_compiler import Toolchain

DEFAULT_NAME = "kernels"
DEFAULT_NETWORK_NAME = "model"

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


def parse_export_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string such as {DEFAULT_NAME!r}, not {name!r}")
    if not _IDENTIFIER.fullmatch(name):
        raise ValueError(f"name must be a letter followed by letters, digits and underscores, not {name!r}")
    if system_names.is_system_library(name):
        raise ValueError(f"name must not be {name!r}: lib{name}.so would shadow a system library")
    if system_names.is_reserved(f"{name}_layer"):
        raise ValueError(f"name must not be {name!r}: identifiers that start with {name}_ are reserved")
    return name


def check_header_name(name: str, toolchain: Toolchain) -> None:
    if system_names.is_system_header(name, toolchain):
        raise ValueError(f"name must not be {name!r}: {name}.h would shadow the system header <{name}.h>")


def get_thread_functions(name: str) -> list[str]:
    return [f"{name}_set_num_threads", f"{name}_get_num_threads"]


def get_private_prefix(name: str) -> str:
    return f"tvmconv_private_{name}_"


def assign_function_names(layer_names: Collection[str], name: str, reserved: Container[str]) -> dict[str, str]:
    """Map each layer name to a distinct C function name that is not in `reserved`."""
    prefix = "" if name == DEFAULT_NAME else f"{name}_"
    functions = _assign_identifiers(list(layer_names), "layer", reserved, prefix, get_thread_functions(name))
    return dict(zip(layer_names, functions, strict=True))


def assign_parameter_names(operand_names: Sequence[str], reserved: Container[str]) -> tuple[str, ...]:
    """Return a distinct C parameter name for each operand."""
    return tuple(_assign_identifiers(operand_names, "operand", reserved))


def _assign_identifiers(
    texts: Sequence[str], fallback: str, reserved: Container[str], prefix: str = "", assigned: Collection[str] = ()
) -> list[str]:
    """Return a distinct identifier for each of `texts`. Those that are already valid identifiers take precedence."""

    def is_valid(identifier: str) -> bool:
        return bool(_IDENTIFIER.fullmatch(identifier)) and identifier not in reserved

    used = set(assigned)
    identifiers = [""] * len(texts)
    for index, text in sorted(enumerate(texts), key=lambda item: not is_valid(prefix + item[1])):
        stem = prefix + text
        if not is_valid(stem):
            stem = prefix + ("_".join(re.findall("[A-Za-z0-9]+", text)) or fallback)
        if not is_valid(stem) or (stem in used and not is_valid(f"{stem}_2")):
            stem = f"{fallback}_{stem}"
        candidates = itertools.chain([stem], (f"{stem}_{suffix}" for suffix in itertools.count(2)))
        identifiers[index] = next(name for name in candidates if name not in used and is_valid(name))
        used.add(identifiers[index])
    return identifiers
