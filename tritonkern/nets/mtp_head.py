"""A model's multi-token prediction (MTP) head: one more block, which guesses the token after the next."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from tritonkern.cache.slots import Cache, HasState, Room, State, Step
from tritonkern.mmq import matmul
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.blocks.attention import Attention
from tritonkern.nets.decoder import Layer, Network, Stack, Stream
from tritonkern.nets.reader import Reader
from tritonkern.quant import embed


class Hidden(State):
    """The trunk's last outputs, [slots, drafts + 2, D]. That of a sequence's last token is at its pending count."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.rows,)

    summaries = tensors


class Head(Stack):
    """At position p it reads token p and the trunk's normalised output at p - 1, which is zero at the start.

    `layers` are attention and a feed-forward block. The head's three states are the last ones in the cache.
    """

    def __init__(self, reader: Reader, layers: Sequence[Layer], trunk: Network) -> None:
        width, shape = trunk.width, (trunk.vocabulary, trunk.width)
        own = {name: reader.matrix(name, *shape) for name in _OWN_MATRICES if reader.has(f"{name}.weight")}
        self.embedding = own.get(_OWN_MATRICES[0], trunk.last_embedding)
        output_norm = reader.optional_floats("nextn.shared_head_norm.weight", width)
        output = own.get(_OWN_MATRICES[1], trunk.output)
        super().__init__(reader, layers, trunk.output_norm if output_norm is None else output_norm, output)
        self.input_norms = torch.stack([reader.floats(f"nextn.{name}.weight", width) for name in ("enorm", "hnorm")])
        self.combine = reader.matrix("nextn.eh_proj", width, 2 * width)

    def blocks(self) -> list[HasState]:
        return [*(layer.block for layer in self.layers), self]

    def new_state(self, room: Room) -> Hidden:
        return Hidden(self.input_norms.new_zeros((room.slots, room.drafts + 2, self.width)))

    def _stream(self, tokens: Tensor, hidden: Tensor) -> Stream:
        """From tokens [batch, n] and hidden [batch, n, D]."""
        pairs = torch.stack([embed(self.embedding, tokens), hidden], 2).flatten(0, 1)
        pairs = rms_norm(pairs, [self.width], eps=self.eps).mul_(self.input_norms)
        return Stream(matmul(pairs.flatten(1), self.combine))

    def last_hidden(self, cache: Cache, step: Step) -> Tensor:
        """[batch, 1, D]: the trunk's output just before `step`."""
        return _hidden(cache)[step.slots, step.accepted][:, None]

    def follow(self, tokens: Tensor, outputs: Rows, cache: Cache, step: Step) -> None:
        """Cache the keys and values of a step that the trunk has made. Nothing else of the head is needed for that."""
        hidden = torch.cat([self.last_hidden(cache, step), step.by_sequence(outputs.floats(), -1)], 1)
        if step.speculative:
            _hidden(cache)[: len(tokens), : step.length + 1] = hidden
        else:
            last = hidden[:, -1:] if step.bounds is None else hidden.index_select(1, step.bounds[1:])
            _hidden(cache)[:, :1].index_copy_(0, step.slots, last)
        _, norm, attention = self.layers[0]
        assert isinstance(attention, Attention)
        attention.store(self.normalise(self._stream(tokens, hidden[:, :-1]), norm), cache.states[-3], step)

    def forward(self, tokens: Tensor, hidden: Tensor, cache: Cache, step: Step) -> Rows:
        """The head's normalised output, which stands for the trunk's in the next draft."""
        return self.outputs(self.run(self._stream(tokens, hidden), cache.states[-3:-1], step))


_OWN_MATRICES = ("nextn.embed_tokens", "nextn.shared_head_head")


def _hidden(cache: Cache) -> Tensor:
    return cache.states[-1].tensors()[0]
