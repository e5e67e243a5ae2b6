"""Anthropic's messages."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from tritonkern.model.results import Generation, Piece
from tritonkern.server.apis.base import function_tool, named_tool, new_id
from tritonkern.server.apis.blocks import Block, BlockApi, BlockControls
from tritonkern.server.apis.fields import Fields, Items, ResponseFormat, TextAsBlocks
from tritonkern.server.errors import ApiError
from tritonkern.server.jobs import Choice, Job, Usage
from tritonkern.server.service import Service
from tritonkern.server.wire import Json, named_event

# Claude Code starts its system prompt with this line. It changes with every request, so no prefix would be reused.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "context": "model_context_window_exceeded"}


class Content(Fields):
    """Any kind of block. One that is not text keeps its type, by which it is refused later."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str = ""
    name: str | None = None
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    content: Annotated[Items["Content"], TextAsBlocks] = Field(default_factory=list)

    def part(self) -> Json:
        if self.type == "tool_reference":
            return {"type": "text", "text": self.tool_name}
        return {"type": self.type, "text": self.text, "thinking": self.thinking}


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Content], TextAsBlocks]

    def messages(self) -> list[Json]:
        """Tool results come first, as messages of their own."""
        results, calls, parts = [], [], []
        for block in self.content:
            if block.type == "tool_result":
                content = [each.part() for each in block.content]
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
            elif block.type == "tool_use":
                calls.append({"id": block.id, "name": block.name, "arguments": block.input})
            elif block.type != "redacted_thinking":
                parts.append(block.part())
        if results and not parts and not calls:
            return results
        return [*results, {"role": self.role, "content": parts, "tool_calls": calls}]


class Tool(Fields):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: Json = Field(default_factory=dict)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: str = "enabled"


class OutputConfig(Fields):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesRequest(BlockControls):
    messages: Items[Turn] = Field(min_length=1)
    system: Annotated[Items[Content], TextAsBlocks] = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()

    def chat(self) -> list[Json]:
        for block in self.system[:1]:
            block.text = block.text and BILLING_HEADER.sub("", block.text)
        parts = [block.part() for block in self.system if block.text != ""]
        system = [{"role": "system", "content": parts}] if parts else []
        return system + [message for turn in self.messages for message in turn.messages()]


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.generated,
    }


def _stop(result: Generation) -> Json:
    reason = STOP_REASONS[result.finish_reason]
    if reason == "end_turn":
        reason = "tool_use" if result.tool_calls else "stop_sequence" if result.stop_string else reason
    return {"stop_reason": reason, "stop_sequence": result.stop_string if reason == "stop_sequence" else None}


def _content(block: Block) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": block.call.arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _block_delta(block: Block, kind: str, **fields: Any) -> bytes:
    return named_event("content_block_delta", index=block.index, delta={"type": kind, **fields})


class Messages(BlockApi):
    def __init__(self, service: Service, body: Json) -> None:
        request = MessagesRequest.model_validate(body)
        choice, config = request.tool_choice, request.output_config
        request.parallel_tool_calls = not choice.disable_parallel_tool_use
        request.reasoning_effort = config.effort or request.reasoning_effort
        if request.thinking.type == "disabled":
            request.reasoning_effort = "none"
        request.response_format = config.format or request.response_format
        # Tools of other types run on Anthropic's side.
        ours = [tool for tool in request.tools if tool.type == "custom"]
        self.ask_chat(
            service,
            request,
            request.chat(),
            tools=[function_tool(tool.name, tool.description, tool.input_schema) for tool in ours] or None,
            tool_choice={"any": "required", "tool": named_tool(choice.name)}.get(choice.type, choice.type),
        )
        self._fields = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": service.name}
        self.blocks, self._started = [], False

    def finished(self, job: Job) -> Json:
        content, result = list(map(_content, self.blocks)), job.choices[0].reply.result()
        return {**self._fields, "content": content, **_stop(result), "usage": _usage(job.usage())}

    def _start(self, choice: Choice) -> bytes:
        """It waits for the first token, because it counts the cached ones."""
        if self._started:
            return b""
        self._started = True
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(choice.usage) | {"output_tokens": 0}
        return named_event("message_start", message={**self._fields, **empty, "usage": usage})

    def delta(self, choice: Choice, piece: Piece | Generation) -> bytes:
        return self._start(choice) + super().delta(choice, piece)

    def ending(self, choice: Choice) -> bytes:
        return self._start(choice) + super().ending(choice)

    def open_block(self, block: Block) -> bytes:
        empty: Json = _content(block) | ({"input": {}} if block.call else {})
        events = named_event("content_block_start", index=block.index, content_block=empty)
        if block.call:
            arguments = json.dumps(block.call.arguments, ensure_ascii=False)
            events += _block_delta(block, "input_json_delta", partial_json=arguments)
        return events

    def extend_block(self, block: Block, text: str) -> bytes:
        if block.kind == "reasoning":
            return _block_delta(block, "thinking_delta", thinking=text)
        return _block_delta(block, "text_delta", text=text)

    def close_block(self, block: Block) -> bytes:
        signature = _block_delta(block, "signature_delta", signature="") if block.kind == "reasoning" else b""
        return signature + named_event("content_block_stop", index=block.index)

    def closing(self, job: Job) -> bytes:
        stop = _stop(job.choices[0].reply.result())
        return named_event("message_delta", delta=stop, usage=_usage(job.usage())) + named_event("message_stop")

    def ping(self) -> bytes:
        return named_event("ping")

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error=error.fields)
