"""The matmuls under the cards' own arithmetic: gfx11's WMMA, and MI200's flushed subnormals."""

import pytest
import torch

import tritonkern as tk
from tests.mmq.cases import check_dense, random_ids, weight

pytestmark = pytest.mark.emulated
sample = pytest.mark.sample
BATCHES = (1, 2, 9, 17, 33)  # with 64, every decode tile


@sample
@pytest.mark.parametrize("tokens", [3, 65])
def test_subnormal_activations_are_not_lost(tokens):
    check_dense("Q4_K", 64, (2e-5 * torch.randn(tokens, 256)).half(), deviation=100)


@sample
@pytest.mark.parametrize("kind", ["Q4_K", "BF16"])
def test_weights_that_are_subnormal_in_fp16_are_not_lost(kind):
    check_dense(kind, 64, (1e3 * torch.randn(3, 256)).half(), deviation=3e-5)


def activations(columns):
    """Of many sizes, and with zeros of both signs. The results are float32, so that no rounding hides a bit."""
    return torch.randn(64, columns) * torch.logspace(-3, 3, 64)[:, None] * (torch.rand(64, columns) > 0.2)


def assert_same_bits(part, whole):
    assert torch.equal(part.view(torch.int32), whole.view(torch.int32))


@pytest.mark.parametrize(
    ("kind", "rows", "columns", "path"),
    [
        pytest.param("Q4_K", 64, 1024, None, marks=sample),
        ("Q5_0", 130, 1184, None),
        ("Q8_0", 3360, 512, None),  # enough rows that the batch changes the height of gfx90a's tile
        ("IQ3_S", 64, 768, None),
        ("BF16", 64, 1024, None),
        ("Q4_K", 64, 1024, "q8_1"),
    ],
)
def test_a_dense_matmul_is_batch_invariant(kind, rows, columns, path):
    (w, _), x = weight(kind, (rows, columns), "cpu"), activations(columns)
    whole = tk.matmul(x, w, activations=path)
    for count in BATCHES:
        assert_same_bits(tk.matmul(x[-count:], w, activations=path), whole[-count:])


@pytest.mark.parametrize(
    ("kind", "columns", "path"),
    [pytest.param("Q4_K", 512, None, marks=sample), ("MXFP4", 736, None), ("Q4_K", 512, "q8_1")],
)
def test_a_routed_matmul_is_batch_invariant(kind, columns, path):
    (w, _), x, ids = weight(kind, (3, 64, columns), "cpu"), activations(columns), random_ids(64, 3, 2, "cpu")
    whole = tk.moe_matmul(x, w, ids, activations=path)
    for count in BATCHES:
        assert_same_bits(tk.moe_matmul(x[-count:], w, ids[-count:], activations=path), whole[-count:])
