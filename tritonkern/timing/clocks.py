"""Wall-clock timing of work that runs on a device."""

import time
from collections.abc import Callable

import torch

from tritonkern.runtime.capture import wait_for


def seconds(action: Callable[[], object], device: torch.device) -> float:
    """From an idle device until everything that `action` queued is done, so the host's time counts too."""
    wait_for(device)
    began = time.perf_counter()
    action()
    wait_for(device)
    return time.perf_counter() - began
