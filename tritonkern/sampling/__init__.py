"""Choosing tokens on the device: sampling, and the acceptance of speculative drafts. Start at verify.py."""

from tritonkern.sampling.settings import Sampling
from tritonkern.sampling.verify import verify_drafts

__all__ = ["Sampling", "verify_drafts"]
