"""A chat's prompt, and the positions in it from which later prompts are likely to go on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tritonkern.text.chat_template import ChatTemplate
from tritonkern.text.escaping import escape_brackets
from tritonkern.text.messages import Message, normalize_messages
from tritonkern.text.tokenizer import Tokenizer

# Saving a recurrent state costs a pass, so it must spare this many tokens: to another chat with the same preamble, and
# to an edit of the last message, which is rarer.
LEAST_PREAMBLE, LEAST_BEFORE_EDIT = 64, 1024
_CUT = "c0nt1nue-fr0m-here"


class ChatPrompt(NamedTuple):
    """`text` is escaped. `boundaries` count tokens. `continued` is the message that the reply continues, if any."""

    ids: list[int]
    text: str
    boundaries: list[int]
    template: ChatTemplate
    continued: Message | None


def build_prompt(
    tokenizer: Tokenizer, messages: Sequence[Message], variables: Mapping[str, Any], continues: bool, is_cached: bool
) -> ChatPrompt:
    template = tokenizer.chat_template(bool(variables.get("tools")))
    continued = normalize_messages(messages)[-1] if continues else None
    if continued:
        text = _render_unfinished(template, messages[:-1], continued, variables)
    else:
        text = template.render(messages, variables)
    offsets = _offsets(template, text, messages, variables) if is_cached else {}
    ids, positions = tokenizer.encode_rendered(text, list(offsets.values()))
    at = dict(zip(offsets, positions, strict=True))
    boundaries = {at.get("last_reply", 0), at.get("new_reply", 0)}
    if at.get("first_user", 0) >= LEAST_PREAMBLE:
        boundaries.add(at["first_user"])
    if "previous_reply" in at and at["last_user"] - at["previous_reply"] >= LEAST_BEFORE_EDIT:
        boundaries.add(at["last_user"])
    return ChatPrompt(ids, text, sorted(boundaries - {0, len(ids)}), template, continued)


def _render_unfinished(
    template: ChatTemplate, earlier: Sequence[Message], last: Message, variables: Mapping[str, Any]
) -> str:
    """Ends where the last message's content does, or its thought if it has no content yet."""
    if last["role"] != "assistant" or "tool_calls" in last:
        raise ValueError("continue_final_message needs a last message from the assistant, with no tool_calls")
    key = "content" if last["content"] or "reasoning_content" not in last else "reasoning_content"
    marked = [*earlier, {**last, key: last[key] + _CUT}]
    text, found, _ = template.render(marked, {**variables, "add_generation_prompt": False}).rpartition(_CUT)
    if not found:
        raise ValueError(f"continue_final_message cannot be used: the chat template drops the last message's {key}")
    return text


def _offsets(
    template: ChatTemplate, text: str, messages: Sequence[Message], variables: Mapping[str, Any]
) -> dict[str, int]:
    """Where some messages start in `text`. They are searched for, as rendering a long chat again would take longer.

    One that is not found is left out, which can cost time but changes no result.
    """
    users = [message for message in messages if message["role"] == "user"]
    closing, dropped = template.turn_ending(variables)
    if not users or not closing:
        return {}

    def find(message: Message, after: str, before: int | None) -> tuple[int, int] | None:
        """The first span of the message's content and `after`, or the last one that ends `before`."""
        content = escape_brackets(normalize_messages([message])[0]["content"])
        spans = [
            (start, start + len(needle))
            for needle in {content + after, content.strip() + after}
            if (start := text.find(needle) if before is None else text.rfind(needle, 0, before)) >= 0
        ]
        return (min if before is None else max)(spans, default=None)

    offsets = {}
    if first := find(users[0], closing[:4], None):
        offsets["first_user"] = first[0]
    # The next user message makes the template drop the thoughts since the last one.
    if (dropped or "think" in template.source.lower()) and (last := find(users[-1], closing, len(text))):
        offsets["last_user"], offsets["last_reply"] = last
        # Unless the reply before was rewritten, the state at its end serves an edit.
        if dropped and users[1:] and (previous := find(users[-2], closing, last[0])):
            offsets["previous_reply"] = previous[1]
    # After a tool's result too, the history may lack the end of this prompt.
    header = closing[-12:]
    if dropped and (start := text.rfind(header, max(len(text) - len(closing + dropped) - 32, 0))) >= 0:
        offsets["new_reply"] = start + len(header)
    return offsets
