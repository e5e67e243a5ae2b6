"""`tritonkern tune`: a search for faster matmul tiles."""
