"""Anthropic's messages and OpenAI's Responses both give a reply as blocks, each opened, filled and closed in turn."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from tritonkern.model.results import Generation, Piece
from tritonkern.server.apis.base import ChatApi
from tritonkern.server.apis.fields import ChatControls
from tritonkern.server.jobs import Choice, Job
from tritonkern.server.wire import Json
from tritonkern.text.messages import ToolCall

Kind = Literal["reasoning", "text", "call"]


class BlockControls(ChatControls):
    n: Literal[1] = 1


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None = None
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockApi(ChatApi):
    blocks: list[Block]

    @abstractmethod
    def open_block(self, block: Block) -> bytes: ...

    @abstractmethod
    def extend_block(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def close_block(self, block: Block) -> bytes: ...

    @abstractmethod
    def finished(self, job: Job) -> Json:
        """The answer, once `blocks` is complete."""

    def _next_block(self, kind: Kind, call: ToolCall | None = None) -> bytes:
        events = self.close_block(self.blocks[-1]) if self.blocks else b""
        self.blocks.append(Block(len(self.blocks), kind, call))
        return events + self.open_block(self.blocks[-1])

    def _add_text(self, kind: Kind, text: str | None) -> bytes:
        if not text:
            return b""
        events = b"" if self.blocks and self.blocks[-1].kind == kind else self._next_block(kind)
        self.blocks[-1].parts.append(text)
        return events + self.extend_block(self.blocks[-1], text)

    def delta(self, choice: Choice, piece: Piece | Generation) -> bytes:
        events = self._add_text("reasoning", piece.reasoning) + self._add_text("text", piece.content)
        for call in piece.tool_calls:
            events += self._next_block("call", call)
        return events

    def ending(self, choice: Choice) -> bytes:
        """Clients expect at least one block."""
        return (b"" if self.blocks else self._next_block("text")) + self.close_block(self.blocks[-1])

    def whole(self, job: Job) -> Json:
        self.delta(choice := job.choices[0], choice.reply.result())
        self.ending(choice)
        return self.finished(job)
