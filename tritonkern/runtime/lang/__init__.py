"""Triton functions that kernels share: common.py for every GPU, and a file for each vendor's intrinsics."""
