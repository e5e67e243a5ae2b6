"""The shape that every architecture has: an embedding, blocks on a residual stream, and an output matrix."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tritonkern.layers.norms import add_rms_norm
from tritonkern.matmul import matmul
from tritonkern.matmul.rows import Rows
from tritonkern.model.cache import Cache, State, Step
from tritonkern.model.reader import Reader
from tritonkern.quant import embed
from tritonkern.runtime.errors import ModelFileError


class Block(Protocol):
    """Maps normalised rows to one or two branches [T, D], whose sum is added to the residual.

    `scratch` counts the values that it makes on the way, for one token.
    """

    scratch: int

    def new_state(self, slots: int, capacity: int) -> State: ...

    def __call__(self, x: Rows, state: Any, step: Step) -> tuple[Tensor, ...]: ...


class Layer(NamedTuple):
    """A block, the weight of the norm before it, and the number of the file's block that it came from."""

    index_in_file: int | None
    norm: Tensor
    block: Block


def layer(reader: Reader, norm: str, block: Block) -> Layer:
    return Layer(reader.layer, reader.floats(f"{norm}.weight", reader.settings.width), block)


class Stream(NamedTuple):
    """The float32 residual [T, D], and the branches that the next norm will add to it."""

    residual: Tensor
    branches: tuple[Tensor, ...] = ()

    def last_token(self) -> "Stream":
        return Stream(self.residual[-1:], tuple(branch[-1:] for branch in self.branches))


class Network:
    """A model's weights, and one pass through them. It keeps no state of its own."""

    def __init__(
        self,
        reader: Reader,
        layers: Iterable[Layer],
        embedding_scale: float = 1.0,
        branch_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        self.device, self.dtype = reader.device, reader.dtype
        self.width, self.eps = reader.settings.width, reader.settings.eps
        self.embedding_scale, self.branch_scale = embedding_scale, branch_scale
        self.vocabulary = reader.shape("token_embd.weight")[0]
        if not self.vocabulary:
            raise ModelFileError("tensor token_embd.weight is empty")
        shape = self.vocabulary, self.width
        self.embedding = reader.matrix("token_embd", *shape)
        self.output = reader.matrix("output", *shape) if reader.has("output.weight") else self.embedding
        # The output matrix is linear, so the norm's weight can carry the scale of the logits.
        self.output_norm = reader.floats("output_norm.weight", self.width) * logit_scale
        self.layers = list(layers)

    def new_cache(self, slots: int, capacity: int) -> Cache:
        return Cache([layer.block for layer in self.layers], slots, capacity, self.device)

    def normalise(self, stream: Stream, weight: Tensor) -> Rows:
        """Adds the branches to the residual in place, so a stream is normalised once."""
        return add_rms_norm(stream.residual, stream.branches, weight, self.eps, self.branch_scale)

    def forward(self, tokens: Tensor, slots: Tensor, cache: Cache, decoding: bool) -> Stream:
        """Add `tokens` [batch, n] to the sequences in `slots` [batch]. The result has batch * n rows."""
        step = cache.advance(slots, tokens.shape[1], decoding)
        stream = Stream(embed(self.embedding, tokens.flatten()))
        if self.embedding_scale != 1:
            stream.residual.mul_(self.embedding_scale)
        for (_, norm, block), state in zip(self.layers, cache.states, strict=True):
            x, stream = self.normalise(stream, norm), Stream(stream.residual)
            stream = Stream(stream.residual, block(x, state, step))
        return stream

    def logits(self, stream: Stream) -> Tensor:
        return matmul(self.normalise(stream, self.output_norm), self.output, out_dtype=torch.float32)
