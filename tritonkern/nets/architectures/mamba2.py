"""Mamba-2: nothing but Mamba blocks."""

from collections.abc import Iterable

from tritonkern.nets.blocks.mamba import Mamba
from tritonkern.nets.decoder import Decoder, layer
from tritonkern.nets.reader import Reader


def build(reader: Reader, blocks: Iterable[Reader]) -> Decoder:
    return Decoder(reader, (layer(block, "attn_norm", Mamba(block)) for block in blocks))
