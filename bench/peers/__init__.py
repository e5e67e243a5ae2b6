"""Other runtimes and kernels to time beside ours. Each is found by import, or by a path that the user gives."""
