"""Facts about the machine, read in the same way for every runtime."""

import os
import platform
import re
import resource
import shutil
import subprocess
from pathlib import Path
from typing import Any

from bench.protocol import ROOT

DRM = Path("/sys/class/drm")
RECORDED = ("TRITON", "TORCH", "PYTORCH_", "HIP", "ROC", "HSA_", "CUDA_", "CUBLAS", "OMP_", "MKL_", "LD_")


def _ask(*command: str) -> str | None:
    """What a tool prints, or None where it is absent or fails."""
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()


def _ask_nvidia(field: str) -> list[str]:
    return (_ask("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits") or "").split()


def describe() -> dict[str, Any]:
    """An amdgpu that came with the kernel has the kernel's version."""
    git, kernel = ("git", "--no-optional-locks", "-C", str(ROOT)), f"Linux {platform.release()}"
    amdgpu = [f"amdgpu {path.read_text().strip()}" for path in Path("/sys/module").glob("amdgpu/version")]
    return {
        "cpu": next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), platform.machine()),
        "driver": ", ".join([kernel, *amdgpu, *(f"NVIDIA {version}" for version in _ask_nvidia("driver_version")[:1])]),
        "python": platform.python_version(),
        "commit": _ask(*git, "rev-parse", "HEAD"),
        "modified": bool(_ask(*git, "status", "--porcelain", "--untracked-files=no")),
        "variables": {name: value for name, value in sorted(os.environ.items()) if name.startswith(RECORDED)},
    }


def used_device_bytes() -> int | None:
    """What all programs hold on all GPUs, by the drivers' count. An APU's shared memory (GTT) is included."""
    files = [path for pool in ("vram", "gtt") for path in DRM.glob(f"renderD*/device/mem_info_{pool}_used")]
    used = [int(path.read_text()) for path in files]
    used += [int(mebibytes) << 20 for mebibytes in _ask_nvidia("memory.used") if mebibytes.isdigit()]
    return sum(used) if used else None


def peak_host_bytes() -> int:
    """The largest resident size of this process, or of a child that has ended."""
    return max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) << 10
