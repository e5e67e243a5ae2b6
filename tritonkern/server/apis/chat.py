"""OpenAI's chat completions."""

import json
from collections import Counter
from typing import Any

from pydantic import Field

from tritonkern.engine.request import Logprob
from tritonkern.model.results import Piece
from tritonkern.server.apis.base import ChatApi
from tritonkern.server.apis.fields import ChatControls, Items, StreamOptions, TopLogprobs
from tritonkern.server.apis.openai_shapes import Envelope, finish_reason, logprob_entries
from tritonkern.server.jobs import Choice, Job
from tritonkern.server.service import Service
from tritonkern.server.wire import Json
from tritonkern.text.messages import ToolCall


class ChatRequest(ChatControls):
    messages: Items[Json]
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: Any = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    stream_options: StreamOptions = StreamOptions()


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


class ChatCompletions(ChatApi):
    def __init__(self, service: Service, body: Json) -> None:
        request = ChatRequest.model_validate(body)
        logprobs = request.top_logprobs if request.logprobs else None
        tools, choice = request.tools or None, request.tool_choice
        self.ask_chat(service, request, request.messages, tools=tools, tool_choice=choice, logprobs=logprobs)
        kind = "chat.completion.chunk" if self.stream else "chat.completion"
        self._envelope = Envelope(self, "chatcmpl-", kind, request.stream_options.include_usage)
        self._calls_sent = Counter[int]()

    def _logprobs(self, logprobs: list[Logprob]) -> Json | None:
        return None if self.options.logprobs is None else {"content": logprob_entries(self.service, logprobs)}

    def whole(self, job: Job) -> Json:
        return self._envelope.whole(job, list(map(self._whole_choice, job.choices)))

    def _whole_choice(self, choice: Choice) -> Json:
        result = choice.reply.result()
        message: Json = {"role": "assistant", "content": result.content or ""}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message |= {"content": result.content or None, "tool_calls": list(map(_call, result.tool_calls))}
        logprobs = self._logprobs(result.logprobs or [])
        return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason(choice)}

    def _chunk(self, choice: Choice, delta: Json, logprobs: Json | None = None) -> bytes:
        return self._envelope.chunk(
            {"index": choice.index, "delta": delta, "logprobs": logprobs, "finish_reason": None}
        )

    def opening(self, job: Job) -> bytes:
        return b"".join(self._chunk(choice, {"role": "assistant", "content": None}) for choice in job.choices)

    def delta(self, choice: Choice, piece: Piece) -> bytes:
        delta: Json = {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.content:
            delta["content"] = piece.content
        if piece.tool_calls:
            numbered = enumerate(piece.tool_calls, self._calls_sent[choice.index])
            delta["tool_calls"] = [{"index": index, **_call(call)} for index, call in numbered]
            self._calls_sent[choice.index] += len(piece.tool_calls)
        return self._chunk(choice, delta, self._logprobs(piece.logprobs)) if delta or piece.logprobs else b""

    def ending(self, choice: Choice) -> bytes:
        return self._envelope.ending(choice, {"delta": {}})

    def closing(self, job: Job) -> bytes:
        return self._envelope.closing(job)
