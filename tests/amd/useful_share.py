"""The useful share of the kernels that a prompt spends its time in: python -m tests.amd.useful_share

It is the matrix cycles that the arithmetic needs, over all the matrix, vector and LDS cycles that were executed.
Padding and repeated products count against it. It ignores overlap, bank conflicts and waits, so it ranks code and
predicts no time.
"""

import argparse
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
from tabulate import tabulate

import tritonkern as tk
from tests.amd.device import Device
from tests.amd.emulator.assembly import TARGETS
from tritonkern.attention.ops import attention
from tritonkern.ref.attention import KVPages, PagedBatch
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.synthetic.weights import random_blocks
from tritonkern.validation.inspect.machine_code import RATES, matrix_cycles

# A SIMD's part of the 128 bytes that LDS moves in a cycle.
LDS_BYTES = {"gfx90a": 32, "gfx1151": 64}
KINDS = ("matrix", "vector", "LDS")


def _lds_bytes(opcode: str) -> int:
    """Of one lane. A narrow access takes as long as a word."""
    return max(int(re.findall(r"_[biuf](\d+)", opcode)[0]) // 8, 4) * (2 if "2addr" in opcode else 1)


def executed_cycles(device: Device) -> Counter[str]:
    arch, cycles = device.props.arch, Counter[str]()
    for run in device.runs:
        for instruction, count in zip(run.program.kernel.instructions, run.outcome.visits.tolist(), strict=True):
            if each := matrix_cycles(instruction.text, RATES[arch]):
                cycles["matrix"] += count * each
            elif instruction.name.startswith("v_"):
                cycles["vector"] += count * RATES[arch].vector_cycles
            elif instruction.name.startswith("ds_"):
                cycles["LDS"] += count * _lds_bytes(instruction.name) * device.props.warp_size // LDS_BYTES[arch]
    return cycles


def measure(arch: str, products: int, call: Callable[[], object]) -> dict[str, float]:
    """The useful share of a call that needs so many multiply-adds, and the cycles of each kind for a needed one."""
    with Device(KNOWN_DEVICES[arch], races=False).active() as device:
        call()
    cycles, needed = executed_cycles(device), products / RATES[arch].macs[16]
    return {"useful share": needed / cycles.total()} | {kind: cycles[kind] / needed for kind in KINDS}


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape).bfloat16()


def q4(*shape: int) -> tk.QuantWeight:
    return tk.QuantWeight.from_blocks(random_blocks("Q4_K", shape), "Q4_K")


def cases() -> Iterator[tuple[str, int, Callable[[], object]]]:
    """A name, the multiply-adds that it needs, and the call. The scans are counted at chunks of 64."""
    yield "dense Q4_K, 512 tokens", 512 * 512 * 4096, partial(tk.matmul, normal(512, 4096), q4(512, 4096))
    for each in 16, 64:
        ids = torch.rand(each * 8, 16).argsort(1)[:, :2].int()
        call = partial(tk.moe_matmul, normal(each * 8, 2048), q4(16, 512, 2048), ids)
        yield f"MoE Q4_K, {each} tokens an expert", each * 16 * 512 * 2048, call
    for size in 128, 256:
        cache = KVPages(normal(17, 1, 128, size), normal(17, 1, 8, size, 16))
        batch = PagedBatch(torch.arange(17).int()[None], *map(torch.tensor, ([0], [2048], [0, 64])))
        call = partial(attention, normal(1, 64, 8, size), cache, batch, size**-0.5)
        yield f"attention, heads of {size}, after 2,048 keys", 64 * 8 * 2080 * size * 2, call
    x, bc, rate = normal(1, 256, 16, 64), normal(1, 256, 1, 128) / 8, torch.rand(1, 256, 16) / 10
    needed = 256 * (16 * 64 * (2 * 128 + 32) + 128 * 32)
    yield "ssd_scan", needed, partial(tk.ssd_scan, x, rate, -torch.rand(16), bc, bc)
    key, rate = normal(1, 256, 2, 128) / 12, rate[..., :4]
    needed = 256 * (4 * 128 * (3 * 128 + 2 * 32) + 2 * 2 * 128 * 32)
    yield "delta_scan", needed, partial(tk.delta_scan, key, key, normal(1, 256, 4, 128), -rate, rate)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.amd.useful_share", description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--name", default="", metavar="TEXT", help="only the cases whose name has this text")
    options, rows = parser.parse_args(), []
    for arch in options.cards:
        torch.manual_seed(0)
        rows += [{"case": name, "card": arch} | measure(arch, *rest) for name, *rest in cases() if options.name in name]
    if not rows:
        parser.error(f"no case has {options.name!r} in its name")
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
    print(f"\nCounted in the emulator, on code from Triton {triton.__version__}. Nothing was timed.")


if __name__ == "__main__":
    main()
