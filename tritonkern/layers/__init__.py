"""The small fused kernels between matmuls: conv, norms, activations, rope, routing and attention."""
