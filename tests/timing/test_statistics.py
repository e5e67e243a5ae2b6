import pytest

from tritonkern.timing.statistics import summarise


def test_percentiles_are_type_7():
    """With four samples, p10 lies at rank 1 + 3 * 0.1, which is 0.3 of the way from the first to the second."""
    assert summarise([8, 1, 4, 2]) == pytest.approx((4, 3.75, (115 / 12) ** 0.5, 1.3, 3, 6.8))


def test_one_sample_has_no_deviation():
    assert summarise([2.0]) == (1, 2.0, None, 2.0, 2.0, 2.0)


def test_no_samples():
    with pytest.raises(ValueError, match="no samples"):
        summarise([])
