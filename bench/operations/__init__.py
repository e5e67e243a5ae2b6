"""The benchmark behind bench/ops.py."""
