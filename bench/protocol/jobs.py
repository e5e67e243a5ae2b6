"""What the launcher asks of a worker, and what the worker answers."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat

from bench.protocol.spec import Mode, Policy, Record, Runtime, Spec
from bench.protocol.workload import Manifest, locate

Phase = Literal["first", "warm-up", "measured", "reference"]
Status = Literal["ok", "failed", "timeout"]
EXIT_CODES: dict[Status, int] = {"ok": 0, "failed": 1, "timeout": 3}
PRECISION = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "HIPBLASLT_ALLOW_TF32": "0", "TRITON_INTERPRET": "0"}
# These would be hidden defaults, so a worker gets them from the spec and never from the shell.
FROM_SPEC_ONLY = ("TRITONKERN_", "LLAMA_", "GGML_", "NVIDIA_TF32_OVERRIDE", "TRITON_F32_DEFAULT")


class SessionJob(Record):
    """One cell. The two jobs of a reference pair follow each other. `files` is as `pin_files` gives it."""

    name: str
    mode: Mode
    runtime: str
    model: str
    case: str
    length: int
    new_tokens: int
    context: int
    settings: Runtime
    policy: Policy
    environment: dict[str, str]
    manifest: str
    manifest_sha256: str
    files: dict[str, str]

    def schedule(self) -> list[tuple[Phase, bool]]:
        """Each run's phase, and whether the model is loaded afresh for it."""
        if self.mode == "pair":
            return [("reference", True)]
        policy = self.policy
        counts: dict[Phase, int] = {"first": policy.first_requests, "warm-up": policy.warm_ups}
        counts["measured"] = policy.measured
        phases = [phase for phase, count in counts.items() for _ in range(count)]
        return [(phase, policy.reload or phase == "first" or not index) for index, phase in enumerate(phases)]

    def check_environment(self, actual: Mapping[str, str]) -> None:
        for name in (*self.environment, *(name for name in actual if name.startswith(FROM_SPEC_ONLY))):
            if actual.get(name) != self.environment.get(name):
                raise ValueError(f"{name} is {actual.get(name)!r}, but the job needs {self.environment.get(name)!r}")


class Reply(Record):
    """`tokens` lacks the stop token. `tokens_per_second` counts the tokens after the first, if there are any."""

    tokens: list[NonNegativeInt]
    finish_reason: Literal["length", "stop"]
    first_token_seconds: PositiveFloat
    tokens_per_second: PositiveFloat | None
    step_seconds: list[PositiveFloat]


class Run(Reply):
    """In prefill mode `tokens_per_second` counts the prompt's tokens."""

    phase: Phase
    load_seconds: PositiveFloat | None
    priming_seconds: PositiveFloat | None


class JobReport(Record):
    format: Literal[1]
    job: SessionJob
    status: Status
    error: str | None = None
    system: dict[str, JsonValue] = Field(default_factory=dict)
    runs: list[Run] = Field(default_factory=list)
    peak_host_bytes: int | None = None
    peak_device_bytes: int | None = None

    def check(self, job: SessionJob, exit_code: int) -> None:
        if differing := [key for key, value in job if getattr(self.job, key) != value]:
            raise ValueError(f"the report is for another job: {', '.join(differing)} differ")
        if EXIT_CODES[self.status] != exit_code:
            raise ValueError(f"the report says {self.status}, but the worker exited with {exit_code}")
        if self.status != "ok":
            return
        if not self.system or not self.peak_host_bytes:
            raise ValueError("the report does not describe the system and its memory")
        if [(run.phase, run.load_seconds is not None) for run in self.runs] != job.schedule():
            raise ValueError("the report's runs and loads are not those of the policy")
        for index, run in enumerate(self.runs):
            full, missing = run.finish_reason == "length", job.new_tokens - len(run.tokens)
            if missing < 0 or full != (missing == 0) or (full and run.tokens_per_second is None):
                raise ValueError(f"run {index} has {len(run.tokens)} of {job.new_tokens} tokens, or no speed")
            if job.mode == "fixed" and len(run.step_seconds) != job.new_tokens - 1:
                raise ValueError(f"run {index} does not time every step")
            if (run.priming_seconds is None) != (job.mode == "pair"):
                raise ValueError(f"run {index} must be primed if it is timed, and only then")


def plan(spec: Spec, manifest: Manifest, folder: Path) -> list[SessionJob]:
    """The jobs in the order that they run, without their files. Runtimes take turns, so drift hits all alike."""
    return [
        SessionJob(name=f"{number:03}-{cell['mode']}-{cell['runtime']}", policy=spec.policy, files={}, **cell)
        for number, cell in enumerate(_cells(spec, manifest, folder), 1)
    ]


def _cells(spec: Spec, manifest: Manifest, folder: Path) -> Iterator[dict]:
    for index, grid in enumerate(spec.jobs):
        for model, case, wanted, runtime in product(grid.models, grid.cases, grid.lengths, grid.runtimes):
            frozen = manifest.models.get(model)
            if not frozen or frozen.synthetic != spec.models[model].synthetic:
                raise ValueError(f"models.{model} is not as the manifest has it; run --freeze again")
            if case not in frozen.cases or frozen.cases[case].source != spec.cases[case]:
                raise ValueError(f"cases.{case} is not as the manifest has it; run --freeze again")
            held, fed = len(frozen.cases[case].tokens), grid.new_tokens - 1 if grid.mode == "fixed" else 0
            length = max(held - fed, 1) if wanted == "all" else wanted
            if length + fed > held:
                raise ValueError(f"jobs.{index} needs {length + fed:,} tokens, but cases.{case} has {held:,}")
            # Priming writes two tokens, and llama-server stops one short of its context.
            if (needed := length + max(grid.new_tokens, 2) + 1) > grid.context:
                raise ValueError(f"jobs.{index}.context is {grid.context:,}, but cases.{case} needs {needed:,}")
            yield grid.model_dump(include={"mode", "new_tokens", "context"}) | {
                "runtime": runtime,
                "model": model,
                "case": case,
                "length": length,
                "settings": spec.runtimes[runtime],
                "environment": PRECISION | spec.runtimes[runtime].environment,
                "manifest": str(locate(folder, spec.manifest)),
                "manifest_sha256": spec.manifest_sha256,
            }
