"""Choosing tokens on the device: sampling, and the acceptance of drafts."""

from tritonkern.mtp.sampling import Sampling
from tritonkern.mtp.verify import verify_drafts

__all__ = ["Sampling", "verify_drafts"]
