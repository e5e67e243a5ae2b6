import math

import pytest
import torch

from tests.recurrent.cases import DTYPES, SSD, bounds, count_launches, name_of, ssd_inputs, take
from tritonkern.ref import ssd as reference
from tritonkern.ref.accuracy import relative_error
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.launch import props_at
from tritonkern.ssd import nvidia, ssd_scan, ssd_step, tiles

BF16 = torch.bfloat16


def test_the_reference_is_masked_attention():
    inputs = ssd_inputs("cpu", torch.float64, 9, heads=4, groups=2)
    x, B, C = inputs["x"][0], inputs["B"][0].repeat_interleave(2, 1), inputs["C"][0].repeat_interleave(2, 1)
    dt = torch.log1p(torch.exp(inputs["dt"][0] + inputs["dt_bias"]))
    decay = (dt * inputs["A"]).cumsum(0).T
    decays = (decay[:, :, None] - decay[:, None, :]).exp().tril()
    y = torch.einsum("ihn,jhn,hij,jh,jhp->ihp", C, B, decays, dt, x) + inputs["D"][:, None] * x
    out, state = reference.ssd_scan(**inputs)
    assert relative_error(out[0], y * inputs["z"][0] * inputs["z"][0].sigmoid()) < 1e-12
    assert relative_error(state[0], torch.einsum("hj,jh,jhp,jhn->hpn", decays[:, -1], dt, x, B)) < 1e-12


@pytest.mark.parametrize(
    ("heads", "head_dim", "groups", "state_dim"),
    [
        (3, 80, 1, 24),
        (1, 512, 1, 16),
        (1, 64, 1, 256),
        (4, 128, 2, 96),
        (8, 16, 8, 64),
        (17, 3, 1, 5),
        pytest.param(1, 8, 1, 512, marks=pytest.mark.may_spill("gfx1151")),
    ],
)
def test_sizes(device, heads, head_dim, groups, state_dim):
    SSD.check(ssd_inputs(device, BF16, 37, 1, heads, head_dim, groups, state_dim))


@pytest.mark.parametrize("variant", ["bare", "limited"])
def test_options(device, variant):
    inputs = ssd_inputs(device, torch.float32, 40)
    if variant == "bare":
        inputs = {name: inputs[name] for name in ("x", "A", "B", "C")} | {"dt": inputs["dt"] * 0.1}
    else:
        inputs |= {"dt_limit": (0.03, 0.1), "D": torch.randn(64, 2).to(device).T}
    SSD.check(inputs)
    few, states = take(inputs, tokens=slice(3)), torch.zeros(1, 2, 64, 32, device=device)
    SSD.check(few, (ssd_step(states, **few), states))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_huge_decay_beside_weak_decay(device, dtype):
    inputs = ssd_inputs(device, dtype, 150)
    dt = torch.where(torch.rand(1, 150, 2) < 0.5, 10.0, 1e-6).to(device)
    A = torch.tensor([-1e7, -1e4], device=device)
    SSD.check(inputs | {"dt": dt, "A": A, "dt_bias": None, "dt_softplus": False})


def test_a_tiny_softplus_keeps_its_digits(device):
    inputs = ssd_inputs(device, torch.float32, 20)
    SSD.check(inputs | {"dt_bias": inputs["dt_bias"] - 12, "D": torch.zeros_like(inputs["D"])})


@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=pytest.mark.large), torch.float32], ids=name_of)
def test_weak_decay_for_ten_thousand_steps(device, dtype):
    inputs = ssd_inputs(device, dtype, 10_000, heads=1, head_dim=16, state_dim=16)
    inputs = {name: inputs[name] for name in ("x", "B", "C")}
    SSD.check(
        inputs | {"dt": torch.ones(1, 10_000, 1, device=device), "A": torch.tensor([math.log(0.9999)]).to(device)}
    )


@pytest.mark.parametrize("lengths", [[520, 520], [700, 0, 320, 80]], ids=["plain", "varlen"])
def test_segments(device, lengths):
    is_varlen = len(lengths) > 2
    shape = (sum(lengths), 1) if is_varlen else (lengths[0], 2)
    inputs = ssd_inputs(device, torch.float32, *shape, heads=1)
    inputs["initial_state"] = SSD.states(inputs, len(lengths))
    inputs |= {"cu_seqlens": bounds(device, lengths)} if is_varlen else {}
    assert count_launches("ssd_scan_kernel", props_at(device), ssd_scan, inputs) == 2
    SSD.check(inputs)


def test_so_many_heads_that_hopper_computes_the_scores_in_the_scan(device, tiles_of):
    tile = nvidia.scan_tile(KNOWN_DEVICES["sm_90"], True, 97, 16, 16, 0)
    assert not tile.share_scores and not tile.early_update
    with tiles_of("sm_90"):
        SSD.check(ssd_inputs(device, BF16, 70, heads=97, head_dim=16, state_dim=16))


def test_a_varlen_batch_is_split_only_if_it_has_few_sequences():
    props = KNOWN_DEVICES["sm_90"]
    tile = nvidia.scan_tile(props, True, 48, 64, 128, True)
    few, many = (tiles.segment_length(props, tile, 48, 48 * sequences, 8192) for sequences in (4, 200))
    assert few < 8192 <= many


@pytest.mark.parametrize(("heads", "length"), [(24, 2048), (48, 700), (64, 512), (80, 512), (96, 16384)])
def test_scans_that_can_share_an_sm_are_split_to_fill_the_gpu(heads, length):
    props = KNOWN_DEVICES["sm_90"]
    tile = nvidia.scan_tile(props, True, heads, 64, 128, 0)
    programs = heads * math.ceil(length / tiles.segment_length(props, tile, heads, heads, length))
    assert props.num_cus < programs <= 2 * props.num_cus


def test_bad_arguments_are_refused():
    inputs = ssd_inputs("cpu", BF16, 4, heads=3)
    two_groups, wide = torch.zeros(1, 4, 2, 32, dtype=BF16), torch.zeros(1, 4, 1, 513, dtype=BF16)
    for error, message, change in [
        (ValueError, "dt has shape", {"dt": inputs["dt"][..., :2]}),
        (TypeError, "B has dtype", {"B": inputs["B"].float()}),
        (ValueError, "multiple of B's 2 groups", {"B": two_groups, "C": two_groups}),
        (ValueError, "state_dim of 513", {"B": wide, "C": wide}),
        (ValueError, "D has shape", {"D": torch.zeros(3, 5)}),
        (ValueError, "dt_limit is", {"dt_limit": (1.0, 0.0)}),
        (ValueError, "needs a gradient", {"A": torch.zeros(3, requires_grad=True)}),
    ]:
        with pytest.raises(error, match=message):
            ssd_scan(**inputs | change)
