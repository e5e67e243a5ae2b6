"""What `pytest --emulate ARCH` adds: every test runs on the emulated card, and any finding fails it."""

import gc
from collections import Counter

import pytest
import triton

from tests.amd.device import SPILL, Device
from tests.kernels import kernels_of_the_package
from tritonkern.runtime.device import KNOWN_DEVICES

# The folders of tests/ that run when no path is given.
KERNEL_TESTS = ("amd", "attention", "delta", "layers", "mmq", "quant", "recurrent", "sampling", "ssd")


class Emulation:
    def __init__(self, arch):
        self.device, self.launches, self.seconds = Device(KNOWN_DEVICES[arch]), Counter(), Counter()
        self.left_out = []

    def pytest_sessionstart(self):
        gc.set_threshold(200_000)  # decoding makes so many closures that collecting took most of its time

    def pytest_report_header(self):
        return f"emulating {self.device.props.arch}, with Triton {triton.__version__}"

    def pytest_ignore_collect(self, collection_path, config):
        is_default = config.args_source is pytest.Config.ArgsSource.TESTPATHS
        if is_default and collection_path.parent == config.rootpath / "tests":
            return collection_path.name not in KERNEL_TESTS or None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        with self.device.active():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        result = yield
        may_spill = any(self.device.props.arch in mark.args for mark in item.iter_markers("may_spill"))
        if findings := [each for each in self.device.findings() if not (may_spill and SPILL in each)]:
            pytest.fail("\n".join(findings[:8]), pytrace=False)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call):
        """The report carries the counts, since the test may have run in another process."""
        report = yield
        if call.when == "teardown":
            report.launches = dict(Counter(run.kernel for run in self.device.runs))
            report.seconds = dict(self.device.seconds)
            self.device.runs.clear()
            self.device.seconds.clear()
        return report

    def pytest_runtest_logreport(self, report):
        self.launches.update(getattr(report, "launches", {}))
        self.seconds.update(getattr(report, "seconds", {}))

    def pytest_sessionfinish(self, session):
        """The whole run and the sample must each launch every kernel."""
        config, options = session.config, session.config.option
        is_narrowed = options.keyword or options.deselect or options.collectonly or getattr(options, "lf", False)
        is_whole = config.args_source is pytest.Config.ArgsSource.TESTPATHS and options.markexpr in ("", "sample")
        if is_whole and not is_narrowed and not hasattr(config, "workerinput") and not session.exitstatus:
            self.left_out = sorted(set(kernels_of_the_package()) - set(self.launches))
            if self.left_out:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        times = ", ".join(f"{seconds:.0f} s {stage}" for stage, seconds in self.seconds.items())
        terminalreporter.write_line(
            f"Emulated {self.launches.total()} launches of {len(self.launches)} kernels: {times}"
        )
        if self.left_out:
            terminalreporter.write_line(f"FAILED: no test launched {', '.join(self.left_out)}", red=True)
