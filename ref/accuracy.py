"""How far a result may be from its float64 reference. One table serves tests, benchmarks and every device."""

import torch
from torch import Tensor

TOLERANCES = {
    "matmul": {torch.float32: 1e-3, torch.float16: 1e-3, torch.bfloat16: 6e-3},
    "matmul_q8_1": {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 1e-2},
    # Two products in a row, the first of them squared or gated.
    "moe_block": {torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 6e-3},
    "scan": {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 6e-3},
    "elementwise": {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3},
    # A norm and a whole block, by the type that its ops pass to each other.
    "block": {torch.float32: 1e-3, torch.bfloat16: 2e-2},
}
# The most that q8_0 can lose: half of a step of 1/127 of the largest value, in each of 32.
Q8_0_ERROR = 32**0.5 / 254


def relative_error(out: Tensor, expected: Tensor, per_row: bool = False) -> float:
    """|out - expected| / |expected| in the L2 norm, over everything or for the worst row. NaN counts as infinite."""
    if out.shape != expected.shape:
        raise ValueError(f"the result has shape {list(out.shape)}; expected {list(expected.shape)}")
    if out.numel() == 0:
        return 0.0
    expected = expected.to(out.device, torch.float64)
    dim = -1 if per_row else None
    gap = torch.linalg.vector_norm(out.double() - expected, dim=dim)
    errors = torch.where(gap == 0, 0, gap / torch.linalg.vector_norm(expected, dim=dim))
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()
