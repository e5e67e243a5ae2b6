"""Parses the text of one kernel: its instructions, its descriptor and the layout of its arguments."""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from tests.amd.emulator.errors import UnsupportedError

TARGETS = ("gfx90a", "gfx1151")
VCC, NULL, EXEC, SCALARS = 106, 125, 126, 128
ACCUMULATORS = 256  # where a0 lies in the vector file
_NAMED = {
    "vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (124, 1),
    "exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1),
}  # fmt: skip
_REGISTER = re.compile(r"([vsa])(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
_SUFFIX = re.compile(r"(_e32|_e64|_sdwa|_dpp)+$")
# gfx11 renamed much of gfx9. The emulator uses the newer names.
_RENAMED = [
    (r"^ds_read", "ds_load"), (r"^ds_write", "ds_store"), (r"^(ds_load|ds_store)2st64", r"\1_2addr_stride64"),
    (r"^(ds_load|ds_store)2", r"\1_2addr"), (r"_dwordx(\d+)$", lambda m: f"_b{32 * int(m[1])}"), (r"_dword$", "_b32"),
    (r"_load_ubyte", "_load_u8"), (r"_load_sbyte", "_load_i8"), (r"_load_ushort", "_load_u16"),
    (r"_load_sshort", "_load_i16"), (r"_byte(?=$|_d16)", "_b8"), (r"_short(?=$|_d16)", "_b16"),
    (r"^s_(and|or)n([12])", lambda m: f"s_{m[1]}_not{int(m[2]) - 1}"),
    (r"^v_(add|sub|subrev)_([ui]32|[ui]16)$", r"v_\1_nc_\2"),
    (r"^v_addc_co", "v_add_co_ci"), (r"^v_subb(rev)?_co", r"v_sub\1_co_ci"), (r"^v_ffbh_u32", "v_clz_i32_u32"),
    (r"^v_ffbl_b32", "v_ctz_i32_b32"), (r"^v_ffbh_i32", "v_cls_i32"), (r"^s_flbit_i32_b", "s_clz_i32_u"),
    (r"^s_flbit_i32$", "s_cls_i32"), (r"^s_ff1_", "s_ctz_"), (r"^v_accvgpr_\w+", "v_mov_b32"), (r"^v_dual_", "v_"),
    (r"(_atomic_[a-z]+)$", r"\1_32"), (r"(_atomic_[a-z]+)_x2$", r"\1_64"), (r"_s(min|max)_(?=32|64)", r"_\1_i"),
    (r"_u?(min|max|add|sub)_(?=32|64)", r"_\1_u"), (r"(_atomic_[a-z]+_)(?=32|64)", r"\1b"),
]  # fmt: skip


class Operand(NamedTuple):
    """`kind` is "v", "s", "constant", "none" (off or null) or "word" (a label). `span` counts registers."""

    kind: str
    first: int = 0
    span: int = 1
    value: int | float | str = 0
    half: int | None = None
    negated: bool = False
    absolute: bool = False
    extended: bool = False


@dataclass
class Instruction:
    """`partner` is the other half of a dual-issue pair. `source` is the line of Triton that it came from."""

    name: str
    operands: list[Operand]
    modifiers: dict[str, str]
    text: str
    source: str = ""
    partner: "Instruction | None" = None
    _asked: set[str] = field(default_factory=set)

    def get(self, key: str, default: str = "") -> str:
        self._asked.add(key)
        return self.modifiers.get(key, default)

    def number(self, key: str, default: int = 0) -> int:
        return int(self.get(key, str(default)), 0)

    def bits(self, key: str, default: int = 0) -> list[int]:
        given = [int(each) for each in re.findall(r"\d+", self.get(key))]
        return given + [default] * (4 - len(given))

    def ignored(self) -> set[str]:
        """Modifiers that no decoder asked for. Running without them could be silently wrong."""
        return self.modifiers.keys() - self._asked

    def __str__(self) -> str:
        return f"`{self.text}` ({self.source})"


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str


class Kernel(NamedTuple):
    """`descriptor` holds the .amdhsa_ directives, without that prefix."""

    name: str
    arch: str
    instructions: list[Instruction]
    labels: dict[str, int]
    descriptor: dict[str, int]
    arguments: list[Argument]
    vector_registers: int

    @property
    def lanes(self) -> int:
        return 32 if self.descriptor.get("wavefront_size32") else 64


@cache
def _operand(text: str) -> Operand:
    for pattern, flag in (r"neg\((.*)\)|-([^\d].*)", "negated"), (r"abs\((.*)\)|\|(.*)\|", "absolute"):
        if match := re.fullmatch(pattern, text):
            return _operand(match[1] or match[2])._replace(**{flag: True})  # type: ignore[arg-type]
    if match := re.fullmatch(r"sext\((.*)\)", text):
        return _operand(match[1])._replace(extended=True)
    if text in _NAMED:
        return Operand("s", *_NAMED[text])
    if text in ("off", "null"):
        return Operand("none")
    if match := _REGISTER.fullmatch(text):
        file, one, low, high, half = match.groups()
        first, count = int(one or low), 1 if one else int(high) - int(low) + 1
        first += ACCUMULATORS * (file == "a")
        return Operand("s" if file == "s" else "v", first, count, half="lh".index(half) if half else None)
    if re.fullmatch(r"-?(\d+|0x[\da-f]+)", text):
        return Operand("constant", value=int(text, 0))
    if re.fullmatch(r"-?\d+\.\d+", text):
        return Operand("constant", value=float(text))
    return Operand("word", value=text)


@cache
def _opcode(name: str) -> str:
    name = _SUFFIX.sub("", name)
    for old, new in _RENAMED:
        name = re.sub(old, new, name)  # type: ignore[call-overload]
    return name


def _instruction(text: str, source: str) -> Instruction:
    name, _, rest = text.partition(" ")
    *leading, last = rest.split(", ")
    last, *words = last.split() or [""]
    modifiers = {key: value or "1" for key, _, value in (word.partition(":") for word in words)}
    return Instruction(_opcode(name), [_operand(each) for each in (*leading, last) if each], modifiers, text, source)


def parse(text: str) -> Kernel:
    code, _, trailer = text.partition(".amdhsa_kernel ")
    instructions: list[Instruction] = []
    labels, source = {}, ""
    for whole in code.splitlines():
        line, _, comment = (part.strip() for part in whole.partition(";"))
        if line.startswith(".loc"):
            source = (comment.split() or [""])[0].rpartition("/")[2]
        elif line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            first, *second = (_instruction(half, source) for half in line.split(" :: "))
            first.partner = second[0] if second else None
            instructions.append(first)
    target = re.search(r'\.amdgcn_target ".*-(gfx\w+)', code)
    if not target or target[1] not in TARGETS:
        raise UnsupportedError(f"the target must be one of {', '.join(TARGETS)}")
    descriptor = {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", trailer)}
    fields = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", trailer)
    arguments = [Argument(int(offset), int(size), kind) for offset, size, kind in fields]
    every = (each for step in instructions for each in (step, step.partner) if each)
    used = max((op.first + op.span for step in every for op in step.operands if op.kind == "v"), default=1)
    return Kernel(trailer.split()[0], target[1], instructions, labels, descriptor, arguments, used)
