import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonkern as tk
from tests.mmq.cases import assert_within, weight
from tritonkern.mmq.kernel import launch_matmul
from tritonkern.mmq.prologue import PreparedInput
from tritonkern.mmq.schedule import STREAM_K_VARIABLE, Split, forcing_stream_k
from tritonkern.mmq.tiles import Tile
from tritonkern.ref import matmul as ref
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.launch import props_of, recording


@given(st.integers(1, 40), st.integers(1, 3), st.integers(1, 9), st.integers(1, 13), st.booleans())
def test_any_split_covers_every_step_once(device, tokens, tiles_n, steps, count, streamed):
    w, stored = weight("Q8_0", (64 * tiles_n, 32 * steps), device)
    x = torch.randn(tokens, 32 * steps, device=device).half()
    out, split = (
        x.new_empty((tokens, 64 * tiles_n)),
        Split(stream_k_programs=count) if streamed else Split(split_k=count),
    )
    launch_matmul(props_of(x), PreparedInput(x, None, None), w.data, w.ggml_type, out, Tile(16, 64, 32, 4, 2, 1), split)
    assert_within(out, ref.matmul(x.double(), stored), torch.float16)


def grid_on_mi210(tokens, stream_k=None):
    w = tk.QuantWeight.from_blocks(torch.empty(4096, 2304, dtype=torch.uint8, device="meta"), "Q4_K")
    with recording(KNOWN_DEVICES["gfx90a"]) as launches:
        tk.matmul(torch.empty(tokens, 4096, device="meta"), w, stream_k)
    return launches[1].grid[0]


def test_stream_k_has_a_fixed_number_of_programs():
    assert grid_on_mi210(2048, True) == grid_on_mi210(9000, True) != grid_on_mi210(2048, False)
    assert grid_on_mi210(2048, True) % KNOWN_DEVICES["gfx90a"].num_cus == 0
    assert grid_on_mi210(4096, False) == 2 * grid_on_mi210(2048, False)


@pytest.mark.parametrize("text", ["0", "1"])
def test_the_environment_decides_unless_the_caller_does(text, monkeypatch):
    forced = {"0": grid_on_mi210(2048, False), "1": grid_on_mi210(2048, True)}
    monkeypatch.setenv(STREAM_K_VARIABLE, text)
    assert grid_on_mi210(2048) == forced[text]
    assert (grid_on_mi210(2048, False), grid_on_mi210(2048, True)) == (forced["0"], forced["1"])


def test_a_mistyped_switch_is_refused(monkeypatch):
    monkeypatch.setenv(STREAM_K_VARIABLE, "off")
    with pytest.raises(ValueError, match="TRITONKERN_STREAM_K is 'off'; expected 0 or 1"):
        grid_on_mi210(2048)


@pytest.mark.parametrize("text", ["0", "1"])
def test_forcing_overrides_the_environment_for_a_while_but_not_the_caller(text, monkeypatch):
    def grids(stream_k=None):
        return [grid_on_mi210(tokens, stream_k) for tokens in (1, 2048)]

    expected = {setting: grids(setting) for setting in (True, False, None)}
    assert expected[True] != expected[None] != expected[False]
    monkeypatch.setenv(STREAM_K_VARIABLE, text)
    for setting, forced in expected.items():
        with forcing_stream_k(setting):
            assert (grids(), grids(True), grids(False)) == (forced, expected[True], expected[False])
    assert grids() == expected[text == "1"]
