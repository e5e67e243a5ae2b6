"""How each family of models marks its thought and its tool calls. The chat template shows which family it is."""

from typing import NamedTuple

from tritonkern.text.chat_prompt import ChatPrompt
from tritonkern.text.replies.calls import CallSyntax, JsonCalls, NamedCalls, Tags


class ThoughtMarks(NamedTuple):
    open: str
    close: str


# A template that spells the closing mark uses the pair.
THOUGHTS = ThoughtMarks("<think>", "</think>"), ThoughtMarks("[THINK]", "[/THINK]")

# Each syntax after the strings that a template which uses it has. The first match holds.
SYNTAXES: dict[tuple[str, ...], CallSyntax] = {
    # Qwen3.5, Qwen3-Coder, Nemotron-3
    ("<tool_call>", "<function=", "<parameter="): NamedCalls(
        "<tool_call>",
        before_name="\n<function=",
        after_name=">\n",
        tags=Tags("<parameter=", ">", "</parameter>", padding="\n"),
        close="</function>\n</tool_call>",
    ),
    # Qwen2.5, Qwen3, Granite 4, Hermes
    ("<tool_call>", '"name', "arguments"): JsonCalls("<tool_call>", "</tool_call>", gap="\n"),
    # Nemotron-H, Nemotron Nano v2
    ("<TOOLCALL>",): JsonCalls("<TOOLCALL>", "</TOOLCALL>", listed=True),
    # Mistral Small 3.2; Devstral and Ministral 3; Mistral Nemo and 7B
    ("[TOOL_CALLS]", "[CALL_ID]"): NamedCalls("[TOOL_CALLS]", "[ARGS]", before_id="[CALL_ID]"),
    ("[TOOL_CALLS]", "[ARGS]"): NamedCalls("[TOOL_CALLS]", "[ARGS]"),
    ("[TOOL_CALLS]",): JsonCalls("[TOOL_CALLS]", listed=True, has_ids=True),
    # Llama 3.1 to 3.3
    ("<|start_header_id|>", '"parameters": '): JsonCalls("<|python_tag|>", key="parameters", bare=True),
}
# How many characters of the template's own, before the reply or the message that it continues, can hold a mark.
_LOOK_BACK = 32


class ReplyFormat(NamedTuple):
    """What one reply may hold. `thought` is None if it cannot have one, and with `is_thinking` it starts inside one.

    `written` is the start of the thought or the answer, where the reply continues a message.
    """

    thought: ThoughtMarks | None = None
    is_thinking: bool = False
    calls: CallSyntax | None = None
    written: str = ""


def reply_format(prompt: ChatPrompt) -> ReplyFormat:
    source, message = prompt.template.source, prompt.continued or {}
    calls = next((syntax for signs, syntax in SYNTAXES.items() if all(sign in source for sign in signs)), None)
    written = message.get("content") or message.get("reasoning_content", "")
    if marks := next((marks for marks in THOUGHTS if marks.close in source), None):
        # A user's text is escaped here, so it spells no mark.
        end = len(prompt.text) - len(written)
        tail = prompt.text[max(end - _LOOK_BACK, 0) : end] + written
        opened, closed = tail.rfind(marks.open), tail.rfind(marks.close)
        if opened > closed:
            return ReplyFormat(marks, True, calls, written)
        if not written and not tail.rstrip().endswith(marks.close):
            return ReplyFormat(marks, False, calls)
    return ReplyFormat(None, False, calls, written)
