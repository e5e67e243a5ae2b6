"""The op cases of `tritonkern check`. They reach every kernel, and tiles that are too large for the interpreter."""

import re
from dataclasses import replace

import pytest
import torch

from tests.amd.emulator.errors import FaultError
from tritonkern.validation.cases import QUICK, REAL
from tritonkern.validation.check.op_checks import all_cases, check_case
from tritonkern.validation.check.report import PASS

pytestmark = pytest.mark.emulated

# The tokens of QUICK, and so its tiles, with fewer rows and heads.
SIZES = QUICK._replace(
    mamba=replace(QUICK.mamba, ssm_heads=16, ssm_groups=1, heads=8, kv_heads=1),
    delta=replace(QUICK.delta, ssm_heads=6, ssm_groups=2, heads=6, kv_heads=1, vocabulary=10_000),
    dense=(272, 512),
    routed=(3, 160, 512),
    top_k=2,
)
LABELS = [case.label for case in all_cases(torch.device("meta"), SIZES)]
# Q4_K stands for the formats in the sample, at a prefill and a decode tile.
SAMPLED_MATMULS = r"(moe_)?matmul Q4_K, T=(1|600)(, q8_1)?|matmul Q4_K, T=600, stream-k on"


def is_sampled(label):
    return "matmul" not in label or re.fullmatch(SAMPLED_MATMULS, label)


@pytest.fixture(scope="module")
def cases():
    return {case.label: case for case in all_cases(torch.device("cpu"), SIZES)}


@pytest.mark.parametrize(
    "label", [pytest.param(label, marks=[pytest.mark.sample] if is_sampled(label) else []) for label in LABELS]
)
def test_case(cases, emulator, label):
    (result,) = check_case(cases[label])
    assert result.status == PASS, result
    assert emulator.runs


def test_at_the_sizes_of_real_models_nothing_spills_and_every_load_is_waited_for(emulator):
    """These are too large to run."""
    launches = [
        (case.label, each) for case in all_cases(torch.device("meta"), REAL) for each in case.launches(emulator.props)
    ]
    faults = []
    for label, launch in launches:
        try:
            if spills := emulator.load(launch)[0].spills:
                faults.append(f"{launch.kernel.__name__}: {spills} registers spill, in {label}")
        except FaultError as error:
            faults.append(f"{error}, in {label}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
