"""Triton kernels that run GGUF hybrid models on AMD GPUs."""
