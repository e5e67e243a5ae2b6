"""The gated delta rule: a chunked scan for prompts, and a step for decoding."""

from tritonkern.delta.ops import delta_record, delta_scan, delta_step

__all__ = ["delta_record", "delta_scan", "delta_step"]
