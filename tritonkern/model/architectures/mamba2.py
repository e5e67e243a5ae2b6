"""Mamba-2: nothing but Mamba blocks."""

from collections.abc import Iterable

from tritonkern.model.blocks.mamba import Mamba
from tritonkern.model.network import Network, layer
from tritonkern.model.reader import Reader


def build(reader: Reader, blocks: Iterable[Reader]) -> Network:
    return Network(reader, (layer(block, "attn_norm", Mamba(block)) for block in blocks))
