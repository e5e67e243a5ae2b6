"""What an API must say about a request and its replies, and what the APIs that take messages share."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from tritonkern.model.options import Options
from tritonkern.model.reply import Reply
from tritonkern.model.results import Piece
from tritonkern.runtime.errors import TooLargeError
from tritonkern.server.apis.fields import ChatControls, Controls
from tritonkern.server.errors import ApiError, ContextError
from tritonkern.server.jobs import Choice, Job
from tritonkern.server.service import Service
from tritonkern.server.settings import MAX_SEQUENCES
from tritonkern.server.wire import Json, event
from tritonkern.text.chat_prompt import ChatPrompt, build_prompt
from tritonkern.text.escaping import unescape
from tritonkern.text.messages import normalize_messages

SYSTEM_ROLES = ("system", "developer")
# A body with more bytes than this for each token of the context probably does not fit.
BYTES_PER_TOKEN, CHUNK_LENGTH = 6, 1 << 15


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Api(ABC):
    """One request. A subclass's constructor takes the service and the body.

    The constructor, `prepare` and `whole` run off the event loop. The other methods give a stream's events.
    """

    # Whether a prompt that is too long is an event of the stream, instead of a status.
    streams_overflow = False

    @abstractmethod
    def __init__(self, service: Service, body: Json) -> None: ...

    def ask(self, service: Service, controls: Controls, prompts: list[Any], **keywords: Any) -> None:
        if len(prompts) * controls.n > MAX_SEQUENCES:
            raise ValueError(
                f"prompt and n ask for {len(prompts) * controls.n} sequences; the limit is {MAX_SEQUENCES}"
            )
        keywords = service.defaults | controls.keywords() | keywords
        if controls.ignore_eos and keywords.keys() & {"json_schema", "grammar"}:
            raise ValueError("ignore_eos cannot be combined with a schema or a grammar, which ends the reply")
        if not 0 <= keywords.get("max_tokens", -1) <= service.model.context:
            keywords["max_tokens"] = service.model.context
        self.service, self.prompts, self.options = service, prompts, Options(**keywords, share_passes=True)
        self.stream, self.n, self.created = controls.stream, controls.n, int(time.time())

    def prepare(self, body_bytes: int) -> list[Reply]:
        if body_bytes > BYTES_PER_TOKEN * self.service.model.context:
            for text in self.texts():
                self._refuse_early(text)
        return [self._prepare(prompt, index) for prompt in self.prompts for index in range(self.n)]

    def texts(self) -> list[str]:
        return [prompt for prompt in self.prompts if isinstance(prompt, str)]

    def _refuse_early(self, text: str) -> None:
        """Tokenize no more of a text than shows that it is far too long. The error's count is then an estimate."""
        tokens, context = 0, self.service.model.context
        for end in range(CHUNK_LENGTH, len(text), CHUNK_LENGTH):
            tokens += len(self.service.tokenizer.encode(text[end - CHUNK_LENGTH : end]))
            # A cut can add a few tokens.
            if tokens > context + end // 256:
                raise ContextError(tokens * len(text) // end, context)

    def _prepare(self, prompt: Any, index: int) -> Reply:
        model = self.service.model
        if isinstance(prompt, list) and len(prompt) > model.context and isinstance(prompt[0], int):
            raise ContextError(len(prompt), model.context)
        try:
            return model.prepare(prompt, self.options, index)
        except TooLargeError:
            if (tokens := self.count_tokens(prompt)) <= model.context:
                raise
            raise ContextError(tokens, model.context) from None

    def count_tokens(self, prompt: Any) -> int:
        return len(self.service.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)

    @abstractmethod
    def whole(self, job: Job) -> Any:
        """The body of an answer that is not streamed."""

    def opening(self, job: Job) -> bytes:
        return b""

    def events(self, choice: Choice, piece: Piece) -> bytes:
        return self.delta(choice, piece) + self.ending(choice) if piece.result else self.delta(choice, piece)

    @abstractmethod
    def delta(self, choice: Choice, piece: Piece) -> bytes: ...

    @abstractmethod
    def ending(self, choice: Choice) -> bytes: ...

    def closing(self, job: Job) -> bytes:
        return b""

    def ping(self) -> bytes:
        return b":\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.body)


class ChatApi(Api):
    def ask_chat(self, service: Service, controls: ChatControls, messages: list[Json], **given: Any) -> None:
        messages = normalize_messages(messages)
        if not service.takes_late_system:
            messages = _one_system_message(messages)
        # llama-server gives every template these. Without a date, Llama 3's says July 2024.
        variables: Json = {"enable_thinking": True, "date_string": time.strftime("%d %b %Y"), **service.template_args}
        if controls.reasoning_effort == "none":
            variables["enable_thinking"] = False
        elif controls.reasoning_effort:
            variables["reasoning_effort"] = controls.reasoning_effort
        continues = _continues(controls, messages)
        if controls.add_generation_prompt is False and not continues:
            variables["add_generation_prompt"] = False
        given = {name: value for name, value in given.items() if value is not None}
        self.ask(
            service,
            controls,
            [messages],
            template_args=variables | controls.chat_template_kwargs,
            continue_final_message=continues,
            parallel_tool_calls=controls.parallel_tool_calls,
            **given,
        )

    @property
    def _variables(self) -> Json:
        return {**(self.options.template_args or {}), "tools": self.options.tools}

    def texts(self) -> list[str]:
        template = self.service.tokenizer.chat_template(bool(self.options.tools))
        return [unescape(template.render(self.prompts[0], self._variables))]

    def render(self) -> ChatPrompt:
        continues = self.options.continue_final_message
        return build_prompt(self.service.tokenizer, self.prompts[0], self._variables, continues, is_cached=False)

    def count_tokens(self, prompt: Any = None) -> int:
        return len(self.render().ids)


def _continues(controls: ChatControls, messages: list[Json]) -> bool:
    """A last message from the assistant is continued, as Anthropic's API and llama-server do."""
    if controls.continue_final_message and controls.add_generation_prompt:
        raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
    if controls.continue_final_message is not None:
        return controls.continue_final_message
    if controls.add_generation_prompt is not None or messages[-1]["role"] != "assistant":
        return False
    if messages[1:] and messages[-2]["role"] == "assistant":
        raise ValueError("messages ends with two of the assistant's, so it is not clear which to continue")
    return "tool_calls" not in messages[-1]


def _one_system_message(messages: list[Json]) -> list[Json]:
    """Join the leading system messages. A later one becomes the user's: at the top, it would void the cached prefix."""
    leading = next((index for index, each in enumerate(messages) if each["role"] not in SYSTEM_ROLES), len(messages))
    text = "\n\n".join(message["content"] for message in messages[:leading])
    rest = [each | {"role": "user"} if each["role"] in SYSTEM_ROLES else each for each in messages[leading:]]
    return [messages[0] | {"content": text}, *rest] if leading else rest


def function_tool(name: str, description: str, parameters: Json) -> Json:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def named_tool(name: str) -> Json:
    """The `tool_choice` that forces one tool."""
    return {"type": "function", "function": {"name": name}}
