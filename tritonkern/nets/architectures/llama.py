"""Llama, and the models stored as it, such as SmolLM and Mistral: attention with rope, then SwiGLU."""

from collections.abc import Iterable

from tritonkern.nets.blocks.attention import Attention, read_rope
from tritonkern.nets.blocks.feed_forward import swiglu
from tritonkern.nets.decoder import Decoder, layer
from tritonkern.nets.reader import Reader


def build(reader: Reader, blocks: Iterable[Reader]) -> Decoder:
    rope = read_rope(reader.block(0), interleaved=True)
    layers = []
    for block in blocks:
        layers += [layer(block, "attn_norm", Attention(block, rope)), layer(block, "ffn_norm", swiglu(block))]
    return Decoder(reader, layers)
