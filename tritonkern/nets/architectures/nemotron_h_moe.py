"""Nemotron 3: Nemotron-H whose feed-forward blocks are sigmoid-routed experts."""

from collections.abc import Iterable

from tritonkern.nets.architectures import nemotron_h
from tritonkern.nets.blocks.attention import Attention
from tritonkern.nets.blocks.feed_forward import Mixture
from tritonkern.nets.decoder import Decoder, Layer, layer
from tritonkern.nets.reader import Reader


def _experts(block: Reader) -> Mixture:
    hparams = block.hparams
    size = hparams.count("expert_feed_forward_length")
    return Mixture(block, size, "relu2", "sigmoid", renormalise=hparams.flag("expert_weights_norm", False))


def build(reader: Reader, blocks: Iterable[Reader]) -> Decoder:
    return nemotron_h.build(reader, blocks, _experts)


def head_layers(block: Reader) -> list[Layer]:
    return [layer(block, "attn_norm", Attention(block, None)), layer(block, "post_attention_norm", _experts(block))]
