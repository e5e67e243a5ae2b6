"""A model's multi-token prediction (MTP) head: one more block, which guesses the token after the next."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from tritonkern.cache.states import CacheShape, HasState, LayerState
from tritonkern.cache.storage import Cache
from tritonkern.mmq import matmul
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.blocks.attention import Attention
from tritonkern.nets.decoder import Decoder, Layer, LayerStack, ResidualStream
from tritonkern.nets.reader import Reader
from tritonkern.quant import embed


class HiddenStates(LayerState):
    """The trunk's last hidden states, [slots + 1, drafts + 2, D]. The extra slot is that of padding rows, -1.

    A sequence's last token is at index `accepted`, which is 0 in a saved state.
    """

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.rows,)

    def recurrent_states(self) -> tuple[Tensor, ...]:
        return (self.rows[:-1, 0],)


class MtpHead(LayerStack):
    """At position p it reads token p and the trunk's normalised output at p - 1, which is zero at the start.

    `layers` are attention and a feed-forward block. The head's three states are the last ones in the cache.

    Most of a draft's time reads the output matrix. A cheaper copy alone changes the likeliest token too often: in
    SmolLM2-135M, Q4_0 does at 16% of the positions, and the first quarter of the vocabulary at 5%.
    """

    def __init__(self, reader: Reader, layers: Sequence[Layer], trunk: Decoder) -> None:
        hidden_size, shape = trunk.hidden_size, (trunk.vocabulary, trunk.hidden_size)
        own = {name: reader.matrix(name, *shape) for name in _OWN_MATRICES if reader.has(f"{name}.weight")}
        self.embedding = own.get(_OWN_MATRICES[0], trunk.last_embedding)
        output_norm = reader.optional_floats("nextn.shared_head_norm.weight", hidden_size)
        output = own.get(_OWN_MATRICES[1], trunk.output)
        super().__init__(reader, layers, trunk.output_norm if output_norm is None else output_norm, output)
        self.input_norms = torch.stack(
            [reader.floats(f"nextn.{name}.weight", hidden_size) for name in ("enorm", "hnorm")]
        )
        self.combine = reader.matrix("nextn.eh_proj", hidden_size, 2 * hidden_size)

    def blocks(self) -> list[HasState]:
        return [*(layer.block for layer in self.layers), self]

    def new_state(self, shape: CacheShape) -> HiddenStates:
        return HiddenStates(self.input_norms.new_zeros((shape.slots + 1, shape.drafts + 2, self.hidden_size)))

    def _stream(self, tokens: Tensor, hidden: Tensor) -> ResidualStream:
        """From tokens [batch, n] and hidden [batch, n, D]."""
        pairs = torch.stack([embed(self.embedding, tokens), hidden], 2).flatten(0, 1)
        pairs = rms_norm(pairs, [self.hidden_size], eps=self.eps).mul_(self.input_norms)
        return ResidualStream(matmul(pairs.flatten(1), self.combine))

    def last_hidden(self, cache: Cache, batch: ForwardBatch) -> Tensor:
        """[batch, 1, D]: the trunk's output just before the decode step `batch`."""
        return _hidden(cache)[batch.slots, batch.accepted][:, None]

    def commit(self, cache: Cache, batch: ForwardBatch) -> None:
        _hidden(cache)[batch.slots, :1] = self.last_hidden(cache, batch)

    def follow(self, tokens: Tensor, outputs: Rows, cache: Cache, batch: ForwardBatch) -> None:
        """Fill the head's KV cache for tokens that the trunk has run. That needs neither attention nor the FFN."""
        if batch.cu_seqlens is None:
            hidden = torch.cat([self.last_hidden(cache, batch), batch.by_sequence(outputs.floats(), -1)], 1)
            _hidden(cache)[batch.slots, : batch.length + 1] = hidden
        else:
            saved, floats = _hidden(cache)[:, 0], outputs.floats().float()
            hidden = torch.cat([floats[:1], floats])[None]
            hidden[0].index_copy_(0, batch.cu_seqlens[:-1], saved.index_select(0, batch.slots))
            saved.index_copy_(0, batch.slots, floats.index_select(0, batch.cu_seqlens[1:] - 1))
        _, norm, attention = self.layers[0]
        assert isinstance(attention, Attention)
        attention.store(self.normalise(self._stream(tokens, hidden[:, :-1]), norm), cache.states[-3], batch)

    def forward(self, tokens: Tensor, hidden: Tensor, cache: Cache, batch: ForwardBatch) -> Rows:
        """The head's normalised output, which stands for the trunk's in the next draft."""
        return self.outputs(self.run(self._stream(tokens, hidden), cache.states[-3:-1], batch))


_OWN_MATRICES = ("nextn.embed_tokens", "nextn.shared_head_head")


def _hidden(cache: Cache) -> Tensor:
    return cache.states[-1].tensors()[0]
