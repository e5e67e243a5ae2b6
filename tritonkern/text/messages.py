"""Turns messages as clients send them into what a chat template expects, as llama-server does."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Any

Message = Mapping[str, Any]

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
# The types of part that hold text, each with the key of that text.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_KEYS = ("images", "audio")
# A reply as gpt-oss writes it. Its template wants the two channels apart.
_CHANNELS = re.compile(
    r"(?:<\|channel\|>analysis<\|message\|>(?P<thought>.*?)(?:<\|end\|>(?:<\|start\|>assistant)?|\Z))?"
    r"(?:<\|channel\|>final<\|message\|>(?P<answer>.*))?",
    re.DOTALL,
)


@dataclass(frozen=True)
class ToolCall:
    """A call that a model wrote. `id` is random, and pairs it with its answer."""

    id: str = field(compare=False)
    name: str
    arguments: dict[str, Any]

    def answer(self, content: str) -> dict[str, str]:
        """The message that gives the model this call's result."""
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


def normalize_messages(messages: object) -> list[dict[str, Any]]:
    """One form for every client's: `content` is a string, and a thought is `reasoning_content`.

    Tool calls have OpenAI's form. Null and empty fields are dropped, and unknown ones are kept.
    """
    if not isinstance(messages, list | tuple):
        raise TypeError(f"messages must be a list, not {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty")
    return [_message(message, f"message {index}") for index, message in enumerate(messages)]


def normalize_tools(tools: object) -> list[Any]:
    """OpenAI's function tools get a name, a description and parameters, in that order. Other forms stay as they are."""
    normal = []
    for index, tool in enumerate(_typed(tools, list | tuple, "tools")):
        if "function" in _typed(tool, Mapping, f"tool {index}"):
            function = _typed(tool["function"], Mapping, f"tool {index}'s function")
            fields = {
                "name": _typed(function.get("name"), str, f"tool {index}'s name"),
                "description": function.get("description") or "",
                "parameters": function.get("parameters") or {},
            }
            tool = {"type": "function", "function": fields}
        normal.append(tool)
    return normal


def tool_function(tool: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The part of a tool that has its name and parameters. None for a tool that is not a function."""
    function = tool.get("function", tool)
    return function if isinstance(function.get("name"), str) else None


def _message(message: Any, where: str) -> dict[str, Any]:
    _typed(message, Mapping, where)
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls", *THOUGHT_KEYS}:
        raise ValueError(f'{where} needs a "role" and a "content"; it has {list(message)}')
    fields = {key: value for key, value in message.items() if value not in (None, "", [], ())}
    for key in fields.keys() & _MEDIA_KEYS:
        raise ValueError(f'{where} has "{key}", but only text is supported')
    thoughts = [_typed(fields.pop(key), str, f"{where}'s {key}") for key in THOUGHT_KEYS if key in fields][:1]

    content = fields.pop("content", "")
    if not isinstance(content, str):
        parts = []
        for part in _typed(content, list | tuple, f"{where}'s content", "a string or a list of parts"):
            part = _part(part) if isinstance(part, str) else _typed(part, Mapping, f"a part of {where}")
            kind = str(part.get("type"))
            if kind != "thinking" and kind not in _TEXT_PARTS:
                raise ValueError(f"{where} has a part of type {kind[:80]!r}, but only text is supported")
            text = _typed(part.get(_TEXT_PARTS.get(kind, kind)), str, f"the text of a part of {where}")
            if kind != "thinking":
                parts.append(text)
            elif text not in thoughts:
                thoughts.append(text)
        content = "\n".join(dropwhile(lambda text: not text, parts))

    normal = {"role": fields.pop("role", ""), "content": content}
    if thought := "".join(thoughts):
        normal["reasoning_content"] = thought
    if "tool_calls" in fields:
        calls = _typed(fields["tool_calls"], list | tuple, f"{where}'s tool_calls")
        fields["tool_calls"] = [_tool_call(call, f"{where}'s tool call {index}") for index, call in enumerate(calls)]
    return normal | fields


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = _typed(_typed(call, Mapping, where).get("function", call), Mapping, f"the function of {where}")
    name = _typed(function.get("name"), str, f"the name of {where}")
    arguments = _typed(function.get("arguments") or "{}", str | Mapping, f"the arguments of {where}", "JSON or a dict")
    normal = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return normal | {"id": call["id"]} if call.get("id") else normal


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _typed(value: Any, kind: Any, what: str, expected: str = "") -> Any:
    if not isinstance(value, kind):
        expected = expected or {str: "a string", Mapping: "a dict"}.get(kind, "a list")
        raise TypeError(f"{what} must be {expected}, not {type(value).__name__}")
    return value


@dataclass(frozen=True)
class Capabilities:
    """What a template can take. Without `strings`, it wants content as a list of parts.

    `thought_key` is where it looks for a thought: a message's key, or "content" for a part.
    """

    strings: bool = True
    system: bool = True
    channels: bool = False
    object_arguments: bool = True
    thought_key: str = THOUGHT_KEYS[0]

    def adapt(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Takes what `normalize_messages` gives."""
        adapted = [dict(message) for message in messages]
        for message in adapted:
            if message["role"] == "developer" and not self.channels:
                message["role"] = "system"
        if not self.system and adapted[0]["role"] == "system" and adapted[1:]:
            adapted[1]["content"] = f"{adapted[0]['content']}\n{adapted[1]['content']}"
            del adapted[0]
        for index, message in enumerate(adapted):
            self._adapt_content(message)
            if "tool_calls" in message:
                message["tool_calls"] = [self._adapt_call(call, index) for call in message["tool_calls"]]
        return adapted

    def _adapt_content(self, message: dict[str, Any]) -> None:
        content, thought = message["content"], message.pop("reasoning_content", None)
        if self.channels and message["role"] == "assistant" and (reply := _CHANNELS.fullmatch(content)):
            content, thought = reply["answer"] or "", thought or reply["thought"]
        message["content"] = content if self.strings else [_part(content)]
        if thought and self.thought_key == "content":
            message["content"] = [{"type": "thinking", "thinking": thought}, _part(content)]
        elif thought:
            message[self.thought_key] = thought
            # With channels, the text before a call and the thought would both be the analysis.
            if self.channels and "tool_calls" in message:
                del message["content"]

    def _adapt_call(self, call: Message, index: int) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if self.object_arguments and isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except ValueError as error:
                raise ValueError(f"message {index} calls {name!r} with arguments that are not JSON: {error}") from None
        elif not self.object_arguments and not isinstance(arguments, str):
            arguments = json.dumps(dict(arguments), ensure_ascii=False, separators=(",", ":"))
        return {**call, "function": {"name": name, "arguments": arguments}}


def find_capabilities(source: str, render: Callable[..., str]) -> Capabilities:
    """Tries the template on small chats. `render(messages, **variables)` gives "" if the template refuses them."""
    probe = "Pr0be"
    user, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
    schema = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": schema}}]
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": probe}}, "id": "call00001"}
    result = {"role": "tool", "content": "1", "name": "f", "tool_call_id": "call00001"}

    def shows(found: Capabilities, *messages: Message, **variables: Any) -> bool:
        text = render(found.adapt(messages), **variables)
        # A template that expects a string may print a dict as Python does, or a part as JSON.
        return probe in text and not re.search(f""": '{probe}'}}|"(text|thinking)": ?"{probe}""", text)

    found = Capabilities(channels="<|channel|>" in source)
    as_parts = replace(found, strings=False)
    if not shows(found, user | {"content": probe}) and shows(as_parts, user | {"content": probe}):
        found = as_parts
    system = shows(found, {"role": "system", "content": probe}, user)
    found = replace(found, system=system or not shows(found, user | {"content": probe}))

    calling = (user, answer | {"content": "", "tool_calls": [call]}, result)
    as_string = replace(found, object_arguments=False)
    if not shows(found, *calling, tools=tools) and shows(as_string, *calling, tools=tools):
        found = as_string

    thinking = {"reasoning_content": probe}
    plain_call = call | {"function": {"name": "f", "arguments": {"x": "1"}}}
    chats = (user, answer | thinking), (user, calling[1] | thinking | {"tool_calls": [plain_call]}, result)
    for key in (*THOUGHT_KEYS, "content"):
        if any(shows(replace(found, thought_key=key), *chat, add_generation_prompt=False) for chat in chats):
            return replace(found, thought_key=key)
    return found
