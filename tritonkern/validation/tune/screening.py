"""Compiles candidate kernels in worker processes, since an odd tile can crash or stall the compiler."""

from tritonkern.runtime.compiler_pool import CompilerPool
from tritonkern.runtime.compiling import Variant, compile_launch, job_of, variant
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import Launch
from tritonkern.validation.inspect.machine_code import spilled_registers


class Screen:
    """Remembers which variants are usable: they compile within `seconds`, fit the LDS, and on AMD spill nothing."""

    def __init__(self, props: DeviceProps, seconds: float = 30) -> None:
        self.props, self.seconds = props, seconds
        self._usable: dict[Variant, bool] = {}
        self._pool = CompilerPool()

    def usable(self, candidates: list[list[Launch]]) -> list[bool]:
        """For each candidate, whether all its launches are. The usable ones are then in Triton's disk cache."""
        keyed = [{variant(launch, self.props): launch for launch in launches} for launches in candidates]
        new = {key: launch for each in keyed for key, launch in each.items() if key not in self._usable}
        jobs = {key: job_of(launch, self.props) for key, launch in new.items()}
        for key, compiled in self._pool.compile(jobs, self.seconds):
            self._usable[key] = compiled and self._fits(new[key])
        return [all(self._usable[key] for key in each) for each in keyed]

    def _fits(self, launch: Launch) -> bool:
        kernel = compile_launch(launch, self.props)  # from the disk cache
        spills = self.props.backend == "hip" and spilled_registers(kernel) > 0
        return not spills and kernel.metadata.shared <= self.props.lds_bytes
