"""Renders a conversation with a model's Jinja chat template."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from tritonkern.runtime.errors import ModelFileError
from tritonkern.text.escaping import Escaper, unescape
from tritonkern.text.messages import (
    THOUGHT_KEYS,
    Capabilities,
    Message,
    find_capabilities,
    normalize_messages,
    normalize_tools,
)
from tritonkern.text.template_budget import Budget, OverBudgetError
from tritonkern.text.template_sandbox import compile_template, run_template

MAX_TEMPLATE_LENGTH = 1 << 18
# How many sets of variables `turn_ending` remembers.
MAX_ENDINGS = 16
# Templates make a token of these, as in '<|' + role + '|>'.
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")

_SHORT_CHAT = ("user", "Pr0be"), ("assistant", "Hello"), ("user", "Bye")


class ChatTemplate:
    """`tokens` are the variables that spell tokens, such as `bos_token`. `escaper` guards every other text."""

    def __init__(self, source: str, tokens: Mapping[str, str] | None = None, escaper: Escaper | None = None) -> None:
        if len(source) > MAX_TEMPLATE_LENGTH:
            raise ModelFileError(
                f"the chat template has {len(source):,} characters; the limit is {MAX_TEMPLATE_LENGTH:,}"
            )
        self.source, self._escaper = source, escaper
        self._endings: dict[str, tuple[str, str]] = {}
        self._defaults = {"add_generation_prompt": True, **(tokens or {})}
        try:
            self._template = compile_template(source)
        except (TemplateSyntaxError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ModelFileError(f"the chat template does not compile: {_one_line(error)}") from error

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The conversation as escaped text, ending where the assistant's reply starts."""
        given = {name: value for name, value in variables.items() if name != "tools"}
        try:
            if variables.get("tools"):
                given["tools"] = normalize_tools(variables["tools"])
            normal = normalize_messages(messages)
            adapted = self._capabilities.adapt(normal)
            if escaper := self._escaper:
                given = {name: _escape(value, escaper.text) for name, value in given.items()}
                adapted = [_escape_message(message, escaper) for message in adapted]
        except RecursionError:
            raise ValueError("the messages or variables are nested too deeply") from None
        text = self._run(adapted, given, Budget([adapted, given], len(adapted)))
        # Some templates open a thought whatever this variable says.
        if variables.get("enable_thinking") is False and text.endswith(("<think>", "<think>\n")):
            return text.rstrip() + "</think>"
        return text

    def turn_ending(self, variables: Mapping[str, Any]) -> tuple[str, str]:
        """What follows a user's text in a prompt: the part that stays once the turn is history, and the part that goes.

        Both are empty if the template refuses a short chat.
        """
        variables = {name: value for name, value in variables.items() if name != "tools"}
        if (ending := self._endings.get(key := repr(variables))) is None:
            chat = [{"role": role, "content": text} for role, text in _SHORT_CHAT]
            try:
                now, later = (self.render(part, variables).partition(_SHORT_CHAT[0][1])[2] for part in (chat[:1], chat))
            except ValueError:
                now = later = ""
            kept = now[: next((at for at, character in enumerate(now) if later[at : at + 1] != character), None)]
            if len(self._endings) >= MAX_ENDINGS:
                self._endings.clear()
            ending = self._endings[key] = kept, now[len(kept) :]
        return ending

    @cached_property
    def _capabilities(self) -> Capabilities:
        budget = Budget([], 0)

        def attempt(messages: list[Message], **variables: Any) -> str:
            try:
                return self._run(messages, variables, budget)
            except ValueError as error:
                if isinstance(error.__cause__, OverBudgetError):
                    raise
                return ""

        return find_capabilities(self.source, attempt)

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any], budget: Budget) -> str:
        given = {**self._defaults, **variables, "messages": messages}
        try:
            return run_template(self._template, given, budget)
        except Exception as error:  # A template can raise whatever Python's operators and Jinja's filters can.
            raise ValueError(f"the chat template failed: {_one_line(error)}") from error


def _escape_message(message: Message, escaper: Escaper) -> dict[str, Any]:
    written = ("content", *THOUGHT_KEYS) if message["role"] == "assistant" else ()
    escaped = {
        _escape(key, escaper.text): _escape(value, escaper.reply if key in written else escaper.text)
        for key, value in message.items()
    }
    return escaped | {"role": message["role"]} if message["role"] in ROLES else escaped


def _escape(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, Mapping):
        return {_escape(key, escape): _escape(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_escape(item, escape) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(
        f"messages and template variables hold strings, numbers, lists and dicts, not {type(value).__name__}"
    )


def _one_line(error: Exception) -> str:
    text = " ".join(unescape(str(error)[:300]).split()) or type(error).__name__
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
