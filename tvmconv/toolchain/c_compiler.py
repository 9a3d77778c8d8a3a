"""The C compiler and archiver for a target."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm.target import Target

from tvmconv.toolchain.targets import get_architecture, resolve_target

_ZIG = (sys.executable, "-m", "ziglang")
# A binary linked against glibc 2.17 runs on every later version.
_ZIG_TARGETS = {
    "x86_64": "x86_64-linux-gnu.2.17",
    "aarch64": "aarch64-linux-gnu.2.17",
    "arm": "arm-linux-gnueabihf.2.17",
}
_ELF_MACHINES = {"x86_64": 62, "aarch64": 183, "arm": 40}


class ToolchainError(OSError):
    """The compiler is missing, is for another CPU, or failed."""


@dataclass(frozen=True)
class Toolchain:
    """Runs in `directory`, to which all file names are relative."""

    cc: tuple[str, ...]
    architecture: str
    directory: Path

    @staticmethod
    def find(target: Target, cc: str | os.PathLike[str] | None, directory: Path) -> Toolchain:
        """Return `cc` if given, else Zig's cross compiler, else the system's `cc` for the host architecture."""
        architecture, triple = get_architecture(target), str(target.attrs["mtriple"])
        if "linux" not in triple or "android" in triple:
            raise ValueError(f"export is for Linux targets, but the mtriple is {triple!r}")
        if architecture == "arm" and target.attrs.get("mfloat-abi") != "hard" and cc is None:
            raise ValueError("a 32-bit ARM target needs 'mfloat-abi': 'hard', or a compiler (--cc) for its own ABI")
        if cc is None and importlib.util.find_spec("ziglang"):
            return Toolchain((*_ZIG, "cc", "-target", _ZIG_TARGETS[architecture]), architecture, directory)
        if cc is None and (architecture != get_architecture(resolve_target("host")) or not shutil.which("cc")):
            raise ToolchainError(
                f"exporting for {architecture} needs a linker: pip install 'tvmconv[arm]', or pass a compiler as --cc"
            )
        command = "cc" if cc is None else os.fspath(cc)
        program, *options = [command] if shutil.which(command) else shlex.split(command) or [""]
        if not (path := shutil.which(program)):
            raise ToolchainError(f"cannot find the C compiler {program!r}")
        return Toolchain((os.path.abspath(path), *options), architecture, directory)

    def write(self, file: str, content: str | bytes) -> str:
        (self.directory / file).write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    def preprocess(self, source: str) -> str:
        """Return the C text `source` after preprocessing, with its `#define` directives retained."""
        return self._run(*self.cc, "-std=gnu11", "-E", "-dD", self.write("preprocess.c", source))

    def compile(self, source: str, *options: str) -> str:
        """Compile `source`, and return the name of the object file."""
        output = Path(source).with_suffix(".o").name
        self._run(*self.cc, "-std=gnu11", "-O2", "-g0", "-fPIC", *options, "-c", source, "-o", output)
        machine = int.from_bytes((self.directory / output).read_bytes()[18:20], "little")
        if machine != _ELF_MACHINES[self.architecture]:
            raise ToolchainError(f"the compiler {shlex.join(self.cc)} does not generate {self.architecture} Linux code")
        return output

    def link(self, output: str, inputs: Sequence[str], *options: str) -> None:
        self._run(*self.cc, "-O2", "-s", "-Wl,--gc-sections", *options, *inputs, "-pthread", "-lm", "-o", output)

    def archive(self, output: str, objects: Sequence[str]) -> None:
        is_zig = self.cc[: len(_ZIG)] == _ZIG
        ar = (*_ZIG, "ar") if is_zig else (self._run(*self.cc, "-print-prog-name=ar").strip(),)
        self._run(*ar, "rcsD", output, *objects)

    def _run(self, *command: str) -> str:
        # Zig would otherwise keep a copy of every object in the user's cache.
        environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(self.directory / "zig")}
        process = subprocess.run(command, cwd=self.directory, env=environment, capture_output=True, errors="replace")
        if process.returncode:
            raise ToolchainError(
                f"{shlex.join(command)} failed with status {process.returncode}:\n{process.stderr.strip()}"
            )
        return process.stdout
