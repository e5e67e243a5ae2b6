"""Reads a compiled AMD kernel: its registers, and what its main loop issues. The counts are static."""

import math
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

SIMDS = 4  # in a CDNA compute unit, and in a pair of RDNA ones
WEIGHTS_FILE = "reading.py"


class Rates(NamedTuple):
    """Published figures for one card of an architecture. `macs` is the multiply-adds of a SIMD in one cycle."""

    card: str
    macs: dict[int, int]  # by the operands' bits
    vector_cycles: int
    gigahertz: float
    gigabytes_per_second: int
    cu_lds_bytes: int


RATES = {
    "gfx90a": Rates("MI210", {8: 128, 16: 128, 32: 32}, 4, 1.7, 1638, 64 << 10),
    "gfx942": Rates("MI300X", {8: 512, 16: 256, 32: 32}, 4, 2.1, 5300, 64 << 10),
    "gfx1100": Rates("Radeon RX 7900 XTX", {8: 128, 16: 128}, 1, 2.5, 960, 128 << 10),
    "gfx1151": Rates("Radeon 8060S", {8: 128, 16: 128}, 1, 2.9, 256, 128 << 10),
    "gfx1201": Rates("Radeon RX 9070 XT", {8: 512, 16: 256}, 1, 2.97, 640, 128 << 10),
}

_MATRIX = re.compile(r"v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)_?[a-z]+(\d+)")
_LOAD = re.compile(r"(?:global|buffer|flat)_load_(\w+)")
_KINDS = {
    "matrix": _MATRIX,
    "vector": re.compile("v_"),
    "lds": re.compile("ds_"),
    "memory": re.compile("global_|buffer_|flat_|scratch_"),
    "barrier": re.compile("s_barrier(?!_wait)"),
    "scalar": re.compile("s_"),
}


class AsmInstruction(NamedTuple):
    name: str
    source_file: str


class Code(NamedTuple):
    """`spills` counts vector registers, and `waves` those that fit a SIMD. The rest is one iteration of the main loop.

    `loads` counts loads by their bits, and `weight_loads` those that fetch packed weights.
    """

    vgprs: int
    sgprs: int
    spills: int
    scratch_bytes: int
    lds_bytes: int
    waves: float
    instructions: dict[str, int]
    loads: dict[int, int]
    weight_loads: dict[int, int]
    matrix_cycles: int
    vector_cycles: int

    @property
    def matrix_share(self) -> float:
        """It shows how much vector work goes with the matrix work. It is no efficiency: padding counts, and LDS not."""
        return self.matrix_cycles / max(self.matrix_cycles + self.vector_cycles, 1)


def main_loop(assembly: str) -> list[AsmInstruction]:
    """The deepest loop with matrix instructions, or else the longest loop, or else the whole kernel.

    LLVM notes each block's innermost loop in a comment. Depth counts first because a pipelined loop leaves a copy of
    its last iteration in the code around it.
    """
    loops: dict[str | None, list[AsmInstruction]] = defaultdict(list)
    depths: dict[str | None, int] = {None: 0}
    loop, block, source_file = None, None, ""
    for line in assembly.partition(".Lfunc_end")[0].splitlines():
        if start := re.match(r"\.L(BB\w+):|; %bb\.", line):
            loop, block = None, start[1]
        if note := re.search(r"(?:in Loop: Header=(\w+)|This (?:Inner )?Loop Header:) Depth=(\d+)", line):
            loop = note[1] or block
            depths[loop] = int(note[2])
        elif location := re.match(r"\s+\.loc\s[^;]*; ([^:]*)", line):
            source_file = location[1]
        elif instruction := re.match(r"\s+([a-z]\w+)", line):
            loops[loop].append(AsmInstruction(instruction[1], source_file))

    def rank(loop: str | None) -> tuple[int, int, bool, int]:
        matrix_ops = sum(bool(_MATRIX.match(each.name)) for each in loops[loop])
        return depths[loop] if matrix_ops else -1, matrix_ops, loop is not None, len(loops[loop])

    return loops[max(loops, key=rank)]


def _load_widths(instructions: list[AsmInstruction]) -> dict[int, int]:
    def bits(suffix: str) -> int:
        if words := re.search(r"dword(?:x(\d))?", suffix):
            return 32 * int(words[1] or 1)
        return 8 if "byte" in suffix else 16 if "short" in suffix else int(re.findall(r"\d+", suffix)[-1])

    widths = Counter(bits(load[1]) for each in instructions if (load := _LOAD.match(each.name)))
    return dict(sorted(widths.items(), reverse=True))


def matrix_cycles(name: str, rates: Rates) -> int:
    """The issue cycles of a matrix instruction, and 0 for any other."""
    shape = _MATRIX.match(name)
    return math.prod(map(int, shape.groups()[:3])) // rates.macs[int(shape[4])] if shape else 0


def _field(kernel: Any, name: str) -> int:
    return int(re.findall(rf"{re.escape(name)}:\s+(\d+)", kernel.asm["amdgcn"])[0])


def spilled_registers(kernel: Any) -> int:
    return _field(kernel, ".vgpr_spill_count")


def read_code(kernel: Any, arch: str) -> Code:
    """`kernel` is what Triton's compiler returned for `arch`."""
    assembly, rates, lds_bytes = kernel.asm["amdgcn"], RATES[arch], kernel.metadata.shared
    loop = main_loop(assembly)
    kinds = Counter(next((kind for kind, name in _KINDS.items() if name.match(each.name)), None) for each in loop)
    # The assembler's own figure knows the registers, but not the LDS, which is given at launch.
    waves: float = _field(kernel, "; Occupancy")
    if lds_bytes:
        waves = min(waves, rates.cu_lds_bytes // lds_bytes * kernel.metadata.num_warps / SIMDS)
    return Code(
        vgprs=_field(kernel, ".vgpr_count"),
        sgprs=_field(kernel, ".sgpr_count"),
        spills=spilled_registers(kernel),
        scratch_bytes=_field(kernel, ".private_segment_fixed_size"),
        lds_bytes=lds_bytes,
        waves=waves,
        instructions={kind: kinds[kind] for kind in _KINDS},
        loads=_load_widths(loop),
        weight_loads=_load_widths([each for each in loop if each.source_file == WEIGHTS_FILE]),
        matrix_cycles=sum(matrix_cycles(each.name, rates) for each in loop),
        vector_cycles=kinds["vector"] * rates.vector_cycles,
    )
