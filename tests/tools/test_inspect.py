"""The AMD machine code. Triton compiles nothing in its interpreter, so `inspect` runs in child processes."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.kernels import kernels_of_the_package
from tests.mmq.cases import QUANTIZED
from tests.models import resized
from tritonkern.mmq.prologue import quantize_rows
from tritonkern.ref.formats import FORMATS
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.synthetic.model import write_gguf
from tritonkern.tools.cli import main
from tritonkern.validation.cases import REAL
from tritonkern.validation.check.op_checks import all_cases
from tritonkern.validation.inspect.inspection import TARGET_FORMATS


def inspect(*arguments):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "tritonkern", "inspect", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def target(request):
    if not (arch := request.config.getoption("--emulate")):
        pytest.skip("compiles every kernel, so it runs with `--emulate ARCH tests/tools/test_inspect.py`")
    return arch


@pytest.fixture(scope="module")
def rows(target):
    return json.loads(inspect("--target", target, "--json"))


def targeted(rows, role):
    chosen = [row for row in rows if row["role"] == role and row["format"] in TARGET_FORMATS]
    assert {row["format"] for row in chosen} == set(TARGET_FORMATS)
    return chosen


def test_every_kernel_is_in_the_sample(rows):
    kernels = list(kernels_of_the_package())
    assert len(kernels) == len(set(kernels)), "two kernels have one name"
    assert not set(kernels) - {row["kernel"] for row in rows}, "add a case to tritonkern/validation"


def test_every_launched_kernel_calls_pdl_wait_first(rows):
    assert not {row["kernel"] for row in rows} - set(kernels_of_the_package())


def test_every_format_and_compute_dtype_is_in_the_sample(rows):
    for op, role in ("matmul", "prefill-matmul"), ("moe_matmul", "prefill-matmul"), ("matmul", "decode-matmul"):
        formats = {row["format"] for row in rows if row["role"] == role and f": {op} " in row["name"]}
        assert formats == {each.name for each in FORMATS}, (op, role)
    assert {row["format"] for row in rows if row["role"] == "q8_1-matmul"} == set(QUANTIZED)
    assert {"float32-matmul", "stream-k-matmul"} <= {row["role"] for row in rows}


@pytest.mark.launches_nothing
def test_rows_are_quantized_both_whole_and_in_segments_in_the_sample():
    cases = (case for case in all_cases(torch.device("meta"), REAL) if case.role == "q8_1-matmul")
    launches = (launch for case in cases for launch in case.launches(KNOWN_DEVICES["gfx90a"]))
    assert {launch.options["SEGMENTS"] for launch in launches if launch.kernel is quantize_rows} == {1, 3}


def test_nothing_spills(rows):
    assert not {row["name"]: row["spills"] for row in rows if row["spills"] or row["scratch_bytes"]}


def test_lds_is_within_64_kib(rows):
    assert not {row["name"]: row["lds_bytes"] for row in rows if row["lds_bytes"] > 64 << 10}


def test_prefill_matmuls_issue_few_vector_instructions(rows):
    shares = [(row["name"], row["matrix_share"]) for row in targeted(rows, "prefill-matmul")]
    assert not [(name, share) for name, share in shares if not 0.75 <= share < 1]


def test_decode_matmuls_load_weights_128_bits_at_a_time(rows):
    decoding = targeted(rows, "decode-matmul")
    assert not {row["name"]: row["weight_loads"] for row in decoding if not row["wide_weight_loads"]}
    assert all(0 < row["weight_loads"]["128"] < row["loads"]["128"] and row["cycles_per_byte"] > 0 for row in decoding)


def test_scans_use_matrix_instructions(rows):
    scans = [row for row in rows if row["role"] == "scan"]
    assert {row["kernel"].split("_")[0] for row in scans} == {"ssd", "delta"}
    assert not [row["name"] for row in scans if not row["instructions"]["matrix"]]


def test_filters_narrow_the_table(target, rows):
    table = inspect("--target", target, "--format", "q6_k", "--role", "prefill-matmul", "--name", "moe_").splitlines()
    (row,) = (row for row in rows if "moe_matmul Q6_K" in row["name"] and row["role"] == "prefill-matmul")
    assert len(table) == 3
    assert row["name"] in table[2] and f" {row['vector_cycles'] / row['matrix_cycles']:.2f} " in table[2]
    assert "share" not in table[0]


def test_a_file_gives_its_own_kernels(target, tmp_path):
    write_gguf(resized("mamba2-tiny", pattern="M"), tmp_path / "tiny.gguf")
    rows = json.loads(inspect(str(tmp_path / "tiny.gguf"), "--target", target, "--name", "expand_rows", "--json"))
    assert {(row["role"], row["format"]) for row in rows} == {("model", "Q6_K")}


@pytest.mark.launches_nothing
def test_a_bad_request_gets_one_line(device, capsys):
    assert main(["inspect", "--target", "gfx90a", "--format", "Q9_9"]) == 1
    assert "quant type Q9_9 is not supported" in capsys.readouterr().err
    assert main(["inspect", "--target", "gfx90a", "--role", "nothing"]) == 1
    assert ("TRITON_INTERPRET is set" if device.type == "cpu" else "the roles are") in capsys.readouterr().err
