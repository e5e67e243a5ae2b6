import torch
from triton.runtime import driver

from tests.processes import run_without_interpreter
from tests.runtime.fake_gpu import Driver
from tritonkern.attention.rope import rope_and_store
from tritonkern.runtime import compiling
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.launch import recording


def test_workers_are_forked_only_for_what_the_disk_cache_lacks(tmp_path):
    """The interpreter compiles nothing, so this runs the file's last lines in new processes."""
    for expected in ("3 [2]", "3 []"):
        done = run_without_interpreter(__file__, TRITON_CACHE_DIR=str(tmp_path))
        assert done.stdout.strip() == expected, done.stderr


if __name__ == "__main__":
    props, forked, precompile = KNOWN_DEVICES["gfx90a"], [], compiling.precompile
    compiling.precompile = lambda launches, props: forked.append(len(launches)) or precompile(launches, props)
    with recording(props) as launches:
        for heads in (1, 2, 4):
            x, index = torch.empty(1, heads, heads, 32, device="meta"), torch.empty(1, dtype=torch.int64, device="meta")
            rope_and_store(x, x, x, x, x, index, index, None)
    driver.set_active(Driver(props))
    kernels = list(compiling.compile_all(launches, props))
    assert [kernel.hash for kernel in kernels] == [compiling.compile_launch(each, props).hash for each in launches]
    print(len({kernel.hash for kernel in kernels}), forked)
