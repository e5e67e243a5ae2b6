"""The blocks that architectures are made of. Each reads its own keys and tensors."""
