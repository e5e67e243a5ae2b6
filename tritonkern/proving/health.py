"""A GPU's temperature and its driver's resets, where the system shows them."""

import re
import subprocess
from contextlib import suppress
from typing import Any

import torch

from tritonkern.runtime import discovery
from tritonkern.runtime.errors import DeviceError

MAX_CELSIUS = 95
# How amdgpu and NVIDIA's driver note a reset or a fault in the kernel's log.
RESET = re.compile(r"GPU reset begin|Starting \S+ ring reset|NVRM: Xid")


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
        """How many there have been since watching began, or None if the kernel's log cannot be read."""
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
                return {line for line in log.splitlines() if self._address in line and RESET.search(line)}
        return None
