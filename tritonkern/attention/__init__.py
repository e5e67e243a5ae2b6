"""Causal attention over a KV cache, and RoPE fused with the write to that cache.

ops.py has `attention` and its launcher, kernels.py its kernels, and tiles.py and nvidia.py their tile rules.
"""
