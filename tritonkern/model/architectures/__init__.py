"""One short file for each architecture. Its `build` makes the network from a reader and the readers of its blocks."""

from collections.abc import Callable, Iterable

from tritonkern.model.architectures import granitehybrid, llama, mamba2, nemotron_h, nemotron_h_moe
from tritonkern.model.network import Network
from tritonkern.model.reader import Reader

ARCHITECTURES: dict[str, Callable[[Reader, Iterable[Reader]], Network]] = {
    "granitehybrid": granitehybrid.build,
    "llama": llama.build,
    "mamba2": mamba2.build,
    "nemotron_h": nemotron_h.build,
    "nemotron_h_moe": nemotron_h_moe.build,
}
