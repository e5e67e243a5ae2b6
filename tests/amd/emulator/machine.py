"""Decodes a kernel and runs it over a grid.

A batch of workgroups runs as one set of arrays. The waves with the lowest program counter go first, so waves that
part at a branch meet again. A barrier opens when no wave of the batch can run.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from tests.amd.emulator import lanes, matrix, scalar, transfers, vector
from tests.amd.emulator.arrays import Array
from tests.amd.emulator.assembly import EXEC, VCC, Instruction, Kernel, parse
from tests.amd.emulator.errors import FaultError, Findings, UnsupportedError
from tests.amd.emulator.memory import GlobalMemory, Region, SharedMemory
from tests.amd.emulator.waitcnt import check_waits
from tests.amd.emulator.waves import Step, Waves

BATCH_LANES = 8192
MOST_STEPS = 20_000_000  # of one batch, before it counts as hung
_ENDED = 1 << 30
_WITHOUT_EFFECT = (
    "s_nop", "v_nop", "s_waitcnt", "s_delay_alu", "s_clause", "s_sendmsg", "s_setprio", "s_set_inst_prefetch",
    "buffer_gl0_inv", "buffer_wbl2", "buffer_invl2",
)  # fmt: skip
_CONDITIONS: dict[str, Callable[[Waves], Array]] = {
    "s_branch": lambda waves: np.ones(waves.count, np.bool_),
    "s_cbranch_scc0": lambda waves: ~waves.scc[:, 0],
    "s_cbranch_scc1": lambda waves: waves.scc[:, 0],
    "s_cbranch_vccz": lambda waves: ~waves.lanes_of(VCC).any(1),
    "s_cbranch_vccnz": lambda waves: waves.lanes_of(VCC).any(1),
    "s_cbranch_execz": lambda waves: ~waves.lanes_of(EXEC).any(1),
    "s_cbranch_execnz": lambda waves: waves.lanes_of(EXEC).any(1),
}
_CLASSES = {
    "no effect": _WITHOUT_EFFECT, "control": (*_CONDITIONS, "s_barrier", "s_endpgm"), "matrix": ("v_mfma", "v_wmma"),
    "atomic": ("global_atomic", "buffer_atomic"), "transfer": ("ds_", "global_", "buffer_", "scratch_", "s_load"),
    "scalar": ("s_",), "vector": ("v_",),
}  # fmt: skip
# The descriptor's fields that the emulator takes for granted, where they are present.
_ASSUMED = {
    "float_round_mode_32": 0, "float_round_mode_16_64": 0, "float_denorm_mode_32": 3, "float_denorm_mode_16_64": 3,
    "fp16_overflow": 0, "uses_dynamic_stack": 0, "system_sgpr_workgroup_info": 0,
}  # fmt: skip


class Outcome(NamedTuple):
    """`visits` counts the waves that ran each instruction."""

    findings: Findings
    visits: Array


@cache
def _class_of(opcode: str) -> str:
    return next((name for name, starts in _CLASSES.items() if opcode.startswith(starts)), "unknown")


def _basic_blocks(kernel: Kernel) -> dict[int, range]:
    starts = {place for name, place in kernel.labels.items() if name.startswith(".LBB")}
    starts |= {index + 1 for index, each in enumerate(kernel.instructions) if _class_of(each.name) == "control"}
    return {start: range(start, stop) for start, stop in pairwise(sorted(starts | {0, len(kernel.instructions)}))}


class Program:
    """A decoded kernel, whose waits have been checked."""

    def __init__(self, text: str) -> None:
        self.kernel = kernel = parse(text)
        if unusual := [key for key, value in _ASSUMED.items() if kernel.descriptor.get(key, value) != value]:
            raise UnsupportedError(f"{kernel.name} sets {', '.join(unusual)}")
        self._blocks = _basic_blocks(kernel)
        self._overtaking, steps, refused = check_waits(kernel, self._blocks), [], {}
        for index, instruction in enumerate(kernel.instructions):
            try:
                steps.append(self._decode(instruction, index not in self._overtaking))
            except UnsupportedError as error:
                refused[instruction.name] = f"{error} in {instruction}"
        if refused:
            raise UnsupportedError(f"{kernel.name}: {'; '.join(refused.values())}")
        self._steps = {start: [*filter(None, steps[start : block.stop])] for start, block in self._blocks.items()}

    def _decode(self, instruction: Instruction, releases: bool) -> Step | None:
        kind = _class_of(instruction.name)
        if kind in ("no effect", "control"):
            return None
        if instruction.name in lanes.NAMES:
            step = lanes.decode(instruction, self.kernel.lanes)
        elif kind == "vector":
            step = vector.decode(instruction, self.kernel)
        elif kind == "scalar":
            step = scalar.decode(instruction)
        elif kind == "matrix":
            step = matrix.decode(instruction)
        elif kind == "atomic":
            step = transfers.atomic(instruction, self.kernel, releases)
        else:
            step = transfers.decode(instruction, self.kernel)
        if instruction.ignored():
            raise UnsupportedError(f"the modifiers {sorted(instruction.ignored())}")
        return step

    def _run(self, waves: Waves, visits: Array) -> None:
        counters, waiting, left = np.zeros(waves.count, np.int64), np.zeros(waves.count, np.bool_), MOST_STEPS
        while (start := counters.min(where=~waiting, initial=_ENDED)) < _ENDED or waiting.any():
            if start == _ENDED:
                waves.lds.barrier()
                waves.memory.barrier(self._overtaking.isdisjoint((counters[waiting] - 1).tolist()))
                waiting[:] = False
                continue
            on, stop = (counters == start) & ~waiting, self._blocks[start].stop
            count = np.count_nonzero(on)
            waves.on = True if count == waves.count else on[:, None]
            waves.refresh()
            for step in self._steps[start]:
                step(waves)
            visits[start:stop] += count
            last, counters[on] = self.kernel.instructions[stop - 1], stop
            if last.name in _CONDITIONS:
                counters[on & _CONDITIONS[last.name](waves)] = self.kernel.labels[str(last.operands[0].value)]
            elif last.name == "s_barrier":
                waiting |= on
            elif last.name == "s_endpgm":
                counters[on] = _ENDED
            if (left := left - (stop - start)) < 0:
                raise FaultError(f"{self.kernel.name} seems to hang near {last}")
        waves.lds.barrier()

    def _kernargs(self, values: Sequence[bytes], grid: tuple[int, ...], threads: int, lds: int) -> Array:
        hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": lds}
        for axis, count, size in zip("xyz", grid, (threads, 1, 1), strict=True):
            hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
            hidden |= {f"hidden_remainder_{axis}": 0, f"hidden_global_offset_{axis}": 0}
        explicit = [each.size for each in self.kernel.arguments if not each.kind.startswith("hidden")]
        if explicit != list(map(len, values)):
            raise ValueError(f"the arguments have {list(map(len, values))} bytes; expected {explicit}")
        segment, given = bytearray(self.kernel.descriptor["kernarg_size"] + 64), iter(values)  # loads are widened
        for offset, size, kind in self.kernel.arguments:
            is_hidden = kind.startswith("hidden")
            segment[offset : offset + size] = hidden.get(kind, 0).to_bytes(size, "little") if is_hidden else next(given)
        return np.frombuffer(segment, np.uint8)

    def _prepare(self, waves: Waves, kernargs: int, grid: tuple[int, ...], group_waves: int) -> None:
        """Preloaded arguments stay unset, because the code starts with a prologue that loads them itself."""
        descriptor, wave = self.kernel.descriptor, waves.first + np.arange(waves.count)
        before = {"private_segment_buffer": 4, "dispatch_ptr": 2, "queue_ptr": 2}
        first = sum(size * descriptor.get(f"user_sgpr_{name}", 0) for name, size in before.items())
        waves.s[:, first : first + 2] = kernargs & 0xFFFFFFFF, kernargs >> 32
        ids = zip("xyz", np.unravel_index(wave // group_waves, grid, order="F"), strict=True)
        wanted = [values for axis, values in ids if descriptor[f"system_sgpr_workgroup_id_{axis}"]]
        if descriptor.get("user_sgpr_private_segment_buffer"):
            waves.s[:, :2] = 0, transfers.SWIZZLED
        if descriptor.get("system_sgpr_private_segment_wavefront_offset"):
            wanted.append(np.zeros_like(wave))
        for register, values in enumerate(wanted, descriptor["user_sgpr_count"]):
            waves.s[:, register] = values
        waves.v[0] = (wave % group_waves * waves.lanes)[:, None] + np.arange(waves.lanes)

    def launch(
        self, grid: Sequence[int], group_waves: int, lds: int, arguments: Sequence[Region | bytes], races: bool = True
    ) -> Outcome:
        """`lds` is the dynamic LDS of a workgroup, in bytes."""
        sizes, threads, findings = (*grid, 1, 1)[:3], group_waves * self.kernel.lanes, Findings()
        memory, visits = GlobalMemory(group_waves, findings, races), np.zeros(len(self.kernel.instructions), np.int64)
        values = [memory.add(each).to_bytes(8, "little") if isinstance(each, Region) else each for each in arguments]
        segment = self._kernargs(values, sizes, threads, lds)
        kernargs = memory.add(Region("the arguments", segment, 0, len(segment)))
        lds, batch = lds + self.kernel.descriptor["group_segment_fixed_size"], max(BATCH_LANES // threads, 1)
        if lds > 64 << 10 or threads > 1024:
            raise FaultError(f"{self.kernel.name} asks for {lds} bytes of LDS and {threads} threads")
        with np.errstate(all="ignore"):
            for first in range(0, prod(sizes), batch):
                groups = min(batch, prod(sizes) - first)
                shared = SharedMemory(groups, lds, group_waves, findings, races)
                waves = Waves(self.kernel, groups * group_waves, first * group_waves, memory, shared)
                self._prepare(waves, kernargs, sizes, group_waves)
                self._run(waves, visits)
        memory.finish()
        return Outcome(findings, visits)
