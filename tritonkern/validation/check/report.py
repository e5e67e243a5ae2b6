"""The report of `tritonkern check`. It holds no paths and no host names, so it can be shared as it is."""

import math
import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

import torch
import triton

from tritonkern.runtime.display import markdown, markdown_table
from tritonkern.runtime.stored import StoredFormat, typed
from tritonkern.runtime.writing import is_stream

REPORT = StoredFormat("tritonkern check report", 1, "`tritonkern check` makes a new one")
PASS, FAIL, SKIP = "pass", "FAIL", "skip"


class Result(NamedTuple):
    """`value` is what was measured, if it is a finite number, and `limit` what it was held against."""

    name: str
    status: str
    value: float | None = None
    limit: float | None = None
    note: str = ""


def at_most(name: str, value: float, limit: float, note: str = "") -> Result:
    if not math.isfinite(value):
        return Result(name, FAIL, None, float(limit), "the result is not finite")
    return Result(name, PASS if value <= limit else FAIL, float(value), float(limit), note)


def attempt(name: str, check: Callable[[], Iterable[Result]]) -> Iterator[Result]:
    """A check that raises has failed, and the others still run."""
    try:
        yield from check()
    except Exception as error:
        yield Result(name, FAIL, note=" ".join(f"{type(error).__name__}: {error}".split())[:300])


def software() -> dict[str, str]:
    gpu_stack = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return {
        "system": f"{platform.system()} {platform.release()}, Python {platform.python_version()}",
        "torch": f"{torch.__version__} ({gpu_stack if torch.version.hip or torch.version.cuda else 'CPU'})",
        "triton": triton.__version__,
    }


@dataclass
class Report:
    """`devices` has the results of each device, under its description. A run that died is not `finished`."""

    setting: dict[str, str]
    devices: dict[str, list[Result]] = field(default_factory=dict)
    finished: bool = False

    def named(self, status: str) -> list[str]:
        return [result.name for results in self.devices.values() for result in results if result.status == status]

    def write(self, path: Path) -> None:
        """A stream cannot take back a report, so it gets only the finished one."""
        if is_stream(path) and not self.finished:
            return
        devices = {name: [result._asdict() for result in results] for name, results in self.devices.items()}
        REPORT.write(path, {"setting": self.setting, "finished": self.finished, "devices": devices})

    @classmethod
    def read(cls, path: Path) -> "Report":
        def result(fields: dict[str, Any]) -> Result:
            if fields["status"] not in (PASS, FAIL, SKIP):
                raise ValueError(f"{fields['status']!r:.40} is no status")
            value, limit = (typed(fields[name], float, NoneType) for name in ("value", "limit"))
            return Result(typed(fields["name"], str), fields["status"], value, limit, typed(fields["note"], str))

        def parse(fields: dict[str, Any]) -> "Report":
            devices = {name: list(map(result, rows)) for name, rows in typed(fields["devices"], dict).items()}
            return cls(typed(fields["setting"], dict), devices, typed(fields["finished"], bool))

        return REPORT.read(path, parse)

    def markdown(self) -> str:
        parts = ["\n".join(f"- {markdown(name)}: {markdown(value)}" for name, value in self.setting.items())]
        for device, results in self.devices.items():
            headers = "check", "result", "value", "limit", "note"
            parts += [f"**{markdown(device)}**", markdown_table(results, headers, ".3g")]
        counts = ", ".join(f"{len(self.named(status))} {status}" for status in (PASS, FAIL, SKIP))
        return "\n\n".join([*parts, counts if self.finished else f"{counts}; the run did not finish"])
