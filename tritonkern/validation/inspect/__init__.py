"""`tritonkern inspect`: each kernel's compiled code, for a GPU that need not be present."""
