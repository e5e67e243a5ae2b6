"""Other libraries' functions, with their arguments, on tritonkern's kernels. None of the libraries is imported here."""
