"""The disk cache of object code. Any failure in it is a cache miss."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs
import tvm
import tvm_ffi

MAX_BYTES = 256 * 2**20
STALE_SECONDS = 3600

# The directory may contain the user's files, so only files with these names are deleted.
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.kernel")
_TEMPORARY_NAME = re.compile(r"[0-9a-f]{64}\.kernel\.\w+\.tmp")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def get_source_digest() -> str:
    """Returns a digest of our own source and TVM's version, for cache keys."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(f"{tvm.__version__} {tvm_ffi.__version__}".encode())
    # In a checkout, schedules/ is a symbolic link.
    paths = (Path(parent, name) for parent, _, names in os.walk(package, followlinks=True) for name in names)
    for path in sorted(paths):
        if path.suffix in (".py", ".ll", ".toml") and path.is_file():
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def get_cache_directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("TVMCONV_CACHE_DIR") or platformdirs.user_cache_dir("tvmconv")))


def get_or_create(key: str, create: Callable[[], bytes]) -> bytes:
    """Returns the bytes stored under `key`, or creates and stores them."""
    entry = get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"
    code = _read_entry(entry)
    if code is None:
        code = create()
        if len(code) >= MAX_BYTES:
            return code
        # Evicting first also frees space on a full disk.
        with contextlib.suppress(OSError):
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _evict_entries(entry.parent, MAX_BYTES - _CHECKSUM_BYTES - len(code))
            _write_entry(entry, code)
    return code


def _compute_checksum(entry: Path, code: bytes) -> bytes:
    digest = hashlib.sha256(entry.name.encode())
    digest.update(code)
    return digest.digest()


def _read_entry(entry: Path) -> bytes | None:
    try:
        with entry.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            # An entry is code that we will run, so no other user may own it or have write permission.
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _compute_checksum(entry, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)  # Marks it as recently used.
    return code


def _write_entry(entry: Path, code: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(prefix=f"{entry.name}.", suffix=".tmp", dir=entry.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines([_compute_checksum(entry, code), code])
        os.replace(temporary, entry)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _evict_entries(directory: Path, available_bytes: int) -> None:
    """Keeps the most recently used entries that fit in `available_bytes`, and deletes stale temporary files."""
    entries = []
    for file in os.scandir(directory):
        with contextlib.suppress(OSError):  # Another process may be evicting too.
            if _ENTRY_NAME.fullmatch(file.name):
                entries.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
            elif _TEMPORARY_NAME.fullmatch(file.name) and file.stat().st_mtime < time.time() - STALE_SECONDS:
                os.unlink(file)
    for _, size, path in sorted(entries, reverse=True):
        available_bytes -= size
        if available_bytes < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
