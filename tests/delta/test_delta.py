import math

import pytest
import torch

from tests.recurrent.cases import DELTA, DTYPES, bounds, count_launches, delta_inputs, name_of, take
from tritonkern.delta import delta_scan, delta_step
from tritonkern.ref import delta as reference
from tritonkern.ref.accuracy import relative_error
from tritonkern.runtime.device import KNOWN_DEVICES

BF16 = torch.bfloat16


@pytest.fixture
def hopper_tiles(tiles_of):
    """The only tiles that solve without the decays."""
    with tiles_of("sm_90"):
        yield


def plain(inputs, log_decay):
    """The same inputs with every fused option applied ahead, and the given log decay."""
    q, k = (torch.nn.functional.normalize(inputs[name].float(), dim=-1).to(inputs["v"].dtype) for name in "qk")
    return {"q": q, "k": k, "v": inputs["v"], "g": log_decay.to(q.device), "beta": inputs["beta"].sigmoid()}


def test_the_reference_is_a_product_of_reflections():
    inputs = plain(delta_inputs("cpu", torch.float64, 9, heads=1), -torch.rand(1, 9, 1).double())
    state, outputs = torch.zeros(32, 64).double(), []
    for q, k, v, g, beta in zip(*(value[0, :, 0] for value in inputs.values()), strict=True):
        state = g.exp() * (torch.eye(32) - beta * k.outer(k)) @ state + beta * k.outer(v)
        outputs.append(q @ state / math.sqrt(32))
    out, final = reference.delta_scan(**inputs)
    assert relative_error(out[0, :, 0], torch.stack(outputs)) < 1e-12
    assert relative_error(final[0, 0], state) < 1e-12


@pytest.mark.parametrize(("order", "key_of_head"), [("grouped", [0, 0, 0, 1, 1, 1]), ("tiled", [0, 1, 0, 1, 0, 1])])
def test_head_orders(device, order, key_of_head):
    inputs = delta_inputs(device, BF16, 40, heads=6, key_heads=2, key_dim=16, value_dim=32)
    expanded = inputs | {name: inputs[name][:, :, key_of_head] for name in "qk"}
    DELTA.check(expanded, delta_scan(**inputs, head_order=order))
    DELTA.check(inputs | {"head_order": order})
    states = torch.zeros(1, 6, 16, 32, device=device)
    out = delta_step(states, **take(inputs, tokens=slice(2)), head_order=order)
    DELTA.check(take(expanded, tokens=slice(2)), (out, states))


@pytest.mark.parametrize(
    ("heads", "value_dim", "key_dim"),
    [
        (4, 128, 128),
        (1, 80, 24),
        (1, 3, 5),
        (1, 64, 256),
        pytest.param(1, 16, 512, marks=pytest.mark.may_spill("gfx1151")),
    ],
)
def test_sizes(device, heads, value_dim, key_dim):
    DELTA.check(delta_inputs(device, BF16, 37, heads=heads, value_dim=value_dim, key_dim=key_dim))


@pytest.mark.parametrize("strongest", [0.05, 20.0])
def test_gates_given_as_they_are(device, strongest):
    inputs = plain(delta_inputs(device, torch.float32, 70), -strongest * torch.rand(1, 70, 2)) | {"scale": 0.7}
    DELTA.check(inputs)
    few, states = take(inputs, tokens=slice(3)), torch.zeros(1, 2, 32, 64, device=device)
    DELTA.check(few, (delta_step(states, **few), states))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_huge_decay_beside_weak_decay(device, dtype):
    log_decay = torch.where(torch.rand(1, 150, 2) < 0.5, -1e8, -0.01)
    DELTA.check(plain(delta_inputs(device, dtype, 150), log_decay))


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=name_of)
@pytest.mark.parametrize("rate", [0.05, 0.95])
def test_identical_keys_with_almost_no_decay(device, dtype, rate):
    inputs = plain(delta_inputs(device, dtype, 128), torch.full((1, 128, 2), -1e-6))
    inputs["k"][:] = inputs["k"][:, :1].clone()
    inputs["beta"].fill_(rate)
    DELTA.check(inputs)


@pytest.mark.parametrize("logit", [-3.0, 3.0, 30.0])
@pytest.mark.parametrize(("strongest", "weakest"), [(-1e-6, -1e-6), (-1e8, -0.01), (-1.0, -1.0)])
def test_identical_keys_with_fused_gates(device, hopper_tiles, logit, strongest, weakest):
    log_decay = torch.where(torch.rand(1, 128, 2) < 0.5, strongest, weakest)
    inputs = plain(delta_inputs(device, BF16, 128), log_decay) | {"normalize": True, "beta_sigmoid": True}
    inputs["k"][:] = inputs["k"][:, :1].clone()
    inputs["beta"].fill_(logit)
    DELTA.check(inputs)


@pytest.mark.parametrize("large", ["k", "beta"])
def test_updates_that_only_the_decay_keeps_stable(device, hopper_tiles, large):
    inputs = plain(delta_inputs(device, BF16, 70), torch.full((1, 70, 2), -5.0))
    if large == "k":
        DELTA.check(inputs | {"k": inputs["k"] * 8, "beta_sigmoid": True})
    else:
        DELTA.check(inputs | {"beta": inputs["beta"] * 64, "normalize": True})


@pytest.mark.large
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=name_of)
def test_weak_decay_for_ten_thousand_steps(device, dtype):
    inputs = plain(delta_inputs(device, dtype, 10_000), torch.full((1, 10_000, 2), math.log(0.9999)))
    inputs["beta"] *= 0.01
    DELTA.check(inputs)


@pytest.mark.parametrize("name", ["q", "k"])
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-3, 1e30])
def test_normalized_rows_of_any_size(device, name, size):
    inputs = delta_inputs(device, BF16, 40)
    inputs[name] *= size
    DELTA.check(inputs)
    few, states = take(inputs, tokens=slice(2)), torch.zeros(1, 2, 32, 64, device=device)
    DELTA.check(few, (delta_step(states, **few), states))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_plain_queries_of_any_size(device, size):
    inputs = plain(delta_inputs(device, BF16, 70), -0.05 * torch.rand(1, 70, 2))
    inputs["q"] *= size
    DELTA.check(inputs)


@pytest.mark.parametrize("real", [None, 600, 40])
def test_two_phases(device, hopper_tiles, real):
    """The second phase starts at token 576, so the padded sequence of 40 tokens ends before it."""
    inputs = delta_inputs(device, BF16, 1536, heads=1, value_dim=16, key_dim=16)
    inputs["initial_state"] = DELTA.states(inputs, 1)
    padded = inputs | {"cu_seqlens": bounds(device, [real]) if real else None}
    assert count_launches("delta_scan_kernel", KNOWN_DEVICES["sm_90"], delta_scan, padded) == 2
    out, state = delta_scan(**padded)
    DELTA.check(take(inputs, tokens=slice(real)), (out[:, :real], state))


def test_without_dependent_launch_there_is_one_phase():
    portable = KNOWN_DEVICES["sm_90"]._replace(portable=True)
    assert count_launches("delta_scan_kernel", portable, delta_scan, delta_inputs("cpu", BF16, 1536)) == 1


def test_bad_arguments_are_refused():
    inputs = delta_inputs("cpu", BF16, 4, heads=3)
    two_heads, wide = torch.zeros(1, 4, 2, 32, dtype=BF16), torch.zeros(1, 4, 1, 513, dtype=BF16)
    for error, message, change in [
        (ValueError, "g has shape", {"g": torch.zeros(1, 4, 3, 32)}),
        (TypeError, "q has dtype", {"q": inputs["q"].float()}),
        (ValueError, "multiple of k's 2 heads", {"q": two_heads, "k": two_heads}),
        (ValueError, "key_dim of 513", {"q": wide, "k": wide}),
        (ValueError, "dt_bias is given without A", {"A": None}),
        (ValueError, "head_order is 'mixed'", {"head_order": "mixed"}),
    ]:
        with pytest.raises(error, match=message):
            delta_scan(**inputs | change)
