"""The shape that every architecture has: an embedding, blocks on a residual stream, and an output matrix."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tritonkern.cache.slots import Cache, Room, State, Step
from tritonkern.layers.norms import add_rms_norm
from tritonkern.mmq import Experts, matmul
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.reader import Home, Reader
from tritonkern.quant import QuantWeight, embed
from tritonkern.runtime.errors import ModelFileError

if TYPE_CHECKING:
    from tritonkern.nets.mtp_head import Head


class Block(Protocol):
    """Maps normalised rows to one or two branches [T, D], whose sum is added to the residual.

    `scratch` counts the values that it makes on the way, for one token.
    """

    scratch: int

    def new_state(self, room: Room) -> State: ...

    def __call__(self, x: Rows, state: Any, step: Step) -> tuple[Tensor, ...]: ...


class Layer(NamedTuple):
    """A block, the weight of the norm before it, and the number of the file's block that it came from."""

    index_in_file: int | None
    norm: Tensor
    block: Block


def layer(reader: Reader, norm: str, block: Block) -> Layer:
    return Layer(reader.layer, reader.floats(f"{norm}.weight", reader.settings.width), block)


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


class Stream(NamedTuple):
    """The float32 residual [T, D], and the branches that the next norm will add to it."""

    residual: Tensor
    branches: tuple[Tensor, ...] = ()

    def rows(self, index: Tensor) -> "Stream":
        return Stream(
            self.residual.index_select(0, index), tuple(each.index_select(0, index) for each in self.branches)
        )


class Span(NamedTuple):
    """The layers that one stage runs."""

    device: torch.device
    dtype: torch.dtype
    layers: slice


class Stack:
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
        self.width, self.eps, self.branch_scale = reader.settings.width, reader.settings.eps, branch_scale
        self.layers, self.output_norm, self.output = list(layers), output_norm, output

    def normalise(self, stream: Stream, weight: Tensor) -> Rows:
        """Adds the branches to the residual in place, so a stream is normalised once."""
        return add_rms_norm(stream.residual, stream.branches, weight, self.eps, self.branch_scale)

    def run(self, stream: Stream, states: Sequence[State], step: Step, layers: slice = slice(None)) -> Stream:
        for (_, norm, block), state in zip(self.layers[layers], states[layers], strict=True):
            x, stream = self.normalise(stream, norm), Stream(stream.residual)
            stream = Stream(stream.residual, block(x, state, step))
        return stream

    def outputs(self, stream: Stream) -> Rows:
        return self.normalise(stream, self.output_norm)

    def logits(self, outputs: Rows) -> Tensor:
        return matmul(outputs, self.output, out_dtype=torch.float32)


class Network(Stack):
    """A model's trunk, and its MTP head if it runs with one.

    It has a span for each stage. `device` and `dtype` are those of the last, which holds the output and the head, and
    reads `last_embedding` for them.
    """

    head: "Head | None" = None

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
        shape = self.vocabulary, reader.settings.width
        self.embedding = reader.block(0).block(None).matrix("token_embd", *shape)
        self.last_embedding = reader.matrix("token_embd", *shape) if reader.copies_embedding else self.embedding
        output = reader.matrix("output", *shape) if reader.has("output.weight") else self.last_embedding
        # The output matrix is linear, so the norm's weight can carry the scale of the logits.
        output_norm = reader.floats("output_norm.weight", shape[1]) * logit_scale
        super().__init__(reader, layers, output_norm, output, branch_scale)
        homes, blocks = reader.homes or [Home(0, self.device, self.dtype)], [each.index_in_file for each in self.layers]
        cuts = [0, *(blocks.index(home.first_block) for home in homes[1:]), None]
        self.spans = [Span(home.device, home.dtype, slice(*cuts[at : at + 2])) for at, home in enumerate(homes)]

    def with_head(self, head: "Head | None") -> "Network":
        """A network that shares this one's weights."""
        network = copy(self)
        network.head = head
        return network

    def shortened(self) -> "Network":
        """A network that runs the same kernels in fewer layers: each stage's first of each kind, and its last."""
        network = copy(self)
        network.layers, network.spans = [], []
        for span in self.spans:
            first, layers = len(network.layers), self.layers[span.layers]
            network.layers += [*layer_kinds(layers), layers[-1]]
            network.spans.append(span._replace(layers=slice(first, len(network.layers))))
        return network

    def new_cache(self, room: Room) -> Cache:
        blocks = [*(layer.block for layer in self.layers), *(self.head.blocks() if self.head else ())]
        return Cache(blocks, room, self.device)

    def forward(self, inputs: Sequence[Tensor], cache: Cache, step: Step, span: Span) -> Stream:
        """A stage's pass, of batch * n rows. The first takes tokens [batch, n], and the others a stream's tensors."""
        if span.layers.start:
            stream = Stream(inputs[0], tuple(inputs[1:]))
        else:
            stream = Stream(embed(self.embedding, inputs[0].flatten()))
            if self.embedding_scale != 1:
                stream.residual.mul_(self.embedding_scale)
        return self.run(stream, cache.states[: len(self.layers)], step, span.layers)
