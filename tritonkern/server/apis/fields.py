"""The fields that the APIs share. A null counts as absent, and an unknown field is ignored."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from tritonkern.engine.request import MAX_LOGPROBS
from tritonkern.sampling.settings import PENALTIES
from tritonkern.server.settings import MAX_CHOICES
from tritonkern.server.wire import Json

# A bias is held within this. It bans or forces a token all the same, and a grammar is never left with no token.
MAX_BIAS = 1e4
RANDOM_SEEDS = (-1, 2**32 - 1)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_pairs(value: Any) -> Any:
    return list(value.items()) if isinstance(value, dict) else value


def _ban(value: Any) -> Any:
    return -MAX_BIAS if value is False else value


def aliases(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Item = TypeVar("Item")
# By default, every bad item of a list gets an error of its own, which is far larger than the item.
Items = Annotated[list[Item], Field(fail_fast=True)]
Stops = Annotated[Items[str], BeforeValidator(_listed)]
Bias = Annotated[float, BeforeValidator(_ban)]
# For a list of blocks, where a string stands for one block of text.
TextAsBlocks = BeforeValidator(_as_blocks)


class Fields(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


class SchemaHolder(Fields):
    definition: Json | None = aliases("schema")


class ResponseFormat(SchemaHolder):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaHolder = SchemaHolder()

    def to_schema(self) -> Json | None:
        schemas = self.json_schema.definition, self.definition, {"type": "object"}
        return None if self.type == "text" else next(schema for schema in schemas if schema is not None)


class Controls(Fields):
    """Every API takes all of these, as llama-server's do."""

    stream: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Annotated[int, Field(ge=-1)] | None = aliases(
        "max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict"
    )
    stop: Stops | None = aliases("stop_sequences", "stop")
    ignore_eos: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = aliases("repetition_penalty", "repeat_penalty")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[Items[tuple[int, Bias]], BeforeValidator(_as_pairs)] = Field(default_factory=list)
    response_format: ResponseFormat = ResponseFormat()
    json_schema: Json | None = None
    grammar: str = ""
    cache_prompt: bool = True

    def keywords(self) -> dict[str, Any]:
        """Those of `Options` that the request sets."""
        names = (
            "max_tokens",
            "seed",
            "temperature",
            "top_k",
            "top_p",
            "min_p",
            *PENALTIES,
            "cache_prompt",
            "json_schema",
        )
        given = {name: getattr(self, name) for name in names}
        if (schema := self.response_format.to_schema()) is not None:
            given["json_schema"] = schema
        if self.seed in RANDOM_SEEDS:
            given["seed"] = None
        # Clients of vLLM and llama-server turn top-k off with -1, and ask for the likeliest token with a top-p of 0.
        if self.top_k == -1:
            given["top_k"] = 0
        if self.top_p == 0:
            given |= {"top_k": 1, "top_p": 1.0}
        given |= {
            "stop": [text for text in self.stop or () if text] or None,
            "stop_tokens": () if self.ignore_eos else None,
            "grammar": self.grammar or None,
            "logit_bias": {token: max(-MAX_BIAS, min(bias, MAX_BIAS)) for token, bias in self.logit_bias} or None,
        }
        return {name: value for name, value in given.items() if value is not None}


class ChatControls(Controls):
    chat_template_kwargs: Json = Field(default_factory=dict)
    reasoning_effort: str | None = None
    parallel_tool_calls: bool = True
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class StreamOptions(Fields):
    include_usage: bool = False
