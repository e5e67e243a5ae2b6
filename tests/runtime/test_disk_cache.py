"""A compiled kernel must be found again by the next process."""

import os

import torch

from tests.processes import run_without_interpreter
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.validation.cases import TINY
from tritonkern.validation.check.op_checks import all_cases


def test_a_kernel_s_key_does_not_depend_on_the_kernels_used_before_it():
    """The interpreter's kernels have no key, so this runs the file's last lines in new processes."""
    forwards, backwards = (run_without_interpreter(__file__, STEP=step) for step in ("1", "-1"))
    assert "matmul_kernel" in forwards.stdout, forwards.stderr
    assert forwards.stdout == backwards.stdout


if __name__ == "__main__":
    cases = list(all_cases(torch.device("meta"), TINY, False))[:: int(os.environ["STEP"])]
    kernels = [launch.kernel for case in cases for launch in case.launches(KNOWN_DEVICES["gfx90a"])]
    print(sorted({(kernel.__name__, kernel.cache_key) for kernel in kernels}))
