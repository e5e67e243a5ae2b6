"""session.json, and the tables and charts made from it. A row never holds more than one phase of one job."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from bench.protocol import display, statistics, writing
from bench.protocol.jobs import JobReport, SessionJob, Status
from bench.protocol.spec import Spec

Row = dict[str, Any]
# Raised when a key of session.json changes its meaning or goes away.
SESSION_FORMAT = 1
QUANTILES = ("median", "p10", "p90")
SHOWN_PHASES = {"measured": "Measured runs", "first": "First requests"}
TITLE, AXIS = "# Session: ", "tokens a second: median, and p10 to p90"
SESSION = writing.json_kind("session.json", lambda fields: fields.keys() >= {"format", "status", "excluded", "cells"})
SUMMARY = writing.FileKind("summary of a session", lambda file: file.read(len(TITLE)) == TITLE.encode())
CHART = writing.FileKind("chart of a session", lambda file: AXIS.encode() in file.read(1 << 20))
CHART_NAME = "{model}-{mode}.svg"


@dataclass
class JobResult:
    job: SessionJob
    outcome: Status | Literal["invalid-report", "dead", "crashed", "not-started"]
    cause: str | None
    exit_code: int | None = None
    report: JobReport | None = None


def _identify(job: SessionJob) -> Row:
    keys = job.model_dump(include={"mode", "runtime", "model", "case", "length", "new_tokens"})
    return {"job": job.name, **keys, "adapter": job.settings.adapter}


def _cell(report: JobReport, phase: str) -> Row:
    runs = [run for run in report.runs if run.phase == phase]
    samples = {
        key: [value for run in runs if (value := getattr(run, key)) is not None]
        for key in ("load_seconds", "first_token_seconds", "tokens_per_second")
    }
    samples["step_seconds"] = [step for run in runs for step in run.step_seconds]
    return {
        **_identify(report.job),
        "phase": phase,
        "runs": len(runs),
        **{key: statistics.summarise(values)._asdict() if values else None for key, values in samples.items()},
        "finish_reasons": Counter(run.finish_reason for run in runs),
        **report.model_dump(include={"peak_host_bytes", "peak_device_bytes"}),
    }


def _pair(left: JobReport, right: JobReport) -> Row:
    first, second = left.runs[0].tokens, right.runs[0].tokens
    return {
        **left.job.model_dump(include={"model", "case", "length"}),
        "runtimes": [left.job.runtime, right.job.runtime],
        "tokens": [len(first), len(second)],
        "common_prefix": len(list(takewhile(lambda both: both[0] == both[1], zip(first, second, strict=False)))),
        "identical": first == second,
    }


@dataclass
class Session:
    status: Literal["preparing", "bad-spec", "running", "ok", "incomplete", "interrupted"] = "preparing"
    error: str | None = None
    spec: Spec | None = None
    files: dict[str, dict[str, str]] = field(default_factory=dict)
    results: list[JobResult] = field(default_factory=list)

    def record(self) -> Row:
        good = {each.job.name: each.report for each in self.results if each.outcome == "ok" and each.report}
        sides = [good.get(each.job.name) for each in self.results if each.job.mode == "pair"]
        return {
            "format": SESSION_FORMAT,
            "status": self.status,
            "error": self.error,
            "spec": self.spec and self.spec.model_dump(exclude_none=True),
            "files": self.files,
            "systems": {report.job.runtime: report.system for report in good.values()},
            "jobs": [_identify(each.job) | {"outcome": each.outcome, "exit": each.exit_code} for each in self.results],
            "excluded": [
                {"job": each.job.name, "outcome": each.outcome, "cause": each.cause}
                for each in self.results
                if each.outcome != "ok"
            ],
            "cells": [
                _cell(report, phase)
                for report in good.values()
                for phase in SHOWN_PHASES
                if any(run.phase == phase for run in report.runs)
            ],
            "pairs": [_pair(one, two) for one, two in zip(sides[::2], sides[1::2], strict=True) if one and two],
        }

    def write(self, out: Path) -> Row:
        record = self.record()
        writing.write_text(out / "session.json", SESSION, json.dumps(record, indent=1) + "\n")
        return record


def _figure(summary: Row | None, scale: float = 1) -> str:
    if not summary:
        return ""
    median, low, high = (f"{scale * summary[key]:,.{2 - (scale * summary['median'] > 99)}f}" for key in QUANTILES)
    return f"{median} ({low} to {high})" if summary["samples"] > 1 else median


def _timing_row(cell: Row) -> Row:
    peaks = {f"{memory} GiB": cell[f"peak_{memory}_bytes"] for memory in ("device", "host")}
    return {
        **{key: cell[key] for key in ("mode", "model", "case", "length", "runtime", "adapter")},
        "tokens/s": _figure(cell["tokens_per_second"]),
        "first token, ms": _figure(cell["first_token_seconds"], 1e3),
        "step, ms": _figure(cell["step_seconds"], 1e3),
        "load, s": _figure(cell["load_seconds"]),
        "finish": ", ".join(f"{count} {reason}" for reason, count in cell["finish_reasons"].items()),
        **{key: "" if peak is None else f"{peak / 2**30:.2f}" for key, peak in peaks.items()},
    }


def _text(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key} {item}" for key, item in value.items() if item]
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _chart(cells: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and a session with nothing measured draws nothing

    figure = Figure((8, 1.2 + 0.3 * len(cells)), layout="constrained")
    axes, runtimes = figure.subplots(), list(dict.fromkeys(cell["runtime"] for cell in cells))
    medians, lows, highs = ([cell["tokens_per_second"][key] for cell in cells] for key in QUANTILES)
    spans = [(median - low, high - median) for median, low, high in zip(medians, lows, highs, strict=True)]
    bars = axes.barh(
        range(len(cells)),
        medians,
        xerr=list(zip(*spans, strict=True)),
        color=[f"C{runtimes.index(cell['runtime'])}" for cell in cells],
        tick_label=["{case}, {length:,} tokens: {runtime} ({adapter})".format(**cell) for cell in cells],
    )
    axes.bar_label(bars, [f"{median:,.1f}" for median in medians], padding=3)
    axes.set(title="{model}: {mode}".format(**cells[0]), xlabel=AXIS)
    axes.margins(x=0.15)
    axes.invert_yaxis()
    with writing.writing(path, CHART) as draft:
        figure.savefig(draft, format="svg", metadata={"Date": None})


def check_summary(jobs: list[SessionJob], out: Path) -> None:
    """Raises if the summary or a chart of these jobs would replace another file."""
    writing.check_output(out / "summary.md", SUMMARY)
    for job in jobs:
        writing.check_output(out / CHART_NAME.format(**dict(job)), CHART)


def write_summary(record: Row, out: Path) -> str:
    """Write summary.md and its charts from the content of session.json. Returns the Markdown."""
    tables = {
        title: [_timing_row(cell) for cell in record["cells"] if cell["phase"] == phase]
        for phase, title in SHOWN_PHASES.items()
    }
    tables |= {"Reference pairs": record["pairs"], "Excluded": record["excluded"]}
    tables["Systems"] = [
        {"runtime": runtime}
        | {key: system[key] for key in ("cards", "cpu", "driver", "versions", "commit", "modified")}
        for runtime, system in record["systems"].items()
    ]
    sections = [TITLE + record["status"], "A figure is the median, with p10 to p90 in brackets."]
    for title, rows in tables.items():
        if rows:
            table = display.markdown_table([map(_text, row.values()) for row in rows], list(rows[0]))
            sections += [f"## {title}", table]
    charts = defaultdict(list)
    for cell in record["cells"]:
        if cell["phase"] == "measured" and cell["tokens_per_second"]:
            charts[CHART_NAME.format(**cell)].append(cell)
    images = (f"![{name}]({name})" for name in charts)
    writing.write_text(out / "summary.md", SUMMARY, "\n\n".join([*sections, *images]) + "\n")
    for name, cells in charts.items():
        _chart(cells, out / name)
    return "\n\n".join(sections)
