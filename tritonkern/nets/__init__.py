"""The decoder, its blocks, and the architectures that are made of them."""
