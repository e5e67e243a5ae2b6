"""Nemotron 3: Nemotron-H whose feed-forward blocks are sigmoid-routed experts."""

from collections.abc import Iterable

from tritonkern.model.architectures import nemotron_h
from tritonkern.model.blocks.attention import Attention
from tritonkern.model.blocks.feed_forward import Mixture
from tritonkern.model.network import Layer, Network, layer
from tritonkern.model.reader import Reader


def _experts(block: Reader) -> Mixture:
    settings = block.settings
    size = settings.count("expert_feed_forward_length")
    return Mixture(block, size, "relu2", "sigmoid", renormalise=settings.flag("expert_weights_norm", False))


def build(reader: Reader, blocks: Iterable[Reader]) -> Network:
    return nemotron_h.build(reader, blocks, _experts)


def head_layers(block: Reader) -> list[Layer]:
    return [layer(block, "attn_norm", Attention(block, None)), layer(block, "post_attention_norm", _experts(block))]
