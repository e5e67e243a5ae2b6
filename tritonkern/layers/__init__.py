"""The small fused kernels between matmuls: the causal convolution, norms, activations and MoE routing."""
