"""Reads a model's inputs from .npy files, and saves its outputs without replacing any of the user's files."""

import hashlib
import itertools
import os
import re
import tempfile
import tokenize
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

# The checksums of the files that were saved in a directory, in the format of sha256sum.
MANIFEST_NAME = ".tvmconv.sha256"
MANIFEST_LINE = re.compile(r"[0-9a-f]{64}  [ -~]+")
MAX_STEM_LENGTH = 100


def load_array(path: Path) -> np.ndarray:
    with path.expanduser().open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, TypeError, OverflowError, MemoryError, SyntaxError, tokenize.TokenError) as error:
            reason = " ".join(str(error).split())
            raise ValueError(f"{path} is not a .npy file of numbers, or it is truncated: {reason}") from None


def assign_output_paths(names: Iterable[str], directory: Path, input_paths: Iterable[Path]) -> dict[str, Path]:
    """Return a file in `directory` for each tensor name, or raise OSError if one must not be replaced."""
    ancestor = next(filter(os.path.lexists, (directory, *directory.parents)))
    if not ancestor.is_dir():
        raise NotADirectoryError(f"cannot save the outputs in {directory}: {ancestor} is not a directory")
    paths = {name: directory / file_name for name, file_name in _assign_file_names(list(names)).items()}
    saved_lines, inputs = _read_manifest(directory), {path.expanduser().resolve() for path in input_paths}
    for path in filter(os.path.lexists, paths.values()):
        is_input = path.resolve() in inputs
        if is_input or not path.is_file() or _create_manifest_line(path) not in saved_lines.values():
            reason = "is an input" if is_input else "was not saved by tvmconv"
            raise FileExistsError(f"cannot replace {path}, which {reason}; move it, or choose another --out")
    return paths


def save_arrays(arrays: Mapping[str, np.ndarray], directory: Path) -> None:
    """Save `arrays` by file name. A failure to write one leaves the earlier files in `directory` unchanged."""
    directory.mkdir(parents=True, exist_ok=True)
    lines = _read_manifest(directory)
    with tempfile.TemporaryDirectory(prefix=".tvmconv-", dir=directory) as staging:
        for file_name, array in arrays.items():
            np.save(Path(staging, file_name), array)
            lines[file_name] = _create_manifest_line(Path(staging, file_name))
        Path(staging, MANIFEST_NAME).write_text("".join(f"{line}\n" for line in lines.values()))
        for file_name in (*arrays, MANIFEST_NAME):
            os.replace(Path(staging, file_name), directory / file_name)


def _assign_file_names(names: list[str]) -> dict[str, str]:
    """Return portable file names that differ in more than letter case. Names that need no change have priority."""
    stems = {name: re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip("_.-")[:MAX_STEM_LENGTH] or "output" for name in names}
    used_stems = set()
    for name in sorted(names, key=lambda name: stems[name] != name):
        candidates = itertools.chain([stems[name]], map(f"{stems[name]}_{{}}".format, itertools.count(2)))
        stems[name] = next(stem for stem in candidates if stem.lower() not in used_stems)
        used_stems.add(stems[name].lower())
    return {name: f"{stem}.npy" for name, stem in stems.items()}


def _create_manifest_line(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}"


def _read_manifest(directory: Path) -> dict[str, str]:
    """Return the manifest's lines by file name, or raise FileExistsError if another kind of file has its path."""
    if not os.path.lexists(path := directory / MANIFEST_NAME):
        return {}
    if not path.is_file() or not all(map(MANIFEST_LINE.fullmatch, lines := path.read_text("latin-1").splitlines())):
        raise FileExistsError(f"cannot replace {path}, which is not a checksum file; move it, or choose another --out")
    return {line.partition("  ")[2]: line for line in lines}
