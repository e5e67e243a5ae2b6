"""Nemotron-H: each block is Mamba, attention or a feed-forward. There is no rope, although files carry its keys."""

from collections.abc import Callable, Iterable

from tritonkern.nets.blocks.attention import Attention
from tritonkern.nets.blocks.feed_forward import FeedForward
from tritonkern.nets.blocks.mamba import Mamba
from tritonkern.nets.decoder import Block, Decoder, layer
from tritonkern.nets.reader import Reader


def _dense(block: Reader) -> Block:
    return FeedForward(block, block.hparams.count("feed_forward_length"), "relu2")


def build(reader: Reader, blocks: Iterable[Reader], feed_forward: Callable[[Reader], Block] = _dense) -> Decoder:
    def mixer(block: Reader) -> Block:
        if block.hparams.count("feed_forward_length", least=0):
            return feed_forward(block)
        return Attention(block, None) if block.hparams.count("attention.head_count_kv", least=0) else Mamba(block)

    return Decoder(reader, (layer(block, "attn_norm", mixer(block)) for block in blocks))
