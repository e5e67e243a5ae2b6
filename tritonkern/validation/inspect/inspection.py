"""Compiles the kernels for an AMD card as the launchers would call them, and holds the code against its targets."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from tritonkern.cache.states import PAGE_SIZE
from tritonkern.engine.memory import MemoryEstimate
from tritonkern.engine.plan import Drafting, Plan, StagePlan
from tritonkern.engine.warmup import model_launches
from tritonkern.files.model_file import ModelFile
from tritonkern.mmq.kernel import matmul_kernel, stream_k_matmul_kernel
from tritonkern.nets.build import build_decoder
from tritonkern.nets.reader import Reader
from tritonkern.ref.formats import format_of
from tritonkern.runtime.compiling import compile_launch, precompile, variant
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import Launch, ceil_div
from tritonkern.validation.cases import REAL
from tritonkern.validation.check.op_checks import all_cases
from tritonkern.validation.inspect.machine_code import RATES, SIMDS, Code, read_code
from tritonkern.validation.matmul_cases import DECODE, PREFILL

LEAST_MATRIX_SHARE = 0.75
# The formats of 4, 5, 6 and 8 bits. The others are reported, and have no target for speed.
TARGET_FORMATS = ("Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS", "MXFP4", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0")
GEMM_KERNELS = (matmul_kernel, stream_k_matmul_kernel)
SCAN_KERNELS = ("ssd_scan_kernel", "delta_scan_kernel")


class Sample(NamedTuple):
    """`label` says which call made the launch."""

    label: str
    role: str
    launch: Launch

    @property
    def kernel(self) -> str:
        return self.launch.kernel.__name__

    @property
    def format(self) -> str | None:
        return self.launch.options["LAYOUT"].name if "LAYOUT" in self.launch.options else None

    @property
    def name(self) -> str:
        return f"{self.kernel}: {self.label}"


def _role(role_of_op: str, launch: Launch) -> str:
    if role_of_op.endswith("matmul") and launch.kernel not in GEMM_KERNELS:
        return "matmul-support"
    return "step" if "rescan" in launch.kernel.__name__ else role_of_op  # a rescan goes token by token


def op_samples(props: DeviceProps, everything: bool) -> Iterator[Sample]:
    """The launches of every op, at the sizes of Nemotron-3-Super and Qwen3.5-27B."""
    for case in all_cases(torch.device("meta"), REAL, everything):
        for launch in case.launches(props):
            yield Sample(case.label, _role(case.role, launch), launch)


def model_samples(file: ModelFile, props: DeviceProps) -> Iterator[Sample]:
    """What loading `file` would compile for its trunk, on a card with room for anything."""
    reader = Reader(file, torch.device("meta"), torch.bfloat16)
    context = reader.hparams.count("context_length")
    stages = [StagePlan(reader.device, range(0), 1 << 60, MemoryEstimate(scratch=1), 0)]
    plan = Plan(stages, build_decoder(reader), [], Drafting("not inspected"), 1, context, ceil_div(context, PAGE_SIZE))
    for launch in model_launches(plan, props):
        label = file.name
        if launch.kernel in GEMM_KERNELS:
            label += ", tile {0.BLOCK_M}x{0.BLOCK_N}x{0.BLOCK_K}".format(launch.options["TILE"])
        yield Sample(label, "model", launch)


def select(
    samples: Iterable[Sample], props: DeviceProps, names: str, roles: list[str], formats: list[str]
) -> list[Sample]:
    """The first sample of each compiled variant that passes the filters. An empty filter passes everything."""
    firsts: dict[Hashable, Sample] = {}
    for sample in samples:
        if names in sample.name and (not roles or sample.role in roles) and (not formats or sample.format in formats):
            firsts.setdefault(variant(sample.launch, props), sample)
    return list(firsts.values())


def _weight_traffic(sample: Sample, code: Code, props: DeviceProps) -> dict[str, Any]:
    """For a matmul: a SIMD's cycles for each byte of weights, and how many it has while memory delivers a byte."""
    options, rates = sample.launch.options, RATES[props.arch]
    form, weights = format_of(options["LAYOUT"].name), options["TILE"].BLOCK_N * options["TILE"].BLOCK_K
    cycles = options["num_warps"] * (code.matrix_cycles + code.vector_cycles)
    wide_bits = code.weight_loads.get(128, 0) * 128 * options["num_warps"] * props.warp_size
    return {
        "cycles_per_byte": round(cycles / (weights * form.block_bytes / form.block_weights), 3),
        "memory_cycles_per_byte": round(props.num_cus * SIMDS * rates.gigahertz / rates.gigabytes_per_second, 3),
        # A format's widest plane holds most of its bytes. The others have fewer than 128 bits for a lane.
        "wide_weight_loads": wide_bits >= weights * options["LAYOUT"].codes.width,
    }


def missed_targets(row: dict[str, Any], props: DeviceProps) -> list[str]:
    prefill, decode = (row["role"] == role and row["format"] in TARGET_FORMATS for role in (PREFILL, DECODE))
    few_tokens = decode and row["constants"]["BLOCK_M"] <= 16  # more tokens may rightly be bound by arithmetic
    missed = {
        "spills": row["spills"] > 0 or row["scratch_bytes"] > 0,
        "lds": row["lds_bytes"] > props.lds_bytes,
        "matrix share": prefill and row["matrix_share"] < LEAST_MATRIX_SHARE,
        "narrow loads": decode and not row["wide_weight_loads"],
        "cycles per byte": few_tokens and row["cycles_per_byte"] >= row["memory_cycles_per_byte"],
        "no matrix instructions": row["kernel"] in SCAN_KERNELS and not row["matrix_cycles"],
    }
    return [name for name, is_missed in missed.items() if is_missed]


def _row(sample: Sample, props: DeviceProps) -> dict[str, Any]:
    code = read_code(compile_launch(sample.launch, props), props.arch)
    row = {"name": sample.name, "kernel": sample.kernel, "role": sample.role, "format": sample.format}
    constants = {name: value for name, value in sample.launch.options.items() if name != "LAYOUT"}
    if sample.launch.kernel in GEMM_KERNELS:
        constants |= constants.pop("TILE")._asdict()
    facts = {**row, **code._asdict(), "matrix_share": code.matrix_share, "constants": constants}
    if sample.role == DECODE:
        facts |= _weight_traffic(sample, code, props)
    return facts | {"missed": missed_targets(facts, props)}


def inspect(samples: list[Sample], props: DeviceProps) -> list[dict[str, Any]]:
    """A row of facts for each sample. Compiling uses every core."""
    compiled = precompile([sample.launch for sample in samples], props)
    bar = tqdm(compiled, f"Compiling for {props.arch}", len(samples), leave=False, disable=None)
    return [_row(sample, props) for _, sample in zip(bar, samples, strict=True)]
