"""Object code on disk. The cache is disposable: whatever is missing, damaged or unwritable is compiled again."""

import hashlib
import os
import re
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from dnnjit.core import notices, settings, system
from dnnjit.jit import llvm

MAX_BYTES = 512 << 20
_SWEEP_EVERY = 256  # one write in so many, chosen by its key, checks the folder's size
_DIGEST = hashlib.sha256().digest_size
_RECORD = struct.Struct(f"<{_DIGEST}s{_DIGEST}sQ")  # in a blob: key, checksum and length, before the code

compiles = 0
hits = 0
_offered: dict[bytes, bytes] = {}


class ObjectCode(NamedTuple):
    key: bytes
    code: bytes


def folder() -> Path | None:
    chosen = settings.current().cache_dir
    if chosen is False:
        return None
    return (platformdirs.user_cache_path("dnnjit") if chosen is True else chosen) / "kernels"


def object_code(ir: str, machine: llvm.Machine) -> ObjectCode:
    """The compiled `ir`. The key is the IR itself with the machine and LLVM's version: all that shapes the code."""
    ir = f"{ir}\n{llvm.WRITABLE_BYTE}"
    return cached(f"{llvm.VERSION} {machine}\n{ir}", lambda: llvm.compile_object(ir, machine))


def cached(recipe: str, build: Callable[[], bytes]) -> ObjectCode:
    """What `build` gives, where `recipe` says all that shapes it."""
    global compiles, hits
    key, where = hashlib.sha256(recipe.encode()).digest(), folder()
    if code := _offered.get(key) or (where and _read(where / key.hex(), key)):
        hits += 1
        return ObjectCode(key, code)
    code = build()
    compiles += 1
    if where:
        try:
            _write(where / key.hex(), _checksum(key, code) + code)
            if key[0] % _SWEEP_EVERY == 0:
                sweep(where, MAX_BYTES)
        except OSError as error:
            notices.tell("warn", f"the disk cache cannot keep a kernel: {error}")
    return ObjectCode(key, code)


def kept(name: str, data: bytes) -> Path | None:
    """A file for other tools to read, if it can be written. `name` starts with a digest, so that it is swept too."""
    if where := folder():
        with suppress(OSError):
            if not (where / name).exists():
                _write(where / name, data)
            return where / name
    return None


def named_code(name: bytes, ir: Callable[[], str], machine: llvm.Machine) -> ObjectCode:
    """`object_code`, where `name` stands for the IR. Its entry holds the IR's key, so the IR need not be made."""
    global hits
    where = folder()
    if where and (key := _read(where / name.hex(), name)) and (code := _read(where / key.hex(), key)):
        hits += 1
        return ObjectCode(key, code)
    compiled = object_code(ir(), machine)
    if where:
        with suppress(OSError):
            _write(where / name.hex(), _checksum(name, compiled.key) + compiled.key)
    return compiled


def to_blob(objects: Iterable[ObjectCode]) -> bytes:
    return b"".join(_RECORD.pack(key, _checksum(key, code), len(code)) + code for key, code in objects)


@contextmanager
def offered(blob: bytes) -> Iterator[None]:
    """A blob's objects count as cached. As on disk, a damaged or stale one is compiled again."""
    start = 0
    while start + _RECORD.size <= len(blob):
        key, checksum, length = _RECORD.unpack_from(blob, start)
        start += _RECORD.size + length
        if checksum == _checksum(key, code := blob[start - length : start]):
            _offered[key] = code
    try:
        yield
    finally:
        _offered.clear()


def _checksum(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()


def _read(path: Path, key: bytes) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        if system.is_private(os.fstat(file.fileno())):  # never run what another user could write
            checksum, code = file.read(_DIGEST), file.read()
            if checksum == _checksum(key, code):
                return code
    return None


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(prefix=path.name, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def entries(where: Path) -> list[Path]:
    """The cache's own files, named by their keys. Anything else in the folder is not ours."""
    return [Path(entry.path) for entry in _scan(where)]


def _scan(where: Path) -> list[os.DirEntry[str]]:
    """A full cache has some 50,000 files, too many to make a `Path` of each whenever it is swept."""
    is_ours = re.compile(f"[0-9a-f]{{{2 * _DIGEST}}}").match
    try:
        with os.scandir(where) as listing:
            return [entry for entry in listing if is_ours(entry.name)]
    except OSError:
        return []


def sweep(where: Path, most: int) -> None:
    """Delete the oldest entries until at most `most` bytes remain."""
    for entry in sorted(_scan(where), key=lambda entry: -entry.stat().st_mtime):
        most -= entry.stat().st_size
        if most < 0:
            Path(entry.path).unlink(missing_ok=True)
