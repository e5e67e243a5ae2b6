"""Qwen3, dense or with experts: attention with normalised queries and keys, then SwiGLU."""

from collections.abc import Iterable

from tritonkern.nets.blocks.attention import Attention, read_rope
from tritonkern.nets.blocks.feed_forward import swiglu
from tritonkern.nets.decoder import Decoder, layer
from tritonkern.nets.reader import Reader


def build(reader: Reader, blocks: Iterable[Reader]) -> Decoder:
    rope = read_rope(reader.block(0), interleaved=False)
    layers = []
    for block in blocks:
        attention = Attention(block, rope, normalised=True)
        layers += [layer(block, "attn_norm", attention), layer(block, "ffn_norm", swiglu(block))]
    return Decoder(reader, layers)
