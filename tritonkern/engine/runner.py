"""The model runner: one forward pass at a time, through a captured graph where it has one."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonkern.engine.graphs import Graphs, graphs_on
from tritonkern.engine.passes import PassShape, PromptChunk
from tritonkern.engine.pipeline import Pipeline
from tritonkern.engine.plan import PADDED_LENGTHS, Plan
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.decoder import Decoder
from tritonkern.runtime.copies import to_device

# The logits of every token of a prompt are computed this many rows at a time: the first that is enough, or the last.
LOGIT_ROWS = (64, 256)


class Prefilled(NamedTuple):
    """Row i of `logits` follows chunk i, and lasts until the next pass. `outputs` has every token's hidden state."""

    logits: Tensor
    outputs: Rows | None = None


class Runner:
    """Owns the cache's tensors. No method waits for the device. In a split model it runs the last stage."""

    def __init__(self, decoder: Decoder, plan: Plan) -> None:
        self.decoder, self.plan, self.cache = decoder, plan, decoder.new_cache(plan.cache_shape)
        self.graphs = graphs_on(decoder.device, plan)
        self.pipeline = Pipeline(decoder, self.cache, plan) if len(decoder.stages) > 1 else None
        self.padded_lengths = () if all(stage.device.type == "cpu" for stage in decoder.stages) else PADDED_LENGTHS

    def all_graphs(self) -> list[Graphs]:
        stages = self.pipeline.stages if self.pipeline else []
        return [graphs for graphs in (*(stage.graphs for stage in stages), self.graphs) if graphs]

    def pass_length(self, tokens: int) -> int:
        return next((length for length in self.padded_lengths if length >= tokens), tokens)

    def replay(self, key: tuple[Hashable, ...], function: Callable[..., Any], *inputs: Tensor) -> Any:
        """Call `function`, on a GPU through the graph that `key` names."""
        return self.graphs(key, function, *inputs) if self.graphs else function(*inputs)

    def prefill(self, chunks: Sequence[PromptChunk], with_outputs: bool = False) -> Prefilled:
        """One ragged pass. Each chunk's slot has its pages, and the recurrent states after its `start` tokens."""
        length = self.pass_length(sum(len(chunk.tokens) for chunk in chunks))
        shape = PassShape(length, length in self.padded_lengths, len(chunks), self.plan.batch_of(len(chunks)))
        header = shape.pack(chunks)
        arrived = self.pipeline.prefill(shape, header) if self.pipeline else ()
        run, inputs = partial(self._prefill, shape, with_outputs), (to_device(header, self.decoder.device), *arrived)
        return self.replay(("prefill", length), run, *inputs) if shape.has_graph and not with_outputs else run(*inputs)

    def _prefill(self, shape: PassShape, with_outputs: bool, header: Tensor, *arrived: Tensor) -> Prefilled:
        """The last rows are normalised apart from the others, so that a head does not change their bits."""
        decoder, (tokens, batch, lasts) = self.decoder, shape.unpack(header)
        stream = decoder.forward(arrived or [tokens], self.cache, batch, decoder.stages[-1])
        last = stream.rows(lasts)
        outputs = decoder.outputs(stream) if decoder.head or with_outputs else None
        if decoder.head and outputs:
            decoder.head.follow(tokens, outputs, self.cache, batch)
        return Prefilled(decoder.logits(decoder.outputs(last)), outputs if with_outputs else None)

    def logits(self, outputs: Rows, first: int, count: int) -> Iterator[Tensor]:
        """Those of `count` rows of a prefill's `outputs` from `first`, piece by piece."""
        for start in range(first, first + count, LOGIT_ROWS[-1]):
            size = min(first + count - start, LOGIT_ROWS[-1])
            padded = next(rows for rows in LOGIT_ROWS if rows >= size) if self.padded_lengths else size
            index = torch.arange(start, start + padded, device=self.decoder.device).clamp_(max=start + size - 1)
            rows = Rows(outputs.values[index], None if outputs.scales is None else outputs.scales[index])
            yield self.decoder.logits(rows)[:size]

    def decode(self, key: tuple[Hashable, ...], tokens: Tensor, batch: ForwardBatch, logits: Tensor) -> None:
        """Write the logits [batch, n, V] of `tokens` [batch, n]. The graph that `key` names holds their addresses."""
        arrived = self.pipeline.decode(tokens, batch) if self.pipeline else ()
        self.replay(key, partial(self._decode, tokens, batch, logits), *arrived)

    def _decode(self, tokens: Tensor, batch: ForwardBatch, logits: Tensor, *arrived: Tensor) -> None:
        decoder = self.decoder
        outputs = decoder.outputs(decoder.forward(arrived or [tokens], self.cache, batch, decoder.stages[-1]))
        if decoder.head:
            decoder.head.follow(tokens, outputs, self.cache, batch)
        logits.copy_(decoder.logits(outputs).view(logits.shape))

    def commit(self, slot: int, accepted: int) -> None:
        """Commit the tokens that a sequence's last step accepted, so that its recurrent states can be saved."""
        header = np.array([slot, 0, accepted])
        if self.pipeline:
            self.pipeline.commit(header)
        run = partial(self.decoder.commit, self.cache, self.decoder.stages[-1])
        self.replay(("commit",), run, to_device(header, self.decoder.device))
