"""One short file for each architecture. Its `build` makes the decoder from a reader and the readers of its blocks."""

from collections.abc import Callable, Iterable

from tritonkern.nets.architectures import granitehybrid, llama, mamba2, nemotron_h, nemotron_h_moe, qwen3, qwen35
from tritonkern.nets.decoder import Decoder, Layer
from tritonkern.nets.reader import Reader

ARCHITECTURES: dict[str, Callable[[Reader, Iterable[Reader]], Decoder]] = {
    "granitehybrid": granitehybrid.build,
    "llama": llama.build,
    "mamba2": mamba2.build,
    "nemotron_h": nemotron_h.build,
    "nemotron_h_moe": nemotron_h_moe.build,
    "qwen3": qwen3.build,
    "qwen3moe": qwen3.build,
    "qwen35": qwen35.build,
    "qwen35moe": qwen35.build,
}
# The attention and the feed-forward of an MTP block.
HEADS: dict[str, Callable[[Reader], list[Layer]]] = {
    "nemotron_h_moe": nemotron_h_moe.head_layers,
    "qwen35": qwen35.head_layers,
    "qwen35moe": qwen35.head_layers,
}
