from tritonkern.ref.accuracy import TOLERANCES, relative_error


def assert_rows_close(rows, expected):
    assert relative_error(rows.floats(), expected, per_row=True) < TOLERANCES["elementwise"][rows.values.dtype]
