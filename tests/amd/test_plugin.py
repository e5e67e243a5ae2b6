from types import SimpleNamespace

import pytest

from tests.amd.plugin import Emulation
from tests.kernels import kernels_of_the_package


@pytest.mark.parametrize("left_out", [[], ["sum_partials"]])
def test_a_sample_that_leaves_out_a_kernel_fails(left_out):
    options = SimpleNamespace(markexpr="sample", keyword="", deselect=None, collectonly=False)
    config = SimpleNamespace(option=options, args_source=pytest.Config.ArgsSource.TESTPATHS)
    emulation, session = Emulation("gfx90a"), SimpleNamespace(config=config, exitstatus=pytest.ExitCode.OK)
    emulation.pytest_runtest_logreport(SimpleNamespace(launches=set(kernels_of_the_package()) - set(left_out)))
    emulation.pytest_sessionfinish(session)
    assert (emulation.left_out, bool(session.exitstatus)) == (left_out, bool(left_out))
