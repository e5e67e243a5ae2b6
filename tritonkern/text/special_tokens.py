"""What a token is for, by its spelling. Files type the same token in different ways, or not at all."""

import re
from collections.abc import Collection

from gguf import TokenType

# Files name only some of the tokens that end a reply, so llama.cpp also knows them by their spelling.
STOP_SPELLINGS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<|ifm|im_end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
)
# The roles that end a reply, each with the spellings that stand for it when the file gives no id.
STOP_ROLES = {
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
BOS_SPELLINGS = ("<|begin_of_text|>", "<\uff5cbegin▁of▁sentence\uff5c>", "<|startoftext|>", "<bos>", "<s>")

BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# llama.cpp's converter types these as control tokens, whatever the model's own files say. Other converters do not.
CONTROL_SPELLING = re.compile("<[|\uff5c].+[|\uff5c]>|<start_of_turn>")
# Pre-tokenizers cut between a letter and a closing bracket, so no ordinary token looks like this.
_ADDED_SPELLING = re.compile(r"[<\[](?=.*[A-Za-z]).*[>\]]")

# The marks of a thought, an answer, a tool call and a channel. A tool's result and the list of tools are not a reply's.
_MARK = re.compile(
    r"think|thought|reason|reflect|scratch|answer|solution|channel|call|invoke|action|cite|dsml|python_(tag|start|end)"
    r"|arg_(key|value|type)|tool.sep|tools_(pre|suf)fix|inner_(pre|suf)fix|(start|end)_(response|text)|_of_box"
    r"|content_(text|xml)|^\W*(args|response|final|content|message|constrain|function|param|parameter)\W*$"
    r'|^<\|("|open|close|sep|end|end_message|message_model|start|begin)\|>$|^\]<\]minimax\[>\[$',
    re.IGNORECASE,
)
# In formats with channels a reply is several messages, each of which the model starts with one of these.
_MESSAGE_STARTS = ("<|start|>", "<|begin|>")


def guess_type(spelling: str) -> TokenType:
    if BYTE_TOKEN.fullmatch(spelling):
        return TokenType.BYTE
    return TokenType.CONTROL if _ADDED_SPELLING.fullmatch(spelling) else TokenType.NORMAL


def is_reply_mark(spelling: str) -> bool:
    return bool(_MARK.search(spelling))


def reply_marks_pattern(marks: Collection[str]) -> re.Pattern[str]:
    """Matches the marks where a reply may have them: it starts no message of another role."""
    choices = (re.escape(mark) + "(?= ?assistant)" * (mark in _MESSAGE_STARTS) for mark in sorted(marks, reverse=True))
    return re.compile(f"({'|'.join(choices) or '(?!)'})")
