"""The spec that a user writes. No key has a default, and an unknown key is an error."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

# Names go into file names, tables and charts.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+-]{0,39}$")]
Names = Annotated[list[Name], Field(min_length=1)]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Tokens = Annotated[int, Field(ge=1, le=1 << 21)]
Seconds = Annotated[float, Field(gt=0, le=1e7)]
Mode = Literal["prefill", "generate", "fixed", "pair"]


class Record(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def read(cls, path: Path, parse: Callable[[str], Any]) -> Self:
        """Raises a one-line ValueError that names the file and the keys at fault."""
        try:
            return cls.model_validate(parse(path.read_text("utf-8-sig")))
        except ValidationError as error:
            faults = [(*each["loc"], each["msg"].removeprefix("Value error, ")) for each in error.errors()]
            cause = "; ".join(f"{'.'.join(map(str, keys))}: {message}".lstrip(": ") for *keys, message in faults[:3])
        except UnicodeDecodeError:
            cause = "it is not UTF-8 text; save it as UTF-8"
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise ValueError(f"{path}: {cause}")


class Policy(Record):
    first_requests: int = Field(ge=0, le=10_000)
    warm_ups: int = Field(ge=0, le=10_000)
    measured: int = Field(ge=1, le=10_000)
    reload: bool
    priming_tokens: Tokens
    cell_seconds: Seconds
    session_seconds: Seconds
    grace_seconds: Seconds


class _Runtime(Record):
    adapter: Literal["controlled", "stock"]
    environment: dict[Annotated[str, Field(pattern=r"^\w+$")], Text]


class Ours(_Runtime):
    """`load` holds keyword arguments of `tritonkern.load`."""

    kind: Literal["tritonkern"]
    load: dict[str, JsonValue]
    micro_batch: Tokens | Literal["auto"]

    @model_validator(mode="after")
    def _is_explicit(self) -> Self:
        if "device" not in self.load or not isinstance(self.load.get("mtp"), bool) or "context" in self.load:
            raise ValueError("load needs a device, and mtp as true or false; the context is set in [[jobs]]")
        if self.load["mtp"] and self.adapter == "controlled":
            raise ValueError('the controlled loop does not draft; mtp = true needs adapter = "stock"')
        return self


class LlamaCpp(_Runtime):
    kind: Literal["llama.cpp"]
    server: Text
    arguments: list[Text]


class Transformers(_Runtime):
    kind: Literal["transformers"]
    device: str
    dtype: Literal["float32", "float16", "bfloat16"]


Runtime = Annotated[Ours | LlamaCpp | Transformers, Field(discriminator="kind")]


class Recipe(Record):
    """The arguments of `synthetic_model`."""

    preset: Name
    layers: int
    seed: int
    mtp: bool


class ModelSpec(Record):
    path: Text | None = None
    synthetic: Recipe | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.path) == bool(self.synthetic):
            raise ValueError("give either path or synthetic")
        return self


class PromptSpec(Record):
    """`stop` says whether the model's stop tokens end a reply."""

    chat: str | None = None
    text: str | None = None
    random: Tokens | None = None
    stop: bool

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.chat, self.text, self.random))) != 1:
            raise ValueError("give one of chat, text and random")
        return self


class Grid(Record):
    """One `[[jobs]]` table: a job for each model, case, length and runtime."""

    mode: Mode
    runtimes: Names
    models: Names
    cases: Names
    lengths: list[Tokens | Literal["all"]] = Field(min_length=1)
    new_tokens: Tokens
    context: Tokens

    @model_validator(mode="after")
    def _suits_its_mode(self) -> Self:
        if (self.mode == "prefill") != (self.new_tokens == 1):
            raise ValueError("new_tokens must be 1 in prefill mode, and more in the others")
        if self.mode == "pair" and not len(self.runtimes) == len(set(self.runtimes)) == 2:
            raise ValueError("a pair needs two different runtimes")
        return self


class Spec(Record):
    format: Literal[1]
    manifest: Text
    manifest_sha256: str = Field(pattern="^([0-9a-fA-F]{64})?$")
    policy: Policy
    runtimes: dict[Name, Runtime]
    models: dict[Name, ModelSpec]
    cases: dict[Name, PromptSpec]
    jobs: list[Grid] = Field(min_length=1)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.manifest.endswith(".json"):
            raise ValueError("manifest must name a .json file")
        for index, grid in enumerate(self.jobs):
            for table in ("runtimes", "models", "cases"):
                if unknown := [name for name in getattr(grid, table) if name not in getattr(self, table)]:
                    raise ValueError(f"jobs.{index}.{table}: there is no [{table}.{unknown[0]}]")
            if grid.mode == "fixed" and any(self.runtimes[name].adapter == "stock" for name in grid.runtimes):
                raise ValueError(f"jobs.{index}: a stock loop cannot be fed a fixed continuation")
        return self


def read_spec(path: Path) -> Spec:
    return Spec.read(path, tomllib.loads)
