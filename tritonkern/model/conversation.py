"""A chat with a model, which reuses the cache of its earlier turns."""

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tritonkern.model.results import Generation
from tritonkern.text.messages import Message

if TYPE_CHECKING:
    from tritonkern.model.model import Model


class Conversation:
    """A chat whose turns share a cached prefix. `messages` is its history, and may be edited. Threads take turns."""

    def __init__(self, model: "Model", system: str | None, variables: Mapping[str, Any]) -> None:
        model._tokenizer_for("messages")
        self.model, self.variables, self._turn = model, variables, threading.Lock()
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]

    def send(
        self, text: str | Sequence[Message], max_tokens: int = 1024, temperature: float = 0.0, **options: Any
    ) -> Generation:
        """Add the user's message and the model's reply, with the arguments of `generate`. An error adds neither.

        In the place of `text`, a list of messages is added as it is: `[call.answer("18 C")]` answers a tool call.
        """
        if not isinstance(text, str | list | tuple):
            raise TypeError(f"text must be a string or a list of messages, not {type(text).__name__}")
        if options.get("continue_final_message"):
            raise ValueError("continue_final_message is for `generate`: a conversation's turn starts a new reply")
        added = [{"role": "user", "content": text}] if isinstance(text, str) else list(text)
        if not added or not all(isinstance(message, Mapping) for message in added):
            raise TypeError("text must be a string or a list of messages, each a dict")
        variables = {**self.variables, **(options.pop("template_args", None) or {})}
        options = {"cache_prompt": True, "tools": variables.pop("tools", None), "template_args": variables, **options}
        self.model._driver.check_caller()  # or on_token would wait for its own turn to end
        with self._turn:
            result = self.model.generate([*self.messages, *added], max_tokens, temperature, **options)
            self.messages += [*added, _as_message(result)]
        return result


def _as_message(result: Generation) -> Message:
    """Each part goes where templates look for it, so that they write the reply again as the model did."""
    message: dict[str, Any] = {"role": "assistant", "content": result.content}
    if result.reasoning:
        message["reasoning_content"] = result.reasoning
    if result.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in result.tool_calls
        ]
    return message
