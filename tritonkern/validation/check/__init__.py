"""`tritonkern check`: a device's results against the references."""
