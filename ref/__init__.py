"""One plain PyTorch definition of every op. Nothing here imports kernel code.

A reference has its op's signature and computes in float64 when given float64, else in float32.
"""
