"""The keywords of `generate`, checked."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tritonkern.engine.decode_step import Drafter
from tritonkern.engine.request import MAX_LOGPROBS
from tritonkern.runtime.checks import as_count, as_integer, as_token_ids
from tritonkern.sampling.settings import Sampling
from tritonkern.text.escaping import SURROGATE
from tritonkern.text.messages import normalize_tools, tool_function
from tritonkern.text.replies.grammar import Demands

MAX_STOP_STRINGS, MAX_STOP_LENGTH = 64, 1024
_TYPES: dict[str, tuple[Any, str]] = {
    "json_schema": (Mapping | None, "a dict"),
    "grammar": (str | None, "a string"),
    "tools": (list | tuple | None, "a list"),
    "tool_choice": (str | Mapping, "a string or a dict"),
    "template_args": (Mapping | None, "a dict"),
    "drafter": (Drafter | None, "an instance of Drafter"),
    "lookup": (bool | None, "True, False or None"),
    **dict.fromkeys(
        ("parallel_tool_calls", "continue_final_message", "cache_prompt", "share_passes"), (bool, "True or False")
    ),
}
# The keys of a file's `general.sampling`, each with its keyword.
_RECOMMENDED = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def _as_stop_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(strings, list | tuple | set | frozenset) or not all(isinstance(text, str) for text in strings):
        raise TypeError(f"{name} must be a string or a list of strings; token ids go in stop_tokens")
    if len(strings) > MAX_STOP_STRINGS:
        raise ValueError(f"{name} has {len(strings):,} strings; the limit is {MAX_STOP_STRINGS}")
    for text in strings:
        if not 0 < len(text) <= MAX_STOP_LENGTH:
            raise ValueError(f"{name} has a string of {len(text):,} characters; expected 1 to {MAX_STOP_LENGTH:,}")
        if SURROGATE.search(text):
            raise ValueError(f"{name} has a string that is not valid UTF-8")
    return tuple(strings)


def _as_logprob_count(name: str, value: Any) -> int:
    if (count := as_count(name, value)) > MAX_LOGPROBS:
        raise ValueError(f"{name} is {count}; expected 0 to {MAX_LOGPROBS}")
    return count


@dataclass(frozen=True)
class Options(Sampling):
    """How to generate. docs/generation.md explains each field."""

    max_tokens: int = 128
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_tokens: Collection[int] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = None

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    template_args: Mapping[str, Any] | None = None
    continue_final_message: bool = False

    cache_prompt: bool = False
    share_passes: bool = False
    lookup: bool | None = None
    draft_length: int | None = None
    drafter: Drafter | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._convert("max_tokens", as_count)
        self._convert("stop", _as_stop_strings)
        for name, convert in (
            ("seed", as_integer),
            ("draft_length", as_count),
            ("stop_tokens", as_token_ids),
            ("logprobs", _as_logprob_count),
            ("prompt_logprobs", _as_logprob_count),
        ):
            if getattr(self, name) is not None:
                self._convert(name, convert)
        for name, (kind, expected) in _TYPES.items():
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"{name} must be {expected}, not {type(value).__name__}")
        if self.json_schema is not None and self.grammar is not None:
            raise ValueError("json_schema and grammar exclude each other")
        for name in self.template_args or ():
            if not isinstance(name, str) or name in ("messages", "tools"):
                raise ValueError(f"template_args cannot hold {name!r}")
        self._convert("tools", lambda _, tools: normalize_tools(tools or ()))
        if (demands := self.demands).requires_call and not demands.tools:
            raise ValueError("tool_choice asks for a call, but tools has no such function")

    @property
    def demands(self) -> Demands:
        tools, requires_call = self._callable_tools(), self.tool_choice not in ("auto", "none")
        several_calls = self.parallel_tool_calls and isinstance(self.tool_choice, str)
        return Demands(self.json_schema, self.grammar, tools if self.tools else None, requires_call, several_calls)

    def _callable_tools(self) -> dict[str, Any]:
        """The schema of the arguments of each function that `tool_choice` allows, by its name."""
        functions = (tool_function(tool) for tool in self.tools or ())
        schemas = {each["name"]: each.get("parameters") or {} for each in functions if each}
        for name, schema in schemas.items():
            if not isinstance(schema, Mapping):
                raise TypeError(f"tools: the parameters of {name[:80]!r} must be a dict, not {type(schema).__name__}")
        match self.tool_choice:
            case "auto" | "required":
                return schemas
            case "none":
                return {}
            case {"function": {"name": str(name)}}:
                return {name: schemas[name]} if name in schemas else {}
        raise ValueError(
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": NAME}}'
        )


def recommended_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that a file's `general.sampling` keys give. A value that `generate` would refuse is left out."""
    keywords = {}
    for key, name in _RECOMMENDED.items():
        value: Any = metadata.get(f"general.sampling.{key}")
        # The file holds float32, in which 0.6 is 0.60000002.
        value = float(f"{value:.6g}") if isinstance(value, float) else value
        try:
            keywords[name] = getattr(Sampling(**{name: value}), name)
        except (TypeError, ValueError):
            continue
    return keywords
