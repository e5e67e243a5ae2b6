"""The interpreter compiles nothing, so each test runs one of this file's functions in a new process."""

import os
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language import target_info
from triton.runtime import driver

from tests.processes import run_without_interpreter
from tests.runtime.fake_gpu import Driver
from tritonkern.attention.rope import rope_and_store
from tritonkern.ref.attention import KVPages, PagedBatch
from tritonkern.runtime.compiler_pool import CompilerPool, worker_limit
from tritonkern.runtime.compiling import compile_all, compile_launch, job_of
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.internals import is_in_disk_cache
from tritonkern.runtime.launch import Launch, recording

PROPS = KNOWN_DEVICES["gfx90a"]


def run(function, cache):
    done = run_without_interpreter(__file__, FUNCTION=function.__name__, TRITON_CACHE_DIR=str(cache))
    assert done.returncode == 0, done.stderr
    return done


def compile_three_variants():
    """Prints how many workers were started, and how many variants this process had to compile itself."""
    events, hits = [], []
    sys.addaudithook(
        lambda event, arguments: events.append((event, str(arguments))) if event[:3] in ("os.", "sub") else 0
    )
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    with recording(PROPS) as launches:
        for heads in (1, 2, 4):
            x, index = torch.empty(1, heads, heads, 32, device="meta"), torch.empty(1, dtype=torch.int64, device="meta")
            batch = PagedBatch(index[None].int(), index, index)
            rope_and_store(x, x, x, KVPages.empty(1, heads, 16, 32, x), batch, None)
    driver.set_active(Driver(PROPS))
    stock = target_info.current_target
    kernels = list(compile_all(launches, PROPS))
    assert target_info.current_target is stock and not {"os.fork", "os.putenv"} & {event for event, _ in events}
    assert [kernel.hash for kernel in kernels] == [compile_launch(each, PROPS).hash for each in launches]
    assert len({kernel.hash for kernel in kernels}) == 3
    print(sum(event == "subprocess.Popen" and "compiler_pool" in text for event, text in events), hits.count(False))


@pytest.mark.skipif(worker_limit() == 1, reason="one core gets no workers")
def test_workers_start_only_for_what_the_disk_cache_lacks(tmp_path):
    assert run(compile_three_variants, tmp_path).stdout == f"{min(worker_limit(), 3)} 0\n"
    assert run(compile_three_variants, tmp_path).stdout == "0 0\n"


@triton.constexpr_function
def misbehave(how):
    import os as system  # Triton refuses a global that is no Triton function

    for stream in 1, 2:
        system.write(stream, b"the whole module")
    if how == "crash":
        system.kill(system.getpid(), 9)
    while how == "stall":
        pass
    assert how != "raise"
    return 1


@triton.jit
def troubled(out, HOW: tl.constexpr):
    tl.store(out, misbehave(HOW))


def troubled_launch(kernel, how):
    return Launch(kernel, (1,), (torch.empty(1, device="meta"),), {"HOW": how, "enable_fp_fusion": True})


def survive_the_compiler():
    from tests.runtime import test_compiling as importable

    jobs = {how: job_of(troubled_launch(importable.troubled, how), PROPS) for how in ("crash", "raise", "well")}
    with CompilerPool() as pool:
        assert dict(pool.compile(jobs)) == {"crash": False, "raise": False, "well": True}
        assert [is_in_disk_cache(job) for job in jobs.values()] == [False, False, True]
        stalling = job_of(troubled_launch(importable.troubled, "stall"), PROPS)
        assert dict(pool.compile({"stall": stalling}, seconds=0.1)) == {"stall": False}
        with pytest.raises(OSError, match=r"did not start.*troubled"):  # a worker never imports this script
            list(pool.compile({"main": job_of(troubled_launch(troubled, "well"), PROPS)}))
    with pytest.raises(ChildProcessError):  # no worker is left
        os.waitpid(-1, os.WNOHANG)


def test_the_pool_survives_a_compiler_that_crashes_raises_or_stalls_and_prints_nothing(tmp_path):
    done = run(survive_the_compiler, tmp_path)
    assert (done.stdout, done.stderr) == ("", "")


def compile_with_no_python_to_start():
    sys.executable = "/no/such/python"
    compile_three_variants()


@pytest.mark.skipif(worker_limit() == 1, reason="one core gets no workers")
def test_a_process_that_cannot_start_workers_compiles_by_itself(tmp_path):
    done = run(compile_with_no_python_to_start, tmp_path)
    assert done.stdout == "1 3\n" and "compiling on one core" in done.stderr


if __name__ == "__main__":
    globals()[os.environ["FUNCTION"]]()
