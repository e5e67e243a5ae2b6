"""The record of a GPU that tile choices read."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    """`units` counts compute units (multiprocessors); `shared_bytes` is the LDS that one program may use."""

    backend: str
    arch: str
    wave: int
    units: int
    shared_bytes: int

    @property
    def family(self) -> str:
        """Which matrix instructions the card has: "cdna" (MFMA), "rdna" (WMMA), "hopper" (wgmma) or "other"."""
        if self.arch == "sm_90":
            return "hopper"
        if self.arch.startswith(("gfx908", "gfx90a", "gfx94", "gfx95")):
            return "cdna"
        return "rdna" if self.arch.startswith(("gfx11", "gfx120")) else "other"


# The cards that kernels can be compiled for when none is present. HIP counts RDNA's compute units in pairs.
CARDS = {
    card.arch: card
    for card in (
        Card("hip", "gfx90a", 64, 104, 64 << 10),
        Card("hip", "gfx942", 64, 304, 64 << 10),
        Card("hip", "gfx1100", 32, 48, 64 << 10),
        Card("hip", "gfx1151", 32, 20, 64 << 10),
        Card("hip", "gfx1201", 32, 32, 64 << 10),
        Card("cuda", "sm_90", 32, 132, 227 << 10),
    )
}
# An odd number of units makes small problems split unevenly, as large ones do on a GPU.
INTERPRETER = Card("cpu", "interpreter", 32, 3, 64 << 10)


@cache
def describe(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card("hip", gpu.gcnArchName.split(":")[0], gpu.warp_size, gpu.multi_processor_count, 64 << 10)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
    return Card("cuda", f"sm_{gpu.major}{gpu.minor}", 32, gpu.multi_processor_count, shared_bytes)
