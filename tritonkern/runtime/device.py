"""The properties of a GPU that tile choices read."""

from functools import cache
from typing import NamedTuple

import torch

from tritonkern.runtime.settings import switched_on


class DeviceProps(NamedTuple):
    """`num_cus` counts compute units (SMs on NVIDIA), and `lds_bytes` is the LDS (shared memory) of one program.

    With `portable`, an NVIDIA GPU does without what AMD's lack here: dependent launch and the vendor's GEMM.
    """

    backend: str
    arch: str
    warp_size: int
    num_cus: int
    lds_bytes: int
    portable: bool = False

    @property
    def family(self) -> str:
        """Which matrix instructions the GPU has: "cdna" (MFMA), "rdna" (WMMA), "hopper" (wgmma) or "other"."""
        if self.arch == "sm_90":
            return "hopper"
        if self.arch.startswith(("gfx908", "gfx90a", "gfx94", "gfx95")):
            return "cdna"
        return "rdna" if self.arch.startswith(("gfx11", "gfx120")) else "other"

    @property
    def uses_pdl(self) -> bool:
        """Whether kernels start by programmatic dependent launch, before the previous one has ended."""
        return self.family == "hopper" and not self.portable

    @property
    def uses_vendor_gemm(self) -> bool:
        """Whether a long prefill may dequantize a matrix to bf16 and multiply it in torch's BLAS."""
        return self.family == "hopper" and not self.portable


# The devices that kernels can be compiled for when none is present. HIP counts RDNA's CUs in pairs (WGPs).
KNOWN_DEVICES = {
    props.arch: props
    for props in (
        DeviceProps("hip", "gfx90a", 64, 104, 64 << 10),
        DeviceProps("hip", "gfx942", 64, 304, 64 << 10),
        DeviceProps("hip", "gfx1100", 32, 48, 64 << 10),
        DeviceProps("hip", "gfx1151", 32, 20, 64 << 10),
        DeviceProps("hip", "gfx1201", 32, 32, 64 << 10),
        DeviceProps("cuda", "sm_90", 32, 132, 227 << 10),
    )
}
# An odd number of CUs makes small problems split unevenly, as large ones do on a GPU.
INTERPRETER = DeviceProps("cpu", "interpreter", 32, 3, 64 << 10)


@cache
def device_props(device: torch.device) -> DeviceProps:
    if device.type != "cuda":
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return DeviceProps("hip", gpu.gcnArchName.split(":")[0], gpu.warp_size, gpu.multi_processor_count, 64 << 10)
    lds_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
    portable = switched_on("TRITONKERN_PORTABLE")
    return DeviceProps("cuda", f"sm_{gpu.major}{gpu.minor}", 32, gpu.multi_processor_count, lds_bytes, portable)
