import pytest
import torch

from tritonkern.timing.profile import _exclusive_seconds, kernel_shares


def test_a_kernel_that_starts_early_is_charged_from_the_previous_end():
    times = _exclusive_seconds([(2e6, 12e6, "b"), (0, 10e6, "a"), (20e6, 21e6, "a")])
    assert times == {"a": [10, 1], "b": [2]}


def test_shares_count_calls_and_add_up(device):
    x = torch.ones(1000, device=device)
    shares = kernel_shares(lambda: x.sin().sin().exp(), device)
    assert sorted(share.calls for share in shares) == [1, 2]
    assert sum(share.share for share in shares) == pytest.approx(1)
