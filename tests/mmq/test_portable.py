"""With TRITONKERN_PORTABLE, an H100 runs matmuls as an AMD GPU must."""

import pytest
import torch

import tritonkern as tk
from tritonkern.mmq.kernel import matmul_kernel, stream_k_matmul_kernel
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.launch import recording
from tritonkern.synthetic.weights import random_blocks

pytestmark = pytest.mark.parametrize("portable", [False, True])


def launches_on_h100(tokens, portable):
    w = tk.QuantWeight.from_blocks(random_blocks("Q4_K", (4096, 4096), "meta"), "Q4_K")
    with recording(KNOWN_DEVICES["sm_90"]._replace(portable=portable)) as launches:
        tk.matmul(torch.empty(tokens, 4096, dtype=torch.bfloat16, device="meta"), w)
    return launches


@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_decoding_has_no_dependent_launch_and_no_prefetch(tokens, portable):
    launches = launches_on_h100(tokens, portable)
    assert {launch.options.get("launch_pdl", False) for launch in launches} == {not portable}
    assert [launch.options["TILE"].PREFETCH for launch in launches if launch.kernel is matmul_kernel] == [not portable]


def test_a_long_prefill_runs_the_fused_kernel_and_not_the_vendor_s_gemm(portable):
    kernels = {launch.kernel for launch in launches_on_h100(2048, portable)}
    assert bool(kernels & {matmul_kernel, stream_k_matmul_kernel}) == portable
