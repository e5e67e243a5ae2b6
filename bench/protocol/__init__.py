"""The measuring protocol of docs/protocol.md. Only a runtime that needs torch imports it; the launcher never does."""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

ROOT = Path(__file__).resolve().parents[2]


def _by_path(name: str) -> ModuleType:
    """One module of tritonkern. Importing the package would import torch."""
    spec = spec_from_file_location(f"{__name__}.{name}", ROOT / f"tritonkern/{name.replace('.', '/')}.py")
    assert spec and spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


if TYPE_CHECKING:
    from tritonkern.runtime import display, writing
    from tritonkern.timing import statistics
else:
    display, writing, statistics = map(_by_path, ("runtime.display", "runtime.writing", "timing.statistics"))

__all__ = ["ROOT", "display", "statistics", "writing"]
