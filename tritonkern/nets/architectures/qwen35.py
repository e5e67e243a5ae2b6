"""Qwen3.5, 3.6 and 3.8, dense or with experts: the gated delta rule or gated attention, then SwiGLU."""

from collections.abc import Iterable

from tritonkern.nets.blocks.attention import Attention, read_rope
from tritonkern.nets.blocks.delta import Delta
from tritonkern.nets.blocks.feed_forward import swiglu
from tritonkern.nets.decoder import Decoder, Layer, layer
from tritonkern.nets.reader import Reader


def _layers(block: Reader, recurrent: bool) -> list[Layer]:
    # For text, the sections of this family's rope all get the same position, which leaves plain rope.
    mixer = Delta(block) if recurrent else Attention(block, read_rope(block, False), normalised=True, gated=True)
    return [layer(block, "attn_norm", mixer), layer(block, "post_attention_norm", swiglu(block, gated=True))]


def build(reader: Reader, blocks: Iterable[Reader]) -> Decoder:
    layers = []
    for block in blocks:
        # Converters give a block's kind in three different keys, or in none. Its tensors always show it.
        layers += _layers(block, recurrent=block.has("ssm_a") or block.has("ssm_out.weight"))
    return Decoder(reader, layers)


def head_layers(block: Reader) -> list[Layer]:
    return _layers(block, recurrent=False)
