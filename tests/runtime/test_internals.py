"""With a release of torch or Triton that was not tested, everything runs through their public APIs."""

import pytest
import torch
import triton

if __name__ == "__main__":
    # Later releases, in which private names are gone. Triton's own modules have already imported them.
    torch.__version__, triton.__version__ = type(torch.__version__)("2.99.0"), "3.99.0"
    del triton._C.libtriton.native_specialize_impl, triton.runtime.cache.get_cache_key
    del torch._C._is_tracing

from triton.runtime import JITFunction

import tritonkern
from tests.processes import run_without_interpreter
from tests.runtime.fake_gpu import FakeGpu
from tests.runtime.op_cases import CASES
from tests.runtime.test_launch_cache import arguments, example
from tritonkern.runtime import internals
from tritonkern.runtime.compiling import compile_launch, load_ahead, variant
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.errors import UnsupportedError
from tritonkern.runtime.lang.common import INTERPRETED
from tritonkern.runtime.launch import Launch, redirecting
from tritonkern.runtime.registry import runs_kernels, using_references
from tritonkern.runtime.trees import tree_leaves, tree_map

CPU = torch.device("cpu")


@pytest.mark.parametrize("version", ["2.11", "2.11.0", "2.11.1+cpu", "2.11.0+rocm7.2.0.lw.git7e1940d4", "2.11.0.post1"])
def test_builds_of_a_tested_release(version):
    assert internals.is_tested(version, ["2.11"])


@pytest.mark.parametrize("version", ["2.1.1", "2.110.0", "2.12.0", "2.11.0.dev20260101+rocm7.2", "2.11.0a0+git1", ""])
def test_other_releases_and_nightly_builds(version):
    assert not internals.is_tested(version, ["2.11"])


def check_torch_helpers():
    targets = [torch.ones(2), torch.ones(3)]
    internals.foreach_copy(targets, [torch.full((2,), 2.0), torch.full((3,), 3.0)])
    assert [each.tolist() for each in targets] == [[2, 2], [3, 3, 3]]
    internals.foreach_zero(targets)
    assert not any(each.any() for each in targets)

    (matmul, keywords), seen = CASES["matmul"](CPU), []
    with using_references():
        with internals.watching_ops(lambda name, arguments, run: seen.append(name) or run()):
            result = matmul(**keywords)
        assert seen.count("tritonkern::matmul") == 1 and torch.equal(result, matmul(**keywords))


def test_the_helpers_for_torch():
    check_torch_helpers()


def test_later_releases_that_have_renamed_their_private_apis():
    """The versions are read at import, so this runs the file's last lines in a new process."""
    done = run_without_interpreter(__file__, TRITON_INTERPRET="off")
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not internals.USES_TRITON_INTERNALS, reason="compares with Triton's private binder")
@pytest.mark.parametrize("arch", ["sm_90", "gfx90a"])
@pytest.mark.parametrize("unspecialised", [[], ["first", "second"]])
def test_the_public_path_tells_apart_all_variants_that_triton_does(monkeypatch, arch, unspecialised):
    kernel, props = JITFunction(example, do_not_specialize=unspecialised), KNOWN_DEVICES[arch]
    launches = [Launch(kernel, (1,), (each, count, None), {"SIZE": 4}) for each in arguments() for count in (1, 5, 16)]
    private = [variant(launch, props) for launch in launches]
    monkeypatch.setattr(internals, "USES_TRITON_INTERNALS", False)
    public = [variant(launch, props) for launch in launches]
    assert len(set(zip(public, private, strict=True))) == len(set(public)) < len(launches) / 2


@pytest.mark.skipif(not INTERPRETED, reason="needs the interpreter")
def test_the_interpreter_is_left_as_it_was():
    from triton.runtime.interpreter import interpreter_builder

    matmul, keywords = CASES["matmul"](CPU)
    matmul(**keywords)
    assert interpreter_builder.binary_op.__module__ == "triton.runtime.interpreter"


def test_a_renamed_interpreter_is_left_alone(monkeypatch):
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    monkeypatch.delattr(interpreter, "interpreter_builder")
    with internals.boolean_comparisons():
        assert "binary_op" not in vars(builder)


@pytest.mark.skipif(not INTERPRETED, reason="needs the interpreter")
def test_using_references_ends_with_its_block():
    with using_references():
        assert not runs_kernels(CPU) and runs_kernels(torch.device("cuda"))
    assert runs_kernels(CPU)


def test_trees_keep_their_containers():
    tree = [Launch(1, (2,), (), {"a": 3})]
    doubled = tree_map(lambda leaf: 2 * leaf, tree)
    assert doubled == [(2, (4,), (), {"a": 6})] and type(doubled[0]) is Launch
    assert tree_leaves(tree) == [1, 2, 3] and tree_leaves(tree, lambda node: isinstance(node, Launch)) == tree


if __name__ == "__main__":
    assert not internals.USES_TORCH_INTERNALS and not internals.USES_TRITON_INTERNALS
    assert all(getattr(tritonkern, name) for name in tritonkern.__all__)
    check_torch_helpers()
    props = KNOWN_DEVICES["gfx90a"]
    gpu = FakeGpu(props, pytest.MonkeyPatch())
    for build in CASES.values():
        function, keywords = build(CPU)
        function(**keywords)
        with redirecting(props, (launches := []).append):
            function(**keywords)
        load_ahead(launches, props)
        compiled, started = gpu.compiled, len(gpu.started)
        for each in launches:
            internals.run_kernel(each.kernel, props, each.grid, each.args, each.options)
        assert launches and (gpu.compiled, len(gpu.started)) == (compiled, started + len(launches))
    with pytest.raises(UnsupportedError, match=r"not this build of 3\.99\.0"):
        compile_launch(launches[0], props)
