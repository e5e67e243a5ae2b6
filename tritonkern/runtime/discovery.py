"""Chooses the device, says why an AMD GPU cannot be used, and measures how much memory is free."""

import logging
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tritonkern.runtime.device import device_props
from tritonkern.runtime.errors import DeviceError

# Where /sys, /proc and /dev are.
ROOT = Path("/")
AMD_VENDOR = 0x1002
GPU_CLASSES = (0x03, 0x12)  # PCI's display controllers and accelerators
APU_ARCHITECTURES = ("gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx115")
VISIBILITY_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
INSTALL_GUIDE = "https://pytorch.org/get-started/locally/"
USE_CPU = 'or ask for the CPU with device="cpu" (--device cpu)'


def choose_device(device: torch.device | str | int | None = None) -> torch.device:
    """The device asked for, or with None the largest GPU. None gives the CPU only where there is no AMD GPU."""
    wanted = None if device is None else _parse(device)
    if wanted is not None and wanted.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if cause := _why_amd_gpu_is_unusable():
            raise DeviceError(f"{cause}, {USE_CPU}")
        if wanted is not None:
            raise DeviceError(f"there is no {wanted}: torch {torch.__version__} finds no GPU; add one, {USE_CPU}")
        return torch.device("cpu")

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if wanted is None:
        # A Ryzen's small integrated GPU is often listed beside the discrete GPU.
        wanted = max(gpus, key=lambda gpu: device_props(gpu).num_cus)
    elif wanted.index is None:
        wanted = gpus[torch.cuda.current_device()]
    elif wanted not in gpus:
        raise DeviceError(f"there is no {wanted}: torch sees {', '.join(map(str, gpus))}")
    if torch.version.hip:
        _check_linux(wanted)
        _check_build(wanted)
    return wanted


def choose_devices(device: Any = None) -> list[torch.device]:
    """`choose_device` for one device, or for each of a list."""
    if not isinstance(device, list | tuple):
        return [choose_device(device)]
    if not device:
        raise ValueError("device is an empty list; expected at least one device, or None")
    return [choose_device(_parse(each)) for each in device]


def wider_choices(best: torch.device) -> Iterator[list[torch.device]]:
    """For a model that `best` cannot hold: all the GPUs, and then fewer, without those that have the least free memory.

    An integrated GPU is left out, and so is one that torch has no code for.
    """
    gpus = []
    for index in range(torch.cuda.device_count() if best.type == "cuda" else 0):
        with suppress(DeviceError, torch.OutOfMemoryError):
            if (gpu := torch.device("cuda", index)) == best or not _is_apu(gpu):
                gpus.append(choose_device(gpu))
    while gpus and gpus != [best]:
        yield list(gpus)
        gpus.remove(min(gpus, key=free_bytes))


def free_bytes(device: torch.device) -> int:
    """What tensors on `device` can still take, counting the blocks that torch has cached."""
    if device.type != "cuda":
        return min(_host_free_bytes(), _container_free_bytes())
    free, total = torch.cuda.mem_get_info(device)
    if _uses_host_memory(device):
        # HIP's figure knows nothing of other programs, which draw on the same memory. It can even pass HIP's total.
        limit = min(total, _pool_bytes(device, "gtt_total") or total)
        free = max(0, min(free, _host_free_bytes(), limit - _pool_bytes(device, "gtt_used")))
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def memory_advice(device: torch.device) -> str:
    """How to get more memory on `device`, to end an error message."""
    if device.type != "cuda" or not _is_apu(device):
        return (
            f"close other programs that use the {'GPU' if device.type == 'cuda' else 'memory'}, or use a smaller quant"
        )
    # The operating system keeps an eighth. TTM counts pages of 4 KiB.
    host = _fields("proc/meminfo")["MemTotal:"] << 10
    gib = (host + _pool_bytes(device, "vram_total")) * 7 // 8 >> 30
    if _uses_host_memory(device) and min(host, torch.cuda.mem_get_info(device)[1]) >> 30 >= gib:
        return "close other programs, since this GPU shares their memory, or use a smaller quant"
    return (
        f"to give this GPU {gib} GiB of shared memory (GTT), set the BIOS's UMA frame buffer to its minimum and boot "
        f"with ttm.pages_limit={gib << 18} (amdttm.pages_limit with AMD's DKMS driver), or use a smaller quant"
    )


def _parse(device: object) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a string, an index or a torch.device, not {type(device).__name__}")
    with suppress(RuntimeError):
        parsed = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
        if parsed.type in ("cpu", "cuda"):
            return parsed
    raise ValueError(f'device is {device!r}; expected "cpu", "cuda" or "cuda:N" (torch calls AMD GPUs cuda too)')


def _check_linux(gpu: torch.device) -> None:
    """Without KFD's `cwsr_size`, ROCm has to guess gfx1151's register count, and can abort at the first tensor.

    The field came with the fix, so it shows backports too. Some older pairs of Linux and ROCm work, so this only warns.
    """
    lacking = {_architecture(node.get("gfx_target_version", 0)) for node in _gpu_nodes() if "cwsr_size" not in node}
    if device_props(gpu).arch == "gfx1151" and "gfx1151" in lacking:
        _warn_of_linux()


@cache
def _warn_of_linux() -> None:
    """Once in a process."""
    logging.getLogger("tritonkern").warning(
        "Linux %s lacks amdgpu's fixes for Strix Halo (gfx1151), so ROCm may abort or hang: boot Linux 6.18.4 or "
        "newer, or on Ubuntu 24.04 the HWE kernel from 6.17.0-19 or the OEM kernel from 6.14.0-1018",
        platform.release(),
    )


def _check_build(gpu: torch.device) -> None:
    arch, built = device_props(gpu).arch, [name.split(":")[0] for name in torch.cuda.get_arch_list()]
    fix = f"install a ROCm build for {arch} ({INSTALL_GUIDE}), {USE_CPU}"
    # The list comes first because a launch without code can crash the process. Generic targets cover many GPUs.
    if built and arch not in built and not any(name.endswith(("generic", "spirv")) for name in built):
        raise DeviceError(f"torch {torch.__version__} has no code for {arch}, only for {' '.join(built)}: {fix}")
    # AMD's own builds list every architecture, but keep the code for each in a package of its own.
    try:
        torch.ones(1, device=gpu)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"torch {torch.__version__} cannot run a kernel on {arch} ({cause}): {fix}") from error


def _why_amd_gpu_is_unusable() -> str | None:
    """The cause and its fix, for a torch that finds no GPU. None if the machine has no AMD GPU."""
    nodes = _gpu_nodes()
    if not nodes and not any(map(_is_amd_gpu, ROOT.glob("sys/bus/pci/devices/*"))):
        return None
    names = sorted({_architecture(node["gfx_target_version"]) for node in nodes if node.get("gfx_target_version")})
    present = f"an AMD GPU ({', '.join(names)}) is present" if names else "an AMD GPU is present"

    if not torch.version.hip:
        build = f"torch {torch.__version__} is a {'CUDA' if torch.version.cuda else 'CPU'} build"
        return f"{present}, but {build}: `pip uninstall torch triton` and install a ROCm build ({INSTALL_GUIDE})"
    if not (ROOT / "sys/class/kfd").exists():
        return f"{present}, but its driver is not loaded: run `sudo modprobe amdgpu`"
    for name in ("dev/kfd", *(f"dev/dri/renderD{node.get('drm_render_minor', 128)}" for node in nodes)):
        if not (ROOT / name).exists():
            return f"{present}, but /{name} is missing: start the container with `--device /dev/kfd --device /dev/dri`"
        if not os.access(ROOT / name, os.R_OK | os.W_OK):
            fix = "run `sudo usermod -aG render,video $USER` and log in again"
            return f"{present}, but you have no permission to use /{name}: {fix}"
    for name in VISIBILITY_VARIABLES:
        if name in os.environ:
            return f"{present}, but {name}={os.environ[name]!r} may hide it: unset that variable"
    return (
        f"{present}, but ROCm {torch.version.hip} in torch {torch.__version__} does not find it: "
        f"check that `rocminfo` lists it and install a build that supports it ({INSTALL_GUIDE})"
    )


def _gpu_nodes() -> list[dict[str, int]]:
    """KFD is the kernel's compute driver. It lists CPUs too, with no SIMDs."""
    listed = map(_fields, sorted(ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties")))
    return [node for node in listed if node.get("simd_count")]


def _is_amd_gpu(pci_device: Path) -> bool:
    return _number(pci_device / "vendor") == AMD_VENDOR and _number(pci_device / "class") >> 16 in GPU_CLASSES


def _architecture(version: int) -> str:
    """90010 is gfx90a, and 110501 is gfx1151."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


def _is_apu(gpu: torch.device) -> bool:
    integrated = torch.cuda.get_device_properties(gpu).is_integrated
    return bool(torch.version.hip and (integrated or device_props(gpu).arch.startswith(APU_ARCHITECTURES)))


def _uses_host_memory(gpu: torch.device) -> bool:
    """An APU allocates from one pool, never both: the BIOS's carve-out, or host memory (GTT).

    Linux takes GTT if it is the larger. Older releases took it always, which shows in HIP's total.
    """
    if not _is_apu(gpu):
        return False
    total, gtt, vram = torch.cuda.mem_get_info(gpu)[1], _pool_bytes(gpu, "gtt_total"), _pool_bytes(gpu, "vram_total")
    return gtt > vram or abs(total - gtt) <= abs(total - vram)


def _pool_bytes(gpu: torch.device, name: str) -> int:
    properties: Any = torch.cuda.get_device_properties(gpu)  # torch's stubs lack the PCI fields
    address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    return _number(ROOT / "sys/bus/pci/devices" / address / f"mem_info_{name}")


def _host_free_bytes() -> int:
    """The page cache counts as free, and so do the pages that the GPU driver keeps for reuse."""
    kib = _fields("proc/meminfo")
    return (kib["MemAvailable:"] + kib.get("GPUReclaim:", 0)) << 10


def _container_free_bytes() -> int:
    group = ROOT / "sys/fs/cgroup"
    limit, used = _number(group / "memory.max") or 1 << 62, _fields(group / "memory.stat")
    return max(0, limit - used.get("anon", 0) - used.get("shmem", 0))


def _number(path: Path) -> int:
    """0 for a file that is absent or holds no number."""
    with suppress(OSError, ValueError):
        return int(path.read_text(), 0)
    return 0


def _fields(path: Path | str) -> dict[str, int]:
    """Lines of a name and a number. KFD refuses to describe a GPU that a container was not given."""
    with suppress(OSError):
        return {row[0]: int(row[1]) for row in map(str.split, (ROOT / path).read_text().splitlines())}
    return {}
