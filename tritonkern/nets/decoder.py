"""The decoder that every architecture is: an embedding, blocks on a residual stream, and an output matrix."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from tritonkern.cache.states import CacheShape, LayerState, RecurrentState
from tritonkern.cache.storage import Cache
from tritonkern.layers.norms import add_rms_norm
from tritonkern.mmq import Experts, matmul
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.projection import Projection
from tritonkern.nets.reader import Placement, Reader
from tritonkern.quant import QuantWeight, embed
from tritonkern.runtime.errors import ModelFileError

if TYPE_CHECKING:
    from tritonkern.nets.mtp_head import MtpHead


class Block(Protocol):
    """A mixer or feed-forward. It maps normalised rows to one or two branches [T, D], which are added to the residual.

    `scratch` counts the elements of its intermediate activations, for one token.
    """

    scratch: int

    def new_state(self, shape: CacheShape) -> LayerState: ...

    def __call__(self, x: Rows, state: Any, batch: ForwardBatch) -> tuple[Tensor, ...]: ...


class RecurrentBlock(Block, Protocol):
    """One whose state is a RecurrentState."""

    in_proj: Projection

    def recur(self, projected: tuple[Tensor, ...], state: Any, batch: ForwardBatch) -> tuple[Tensor, Tensor]: ...


class Layer(NamedTuple):
    """A block, the weight of the norm before it, and the number of the file's block that it came from."""

    index_in_file: int | None
    norm: Tensor
    block: Block


def layer(reader: Reader, norm: str, block: Block) -> Layer:
    return Layer(reader.layer, reader.floats(f"{norm}.weight", reader.hparams.hidden_size), block)


def weights_of(part: object) -> Iterator[QuantWeight]:
    """The matrices of a block, or of a list of them."""
    if isinstance(part, QuantWeight):
        yield part
    elif isinstance(part, list | tuple):
        for item in part:
            yield from weights_of(item)
    elif isinstance(part, Experts) or hasattr(part, "new_state"):
        yield from weights_of(list(vars(part).values()))


def layer_kinds(layers: Iterable[Layer]) -> list[Layer]:
    """The first layer of each kind. Blocks of one class run different kernels when their types or sizes differ."""
    firsts: dict[Hashable, Layer] = {}
    for each in layers:
        formats = ((weight.ggml_type, weight.shape) for weight in weights_of(each.block))
        firsts.setdefault((type(each.block), each.block.scratch, *formats), each)
    return list(firsts.values())


class ResidualStream(NamedTuple):
    """The float32 residual [T, D], and the branches that the next norm will add to it."""

    residual: Tensor
    branches: tuple[Tensor, ...] = ()

    def rows(self, index: Tensor) -> "ResidualStream":
        return ResidualStream(
            self.residual.index_select(0, index), tuple(each.index_select(0, index) for each in self.branches)
        )


class PipelineStage(NamedTuple):
    """The layers on one device of a split model, and their activations' type."""

    device: torch.device
    dtype: torch.dtype
    layers: slice


class LayerStack:
    """Layers on a residual stream, then a norm and an output matrix. It keeps no state of its own."""

    def __init__(
        self,
        reader: Reader,
        layers: Iterable[Layer],
        output_norm: Tensor,
        output: QuantWeight,
        branch_scale: float = 1.0,
    ) -> None:
        self.device, self.dtype = reader.device, reader.dtype
        self.hidden_size, self.eps, self.branch_scale = reader.hparams.hidden_size, reader.hparams.eps, branch_scale
        self.layers, self.output_norm, self.output = list(layers), output_norm, output

    def normalise(self, stream: ResidualStream, weight: Tensor) -> Rows:
        """Adds the branches to the residual in place, so a stream is normalised once."""
        return add_rms_norm(stream.residual, stream.branches, weight, self.eps, self.branch_scale)

    def run(
        self, stream: ResidualStream, states: Sequence[LayerState], batch: ForwardBatch, layers: slice = slice(None)
    ) -> ResidualStream:
        for (_, norm, block), state in zip(self.layers[layers], states[layers], strict=True):
            x, stream = self.normalise(stream, norm), ResidualStream(stream.residual)
            stream = ResidualStream(stream.residual, block(x, state, batch))
        return stream

    def outputs(self, stream: ResidualStream) -> Rows:
        return self.normalise(stream, self.output_norm)

    def logits(self, outputs: Rows) -> Tensor:
        return matmul(outputs, self.output, out_dtype=torch.float32)


class Decoder(LayerStack):
    """A model's trunk, and its MTP head if it runs with one.

    A model on one device has one of `stages`. `device` and `dtype` are those of the last stage, which holds the output
    matrix and the MTP head, and `last_embedding` for them.
    """

    head: "MtpHead | None" = None

    def __init__(
        self,
        reader: Reader,
        layers: Iterable[Layer],
        embedding_scale: float = 1.0,
        branch_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        self.architecture, self.embedding_scale = reader.file.architecture, embedding_scale
        self.vocabulary = reader.shape("token_embd.weight")[0]
        if not self.vocabulary:
            raise ModelFileError("tensor token_embd.weight is empty")
        shape = self.vocabulary, reader.hparams.hidden_size
        self.embedding = reader.block(0).block(None).matrix("token_embd", *shape)
        self.last_embedding = reader.matrix("token_embd", *shape) if reader.copies_embedding else self.embedding
        output = reader.matrix("output", *shape) if reader.has("output.weight") else self.last_embedding
        # The output matrix is linear, so the norm's weight can carry the scale of the logits.
        output_norm = reader.floats("output_norm.weight", shape[1]) * logit_scale
        super().__init__(reader, layers, output_norm, output, branch_scale)
        placements = reader.placements or [Placement(0, self.device, self.dtype)]
        blocks = [each.index_in_file for each in self.layers]
        cuts = [0, *(blocks.index(placement.first_block) for placement in placements[1:]), None]
        self.stages = [
            PipelineStage(placement.device, placement.dtype, slice(*cuts[at : at + 2]))
            for at, placement in enumerate(placements)
        ]

    def with_head(self, head: "MtpHead | None") -> "Decoder":
        """A decoder that shares this one's weights."""
        decoder = copy(self)
        decoder.head = head
        return decoder

    def shortened(self) -> "Decoder":
        """A decoder that runs the same kernels in fewer layers: each stage's first of each kind, and its last."""
        decoder = copy(self)
        decoder.layers, decoder.stages = [], []
        for stage in self.stages:
            first, layers = len(decoder.layers), self.layers[stage.layers]
            decoder.layers += [*layer_kinds(layers), layers[-1]]
            decoder.stages.append(stage._replace(layers=slice(first, len(decoder.layers))))
        return decoder

    def new_cache(self, shape: CacheShape) -> Cache:
        blocks = [*(layer.block for layer in self.layers), *(self.head.blocks() if self.head else ())]
        return Cache(blocks, shape)

    def forward(
        self, inputs: Sequence[Tensor], cache: Cache, batch: ForwardBatch, stage: PipelineStage
    ) -> ResidualStream:
        """One stage's layers. The first stage takes tokens [sequences, n], and the others a residual and branches."""
        if stage.layers.start:
            stream = ResidualStream(inputs[0], tuple(inputs[1:]))
        else:
            stream = ResidualStream(embed(self.embedding, inputs[0].flatten()))
            if self.embedding_scale != 1:
                stream.residual.mul_(self.embedding_scale)
        return self.run(stream, cache.states[: len(self.layers)], batch, stage.layers)

    def commit(self, cache: Cache, stage: PipelineStage, header: Tensor) -> None:
        """Commit a sequence's accepted tokens to one stage's states, as its next step would, but reading no weights.

        `header` is its slot, any position, and the count of those tokens.
        """
        batch = ForwardBatch(header[:1], header[1:2], 1, header[2:])
        for each, state in zip(self.layers[stage.layers], cache.states[stage.layers], strict=False):
            if isinstance(state, RecurrentState):
                block = cast(RecurrentBlock, each.block)
                block.recur(block.in_proj.zeros(), state, batch)
        if self.head and stage is self.stages[-1]:
            self.head.commit(cache, batch)
