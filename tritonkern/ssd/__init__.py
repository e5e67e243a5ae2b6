"""Mamba-2's state-space recurrence: a chunked scan for prompts, and a step for decoding."""

from tritonkern.ssd.ops import ssd_record, ssd_scan, ssd_step

__all__ = ["ssd_record", "ssd_scan", "ssd_step"]
