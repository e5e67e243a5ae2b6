"""Causal attention over a KV cache, and RoPE fused with the write to that cache."""
