"""The JSON files that tritonkern writes. Each says what it is and its version, and is replaced in one step."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock

from tritonkern.runtime.writing import ANY_FILE, FileKind, json_kind, write_text

Parsed = TypeVar("Parsed")
Field = TypeVar("Field")

MAX_BYTES = 16 << 20


class StoredFormat(NamedTuple):
    """`version` is raised when a field changes its meaning or goes away. `remedy` ends an error message."""

    name: str
    version: int
    remedy: str

    @property
    def kind(self) -> FileKind:
        return json_kind(self.name, lambda fields: fields.get("format") == self.name)

    def _text(self, fields: dict[str, Any]) -> str:
        return json.dumps({"format": self.name, "version": self.version, **fields}, indent=1, allow_nan=False) + "\n"

    def write(self, path: Path, fields: dict[str, Any]) -> None:
        """For a path that the user chose. A file of another kind is refused."""
        write_text(path, self.kind, self._text(fields))

    def update(self, path: Path, merged: Callable[[], dict[str, Any]]) -> None:
        """For a file in the cache, which processes share. `merged` reads it afresh, and returns the fields to write.

        A lock is held from the read to the write, so no process loses another's entries. Readers need no lock.
        """
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            write_text(path, ANY_FILE, self._text(merged()))

    def read(self, path: Path, parse: Callable[[dict[str, Any]], Parsed]) -> Parsed:
        """Whatever `parse` trips over is reported as damage, in a ValueError that names the file."""
        try:
            if path.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
            fields = typed(json.loads(path.read_bytes()), dict)
            if fields["format"] != self.name:
                raise ValueError(f"its format is {fields['format']!r:.60}")
            if fields["version"] == self.version:
                return parse(fields)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a sound {self.name} ({cause}): {self.remedy}") from None
        found = f"{fields['version']!r:.20}"
        raise ValueError(
            f"{path} is a {self.name} of version {found}, and this is version {self.version}: {self.remedy}"
        )


def typed(value: Any, kind: type[Field], *others: type) -> Field:
    """`value`, which must be of exactly one of these types."""
    if type(value) not in (kind, *others):
        raise TypeError(f"{value!r:.40} is no {kind.__name__}")
    return value
