"""Granite 4 H: Mamba or attention, then SwiGLU, with scales on the embedding, the branches and the logits."""

from collections.abc import Iterable

from tritonkern.nets.blocks.attention import Attention, read_rope
from tritonkern.nets.blocks.feed_forward import swiglu
from tritonkern.nets.blocks.mamba import Mamba
from tritonkern.nets.decoder import Block, Decoder, layer
from tritonkern.nets.reader import Reader


def _mixer(block: Reader) -> Block:
    if not block.hparams.count("attention.head_count_kv", least=0):
        return Mamba(block)
    # Granite's converter uses this key as the switch for rope.
    has_rope = block.hparams.flag("rope.scaling.finetuned", True)
    return Attention(block, read_rope(block, interleaved=True) if has_rope else None)


def build(reader: Reader, blocks: Iterable[Reader]) -> Decoder:
    layers = []
    for block in blocks:
        layers += [layer(block, "attn_norm", _mixer(block)), layer(block, "ffn_norm", swiglu(block))]
    return Decoder(
        reader,
        layers,
        embedding_scale=reader.hparams.number("embedding_scale", 1.0),
        branch_scale=reader.hparams.number("residual_scale", 1.0),
        logit_scale=1 / reader.hparams.number("logit_scale", 1.0),
    )
