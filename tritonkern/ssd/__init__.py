"""Mamba-2's state-space duality (SSD) layer: a chunked scan for prefill (scan.py), and a decode step (step.py)."""

from tritonkern.ssd.ops import ssd_record, ssd_scan, ssd_step

__all__ = ["ssd_record", "ssd_scan", "ssd_step"]
