from functools import partial

import pytest

import tritonkern as tk
from tests.amd.useful_share import KINDS, measure, normal, q4


@pytest.mark.emulated
@pytest.mark.sample
def test_padding_and_lds_count_against_the_share(emulator):
    """Both batches take one tile of 16 tokens."""
    full, half = (
        measure(emulator.props.arch, tokens * 64 * 1024, partial(tk.matmul, normal(tokens, 1024), q4(64, 1024)))
        for tokens in (16, 8)
    )
    assert (full["matrix"], half["matrix"]) == (1, 2)
    assert full["LDS"] > 0
    assert full["useful share"] == pytest.approx(1 / sum(full[kind] for kind in KINDS))
    assert half["useful share"] < 0.6 * full["useful share"]
