"""A GPU's temperature and its driver's faults and resets, where the system shows them."""

import re
import subprocess
from contextlib import suppress
from typing import Any

import torch

from tritonkern.runtime import discovery
from tritonkern.runtime.errors import DeviceError

MAX_CELSIUS = 95
# How amdgpu and NVIDIA's driver note a reset or a fault in the kernel's log.
FAULT = re.compile(
    r"GPU reset begin|Starting \S+ ring reset|ring \S+ timeout"
    r"|page fault|IO_PAGE_FAULT|GPU fault detected"
    r"|MES(\(\d+\))? failed to respon|MES might be in unrecoverable state"
    r"|qcm fence wait loop timeout|[Ff]ailed to evict|Queue preemption failed"
    r"|\b[1-9]\d* (new )?uncorrectable hardware errors|uncorrectable hardware error\("
    r"|NVRM: Xid"
)
PCI_ADDRESS = re.compile(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\b")


class TooHotError(DeviceError):
    """The GPU reached the temperature at which work was to stop."""


class Health:
    """Watches one device from now on. `hottest` is the highest reading so far, or None if there is no sensor."""

    def __init__(self, device: torch.device, max_celsius: float = MAX_CELSIUS) -> None:
        self.device, self.max_celsius = device, max_celsius
        self.hottest: float | None = None
        self._address = None
        if device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the PCI fields
            self._address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"
        self._earlier_resets = self._logged_resets()

    def watch(self) -> None:
        """Take a reading, and raise TooHotError at the limit."""
        if (celsius := self._celsius()) is not None:
            self.hottest = max(celsius, self.hottest or celsius)
            if celsius >= self.max_celsius:
                raise TooHotError(
                    f"stopped because {self.device} is at {celsius:.0f} C, and the limit is {self.max_celsius:g}: "
                    "let it cool, or raise --max-temperature"
                )

    def resets(self) -> int | None:
        """How many faults and resets have been logged since watching began, or None if the log cannot be read."""
        logged = self._logged_resets()
        return None if logged is None or self._earlier_resets is None else len(logged - self._earlier_resets)

    def _celsius(self) -> float | None:
        """The hottest sensor. amdgpu has up to three, in thousandths of a degree: edge, junction and memory."""
        readings = []
        if self._address and torch.version.hip:
            for sensor in discovery.ROOT.glob(f"sys/bus/pci/devices/{self._address}.0/hwmon/*/temp*_input"):
                with suppress(OSError, ValueError):
                    readings.append(int(sensor.read_text()) / 1000)
        elif self._address:
            with suppress(Exception):  # NVML is optional, and has error classes of its own
                readings.append(float(torch.cuda.temperature(self.device)))
        return max(readings, default=None)

    def _logged_resets(self) -> set[str] | None:
        if self._address:
            with suppress(OSError, subprocess.SubprocessError):
                log = subprocess.run(["dmesg"], capture_output=True, errors="replace", timeout=10, check=True).stdout
                return {line for line in log.splitlines() if FAULT.search(line) and self._concerns(line)}
        return None

    def _concerns(self, line: str) -> bool:
        """Some of amdgpu's lines name no card. They count for every AMD card."""
        addresses = PCI_ADDRESS.findall(line)
        return self._address in addresses if addresses else bool(torch.version.hip) and "amdgpu" in line
