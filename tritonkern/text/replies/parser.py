"""Splits a reply into reasoning, content and tool calls while it is written."""

import secrets
import string
from typing import NamedTuple, Protocol

from tritonkern.text.messages import ToolCall
from tritonkern.text.replies.calls import Call, CallSyntax, Tools
from tritonkern.text.replies.formats import ReplyFormat
from tritonkern.text.replies.reader import MismatchError, Reader, Reading
from tritonkern.text.scanner import Scanner

# Mistral's templates refuse any other id than nine letters and digits.
ID_LENGTH, ID_CHARACTERS = 9, string.ascii_letters + string.digits


class Parts(Protocol):
    reasoning: str
    content: str
    tool_calls: list[ToolCall]


class _Span(NamedTuple):
    """Text, and the calls that it spells, if any."""

    text: str
    calls: list[Call]


class _CallFinder:
    """Cuts text into spans. What starts like a call but is malformed, or never ends, is plain text."""

    def __init__(self, syntax: CallSyntax, tools: Tools, at_start: bool) -> None:
        self._syntax, self._tools, self._scanner = syntax, tools, Scanner([syntax.open])
        self._reader = Reader()
        self._reading: Reading[list[Call]] | None = None
        if syntax.bare and at_start:
            self._begin("")

    def _begin(self, mark: str) -> None:
        self._reader = Reader()
        self._reader.taken.append(mark)
        self._reading = self._syntax.read(self._reader, self._tools)

    def feed(self, text: str) -> list[_Span]:
        spans = []
        while text:
            if self._reading is None:
                before, mark, text = self._scanner.feed(text)
                spans.append(_Span(before, []))
                if mark:
                    self._begin(mark)
                continue
            self._reader.unread += text
            try:
                next(self._reading)
                break
            except (StopIteration, MismatchError) as end:
                spans.append(_Span(self._reader.since(0), end.value if isinstance(end, StopIteration) else []))
            text, self._reading = self._reader.unread, None
        return spans

    def finish(self) -> list[_Span]:
        unfinished = self._reader.since(0) + self._reader.unread if self._reading else ""
        self._reading = None
        return [_Span(unfinished + self._scanner.flush(), [])]


class _Trimmer:
    """Holds white space back until text follows. With `trims_start`, that before the first text goes, but an indent."""

    def __init__(self, trims_start: bool) -> None:
        self._trims_start, self._has_text, self._after_call = trims_start, False, False
        self._space: list[str] = []

    def feed(self, text: str) -> str:
        if self._after_call:
            text = text.lstrip()
        if not (visible := text.rstrip()):
            self._space.append(text)
            return ""
        shown, self._space = "".join(self._space) + visible, [text[len(visible) :]]
        if self._trims_start and not self._has_text:
            space = shown[: len(shown) - len(shown.lstrip())]
            shown = shown[space.rfind("\n") + 1 or len(space) :]
        self._has_text, self._after_call = True, False
        return shown

    def skip_call(self) -> None:
        """The texts on its two sides stay apart."""
        self._space, self._after_call = ["".join(self._space) or "\n"] if self._has_text else [], True

    def finish(self) -> str:
        return "" if self._after_call or (self._trims_start and not self._has_text) else "".join(self._space)


class ReplyParser:
    """Calls are read only if there are `tools`.

    A call inside a thought is only thought about, unless the model writes nothing after it but more calls and the
    thought's end. Models make calls that way too.
    """

    def __init__(self, form: ReplyFormat, tools: Tools, several_calls: bool) -> None:
        self._form, self._several_calls = form, several_calls
        self._in_thought = self._in_answer = None
        if form.calls and tools:
            self._in_thought = _CallFinder(form.calls, tools, at_start=False)
            self._in_answer = _CallFinder(form.calls, tools, at_start=not form.written)
        self._reasoning = _Trimmer(trims_start=not form.written)
        self._content = _Trimmer(trims_start=form.is_thinking)
        # The start of the reply, while that may still be white space and the mark that opens a thought.
        self._opening = Reader() if form.thought and not form.is_thinking else None
        self._thought_end = Scanner([form.thought.close]) if form.thought and form.is_thinking else None
        self._undecided: list[_Span] = []

    def feed(self, text: str, parts: Parts) -> None:
        """Add to `parts` what `text` settles."""
        if self._opening:
            text = self._open(self._opening, text)
        if self._thought_end:
            thought, mark, text = self._thought_end.feed(text)
            self._think(self._in_thought.feed(thought) if self._in_thought else [_Span(thought, [])], parts)
            if mark:
                self._end_thought(parts)
        if text:
            self._answer(self._in_answer.feed(text) if self._in_answer else [_Span(text, [])], parts)

    def finish(self, parts: Parts, is_complete: bool) -> None:
        """`is_complete` is whether the model ended the reply itself."""
        if self._opening:
            opening, self._opening = self._opening, None
            self.feed(opening.since(0) + opening.unread, parts)
        if self._thought_end:
            held = self._thought_end.flush()
            self._think(self._in_thought.feed(held) if self._in_thought else [_Span(held, [])], parts)
            self._end_thought(parts)
        if self._in_answer:
            self._answer(self._in_answer.finish(), parts)
        calls = [call for span in self._undecided for call in span.calls]
        if is_complete and calls:
            self._add_calls(calls if self._several_calls else calls[:1], parts)
        else:
            self._keep_as_reasoning(parts)
        parts.content += self._content.finish()

    def _open(self, opening: Reader, text: str) -> str:
        """Returns the text that is ready for the thought or the answer."""
        assert self._form.thought
        marks = self._form.thought
        opening.unread += text
        try:
            next(opening.expect(marks.open))
            return ""
        except StopIteration:
            self._opening, self._thought_end, self._content = None, Scanner([marks.close]), _Trimmer(trims_start=True)
            return opening.unread
        except MismatchError:
            self._opening = None
            return opening.since(0) + opening.unread

    def _think(self, spans: list[_Span], parts: Parts) -> None:
        for span in spans:
            if span.calls or (self._undecided and not span.text.strip()):
                self._undecided.append(span)
            else:
                self._keep_as_reasoning(parts)
                parts.reasoning += self._reasoning.feed(span.text)

    def _end_thought(self, parts: Parts) -> None:
        self._thought_end = None
        if self._in_thought:
            self._think(self._in_thought.finish(), parts)

    def _keep_as_reasoning(self, parts: Parts) -> None:
        if self._undecided:
            parts.reasoning += self._reasoning.feed("".join(span.text for span in self._undecided))
            self._undecided = []

    def _answer(self, spans: list[_Span], parts: Parts) -> None:
        for span in spans:
            if self._undecided and span.text.strip():
                self._keep_as_reasoning(parts)
            if span.calls:
                self._add_calls(span.calls, parts)
            else:
                parts.content += self._content.feed(span.text)

    def _add_calls(self, calls: list[Call], parts: Parts) -> None:
        self._content.skip_call()
        for name, arguments in calls:
            call_id = "".join(secrets.choice(ID_CHARACTERS) for _ in range(ID_LENGTH))
            parts.tool_calls.append(ToolCall(call_id, name, arguments))
