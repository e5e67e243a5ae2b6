"""What batch invariance needs of Triton on an H100, checked in the compiled code."""

import re

import pytest
import torch

import tritonkern as tk
from tests.processes import run_without_interpreter
from tritonkern.runtime.compiling import compile_launch, distinct
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.launch import recording
from tritonkern.synthetic.weights import random_blocks


@pytest.mark.launches_nothing
def test_every_sliced_tile_fits_and_sums_over_k_in_one_order(tmp_path):
    """Nothing compiles under the interpreter, so this runs the file's last lines in a new process."""
    variables = {"TRITON_STORE_BINARY_ONLY": "0", "TRITON_CACHE_DIR": str(tmp_path)}  # the test reads the IR
    done = run_without_interpreter(__file__, **variables)
    assert done.returncode == 0, done.stderr


def sliced_launches(props):
    def meta(*shape, dtype=torch.float16):
        return torch.empty(shape, dtype=dtype, device="meta")

    with recording(props) as launches:
        for kind in "Q4_K", "Q8_0", "F32":
            for shape in (512, 4096), (1024, 4096), (2048, 4096), (64, 4096, 768), (64, 1024, 768):
                w = tk.QuantWeight.from_blocks(random_blocks(kind, shape, "meta"), kind)
                for tokens in 1, 8, 64:
                    if len(shape) == 2:
                        tk.matmul(meta(tokens, 4096), w)
                    else:
                        tk.moe_matmul(meta(tokens, 768), w, meta(tokens, 8, dtype=torch.int32))
    return [
        launch for launch in distinct(launches, props) if "TILE" in launch.options and launch.options["TILE"].SLICED_K
    ]


if __name__ == "__main__":
    hopper = KNOWN_DEVICES["sm_90"]
    kernels = [compile_launch(launch, hopper) for launch in sliced_launches(hopper)]
    assert {width for kernel in kernels for width in re.findall(r"kWidth = (\d)", kernel.asm["ttgir"])} == {"4"}
    assert max(kernel.metadata.shared for kernel in kernels) <= hopper.lds_bytes
