"""Instructions that move values between lanes."""

import numpy as np

from tests.amd.emulator.arrays import Array
from tests.amd.emulator.assembly import Instruction
from tests.amd.emulator.errors import UnsupportedError
from tests.amd.emulator.waves import Reader, Step, Waves, Writer, reader, writer

NAMES = (
    "v_readfirstlane_b32", "v_readlane_b32", "v_writelane_b32", "v_permlane16_b32", "v_permlanex16_b32",
    "ds_bpermute_b32", "ds_swizzle_b32",
)  # fmt: skip


def _dpp_sources(instruction: Instruction, width: int) -> Array:
    """The lane that each lane reads, or -1."""
    lane = np.arange(width)
    row, place = lane & ~15, lane & 15
    patterns = {
        "quad_perm": lambda _: lane & ~3 | np.array(instruction.bits("quad_perm"))[lane & 3],
        "row_shr": lambda n: np.where(place >= int(n), lane - int(n), -1),
        "row_shl": lambda n: np.where(place + int(n) < 16, lane + int(n), -1),
        "row_ror": lambda n: row | place - int(n) & 15,
        "row_xmask": lambda n: lane ^ int(n),
        "row_share": lambda n: row | int(n),
        "row_newbcast": lambda n: row | int(n),
        "row_mirror": lambda _: lane ^ 15,
        "row_half_mirror": lambda _: lane ^ 7,
        "row_bcast": lambda n: row - 1 if n == "15" else np.where(lane >= 32, 31, -1),
    }
    for name, pattern in patterns.items():
        if value := instruction.get(name):
            return pattern(value)  # type: ignore[no-any-return, no-untyped-call]
    raise UnsupportedError("this DPP pattern")


def with_dpp(instruction: Instruction, width: int, read: Reader, write: Writer) -> tuple[Reader, Writer]:
    """A lane whose source is missing or inactive reads 0 with bound_ctrl, and otherwise is not written."""
    sources, lane, zeroes = _dpp_sources(instruction, width), np.arange(width), bool(instruction.get("bound_ctrl"))
    enabled = instruction.number("row_mask") >> lane // 16 & instruction.number("bank_mask") >> lane // 4 % 4 & 1 == 1

    def valid(waves: Waves) -> Array:
        return sources >= 0 if waves.mask is True else (sources >= 0) & waves.mask[:, sources]

    def write_enabled(waves: Waves, value: Array) -> None:
        mask = waves.mask
        waves.mask = mask & enabled & (zeroes | valid(waves))
        write(waves, value)
        waves.mask = mask

    return lambda waves: np.where(valid(waves), read(waves)[:, sources], 0), write_enabled


def _fetch(waves: Waves, values: Array, sources: Array, from_inactive: bool = False) -> Array:
    values = values if from_inactive else np.where(waves.mask, values, 0)
    return np.take_along_axis(values, np.broadcast_to(sources, (waves.count, sources.shape[1])), 1)


def _swizzle(instruction: Instruction, lane: Array) -> Array:
    kind, *numbers = instruction.get("offset").removeprefix("swizzle(").rstrip(")").split(",")
    if kind == "SWAP":
        return lane ^ int(numbers[0])
    if kind == "REVERSE":
        return lane ^ int(numbers[0]) - 1
    if kind == "BROADCAST":
        return lane & -int(numbers[0]) | int(numbers[1])
    raise UnsupportedError("this swizzle")


def decode(instruction: Instruction, width: int) -> Step:
    name, (target, *sources), lane = instruction.name, instruction.operands, np.arange(width, dtype=np.uint32)[None]
    write, (a, *rest) = writer(target, "u"), [reader(each, "u") for each in sources]
    if name == "v_readfirstlane_b32":
        return lambda w: write(w, _fetch(w, a(w), np.broadcast_to(w.mask, w.shape).argmax(1)[:, None], True))
    if name == "v_readlane_b32":
        return lambda w: write(w, _fetch(w, a(w), rest[0](w) % width, True))
    if name == "v_writelane_b32":
        return lambda w: np.copyto(w.v[target.first], a(w), where=(lane == rest[0](w) % width) & w.on)
    if name == "ds_bpermute_b32":
        offset = instruction.number("offset")
        return lambda w: write(w, _fetch(w, rest[0](w), (a(w) + offset) // 4 % width))
    if name == "ds_swizzle_b32":
        pattern = _swizzle(instruction, lane.astype(np.int64))
        return lambda w: write(w, _fetch(w, a(w), pattern))
    if not instruction.bits("op_sel")[0]:
        raise UnsupportedError("v_permlane that does not fetch inactive lanes")
    row = (lane ^ 16 * ("x16" in name)) & 48

    def permute(w: Waves) -> None:
        picks = np.where(lane & 8, rest[1](w), rest[0](w)) >> 4 * (lane & 7) & 15
        write(w, _fetch(w, a(w), row | picks, True))

    return permute
