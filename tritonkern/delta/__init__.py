"""The gated delta rule: a chunked scan for prefill (prepare.py and scan.py), and a decode step (step.py)."""

from tritonkern.delta.ops import delta_record, delta_scan, delta_step

__all__ = ["delta_record", "delta_scan", "delta_step"]
