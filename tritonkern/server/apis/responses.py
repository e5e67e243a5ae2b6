"""OpenAI's Responses. Nothing is stored, so each request carries its whole conversation."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from tritonkern.server.apis.base import function_tool, named_tool, new_id
from tritonkern.server.apis.blocks import Block, BlockApi, BlockControls
from tritonkern.server.apis.fields import Fields, Items, ResponseFormat, TextAsBlocks
from tritonkern.server.errors import ApiError, ContextError
from tritonkern.server.jobs import Job
from tritonkern.server.service import Service
from tritonkern.server.wire import Json, named_event

# A custom tool takes free text. The model sees it as a function of one string.
CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
STORED = ("previous_response_id", "conversation", "background")
ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class Item(Fields):
    type: str = "message"
    role: str = "user"
    content: Annotated[Items[Json], TextAsBlocks] = Field(default_factory=list)
    summary: Items[Json] = Field(default_factory=list)
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: Annotated[Items[Json], TextAsBlocks] = Field(default_factory=list)


class Tool(Fields):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    format: Json = Field(default_factory=dict)
    tools: Items["Tool"] = Field(default_factory=list)


class Offered(NamedTuple):
    namespace: str
    tool: Tool

    def as_function(self, name: str) -> Json:
        tool = self.tool
        if tool.type == "function":
            return function_tool(name, tool.description, tool.parameters)
        grammar = tool.format.get("definition")
        description = f"{tool.description}\n\nThe input's grammar:\n{grammar}" if grammar else tool.description
        return function_tool(name, description, CUSTOM_PARAMETERS)


def _offered(tools: list[Tool], namespace: str = "") -> Iterator[tuple[str, Offered]]:
    """Tools of other types, such as `web_search`, run on OpenAI's side."""
    for tool in tools:
        if tool.type == "namespace":
            yield from _offered(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield _qualified(namespace, tool.name), Offered(namespace, tool)


class Text(Fields):
    format: ResponseFormat | None = None


class Reasoning(Fields):
    effort: str | None = None


class ResponsesRequest(BlockControls):
    input: Annotated[Items[Item], BeforeValidator(_as_items)]
    instructions: str = ""
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()

    def chat(self) -> list[Json]:
        """A run of reasoning, text and calls is one message of the assistant's."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def assistant() -> Json:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            return messages[-1]

        for index, item in enumerate(self.input):
            if item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": item.content})
            elif item.type == "message":
                assistant()["content"] += item.content
            elif item.type == "reasoning":
                parts = item.content or item.summary
                assistant()["content"] += [{"type": "thinking", "thinking": part.get("text")} for part in parts]
            elif item.type in ("function_call", "custom_tool_call"):
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                name = _qualified(item.namespace, item.name)
                assistant()["tool_calls"].append({"id": item.call_id, "name": name, "arguments": arguments})
            elif item.type in ("function_call_output", "custom_tool_call_output"):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif item.type != "web_search_call":
                raise ValueError(f"input.{index}.type: {item.type[:80]!r} is not supported")
        return messages


class Responses(BlockApi):
    streams_overflow = True

    def __init__(self, service: Service, body: Json) -> None:
        for name in filter(body.get, STORED):
            raise ValueError(
                f"{name} is not supported, because nothing is stored: send the whole conversation as input"
            )
        request = ResponsesRequest.model_validate(body)
        request.reasoning_effort = request.reasoning.effort or request.reasoning_effort
        request.response_format = request.text.format or request.response_format
        self._tools, choice = dict(_offered(request.tools)), request.tool_choice
        self.ask_chat(
            service,
            request,
            request.chat(),
            tools=[offered.as_function(name) for name, offered in self._tools.items()] or None,
            tool_choice=named_tool(choice["name"]) if isinstance(choice, dict) and "name" in choice else choice,
        )
        self.blocks, self._key, self._numbers = [], new_id(""), count()
        self._fields = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": self.created,
            "model": service.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": request.parallel_tool_calls,
            "tool_choice": choice,
            "tools": [],
        }

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _part_event(self, name: str, block: Block, **fields: Any) -> bytes:
        return self._event(name, item_id=self._item_id(block), output_index=block.index, content_index=0, **fields)

    def _part(self, block: Block) -> Json:
        part: Json = {"type": PART_TYPES[block.kind], "text": block.text}
        return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        if not (call := block.call):
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        namespace, tool = self._tools.get(call.name) or ("", Tool(type="function", name=call.name))
        item |= {"call_id": call.id, "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "custom":
            return item | {"type": "custom_tool_call", "input": str(call.arguments.get("input", ""))}
        return item | {"type": "function_call", "arguments": json.dumps(call.arguments, ensure_ascii=False)}

    def finished(self, job: Job) -> Json:
        usage = job.usage()
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt + usage.generated,
        }
        response = self._fields | {"status": "completed", "output": list(map(self._item, self.blocks)), "usage": counts}
        if job.choices[0].reply.result().finish_reason != "stop":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"timings": usage.timings()}

    def opening(self, job: Job) -> bytes:
        return self._event("created", response=self._fields) + self.ping()

    def open_block(self, block: Block) -> bytes:
        item = self._item(block) | {"status": "in_progress"}
        empty = {key: type(value)() for key, value in item.items() if key in ("content", "arguments", "input")}
        events = self._event("output_item.added", output_index=block.index, item=item | empty)
        if not block.call:
            return events + self._part_event("content_part.added", block, part=self._part(block))
        name, key = ("custom_tool_call_input", "input") if "input" in item else ("function_call_arguments", "arguments")
        where = {"item_id": item["id"], "output_index": block.index}
        events += self._event(f"{name}.delta", **where, delta=item[key])
        return events + self._event(f"{name}.done", **where, name=item["name"], **{key: item[key]})

    def extend_block(self, block: Block, text: str) -> bytes:
        return self._part_event(f"{PART_TYPES[block.kind]}.delta", block, delta=text, logprobs=[])

    def close_block(self, block: Block) -> bytes:
        events = b""
        if not block.call:
            events += self._part_event(f"{PART_TYPES[block.kind]}.done", block, text=block.text, logprobs=[])
            events += self._part_event("content_part.done", block, part=self._part(block))
        return events + self._event("output_item.done", output_index=block.index, item=self._item(block))

    def closing(self, job: Job) -> bytes:
        """Clients wait for this event even if the reply was cut off, which the response's status then says."""
        return self._event("completed", response=self.finished(job), timings=job.usage().timings())

    def ping(self) -> bytes:
        """An event, because a comment does not reset every client's idle timer."""
        return self._event("in_progress", response=self._fields)

    def failure(self, error: ApiError) -> bytes:
        code = "context_length_exceeded" if isinstance(error, ContextError) else error.fields["type"]
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self._fields | failed)
