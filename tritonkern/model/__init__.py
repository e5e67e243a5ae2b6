"""Models: their files, tokenizers, architectures and generation."""
