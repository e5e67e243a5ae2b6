"""Every file is written through `writing`, so no output destroys another file or leaves half of one.

This module needs the standard library only. The protocol's launcher loads it without torch.
"""

import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

MAX_JSON_BYTES = 256 << 20


class FileKind(NamedTuple):
    """What an output is. It replaces only an empty file, or one that `recognises` accepts."""

    name: str
    recognises: Callable[[BinaryIO], object]


# For a file whose name tritonkern chose in its own folder, and for an input that is edited on purpose.
ANY_FILE = FileKind("file", lambda _: True)
NEW_FILE = FileKind("empty file", lambda _: False)


def json_kind(name: str, matches: Callable[[dict[str, Any]], object]) -> FileKind:
    def recognises(file: BinaryIO) -> object:
        if b"{" not in (start := file.read(64)):
            return False
        try:
            fields = json.loads(start + file.read(MAX_JSON_BYTES))
        except (ValueError, RecursionError):
            return False
        return isinstance(fields, dict) and matches(fields)

    return FileKind(name, recognises)


def cache_folder() -> Path | None:
    """Where results are kept between runs; it may not exist yet. None for a user who has no home."""
    caches = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return None if caches.startswith("~") else Path(caches, "tritonkern")


def _descriptor(path: Path) -> int | None:
    """The open descriptor that a path such as /dev/stdout stands for."""
    while path.exists() and path.is_symlink():
        if path.parent.resolve() == Path("/proc/self/fd").resolve():
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """A FIFO, a device or an open descriptor. A second write adds to the first, instead of replacing it."""
    return path.is_fifo() or path.is_char_device() or _descriptor(path) is not None


def _same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second) and first.is_file()
    return os.path.realpath(first) == os.path.realpath(second)


def check_output(path: Path, kind: FileKind, others: Iterable[Path] = ()) -> None:
    """Raises unless `writing` may write `path`. `others` are the job's inputs and its other outputs.

    Call it before long work, so that the result is not lost to a refusal.
    """
    for other in others:
        if _same_file(path, other):
            raise FileExistsError(f"cannot write {path}: the same run uses it as {other}; choose another name")
    with suppress(FileNotFoundError):
        size = path.stat().st_size  # raises for a loop of links, or a file in place of a folder
        if not os.access(path, os.W_OK):
            raise PermissionError(f"cannot write {path}: it is read-only")
        if is_stream(path):
            return
        if not path.is_file():
            raise FileExistsError(f"cannot write {path}: it is a folder, a disk or a socket; name a file")
        with path.open("rb") as file:
            if size and not kind.recognises(file):
                raise FileExistsError(f"cannot write {path}: it is no {kind.name}; choose another name, or delete it")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {path}: the folder {folder} is read-only")


@contextmanager
def writing(path: Path, kind: FileKind, others: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields a temporary file to fill. If nothing is raised, it then becomes `path` in one step.

    A link is followed, and a stream gets the bytes. The mode is the old file's, or else the umask's.
    """
    check_output(path, kind, others)
    if is_stream(path):
        with tempfile.TemporaryDirectory(prefix="tritonkern-") as scratch:
            yield (draft := Path(scratch, "draft"))
            descriptor = _descriptor(path)
            with draft.open("rb") as source, open(path if descriptor is None else os.dup(descriptor), "wb") as sink:
                shutil.copyfileobj(source, sink)
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tritonkern-", dir=target.parent) as scratch:
        (draft := Path(scratch, target.name)).touch()
        # Read now, since a library may put a file with a mode of its own in the draft's place.
        wanted = (target if target.exists() else draft).stat()
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # only root can give a file away
            os.chown(draft, -1, wanted.st_gid)
            os.chown(draft, wanted.st_uid, -1)
        with suppress(PermissionError):  # FAT has no modes
            draft.chmod(stat.S_IMODE(wanted.st_mode))
        draft.replace(target)


def write_text(path: Path, kind: FileKind, text: str) -> None:
    with writing(path, kind) as draft:
        draft.write_bytes(text.encode())
