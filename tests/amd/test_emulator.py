"""The emulator on small kernels whose answers are known, and on faults that it must see."""

import re

import pytest
import torch
import triton
import triton.language as tl
from triton.language.target_info import current_target, is_hip

from tests.amd.device import Device
from tests.amd.emulator.errors import FaultError, UnsupportedError

pytestmark = [pytest.mark.emulated, pytest.mark.sample]


@pytest.fixture
def props(emulator):
    """Another device, whose findings do not fail the test."""
    return Device(emulator.props, seconds=emulator.seconds)


def findings(props):
    return " ".join(props.findings())


def without(pattern, count=0):
    """An edit that removes instructions."""

    def edit(text):
        edited, found = re.subn(pattern, "s_nop 0", text, count=count)
        assert found
        return edited

    return edit


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


@triton.jit
def product(a, b, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@triton.jit
def row_functions(x, out, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    row = tl.load(x + at)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, tl.cumsum(weights / tl.sum(weights)) + tl.argmax(row, 0))


@triton.jit
def integers(x, y, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    a, b = tl.load(x + at), tl.load(y + at)
    tl.store(out + at, a // b + a % b * 3 + (a >> (b & 7)) + tl.minimum(a, b) * a)


@triton.jit
def uneven_loops(out, SIZE: tl.constexpr):
    total = tl.zeros((SIZE,), tl.int32)
    for turn in range(tl.program_id(0)):
        total += tl.sum(total + tl.arange(0, SIZE) * turn) % 7
    tl.store(out + tl.program_id(0) * SIZE + tl.arange(0, SIZE), total)


@triton.jit
def increment(x):
    tl.store(x, tl.load(x) + 1)


@triton.jit
def copy_at_once(x, out, ROWS: tl.constexpr, LANES: tl.constexpr):
    at = tl.arange(0, ROWS * LANES)
    tl.store(out + at, tl.load(x + at))


@triton.jit
def store_is_hip(out):
    tl.store(out, 1 if is_hip() else 0)


@triton.jit
def exchange(x, out, FENCE: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(x + at, at)
    if FENCE:
        tl.debug_barrier()
    tl.store(out + at, tl.load(x + 255 - at))


@triton.jit
def update(x, places, values, out, OP: tl.constexpr, RETURNS: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    cells, value = x + tl.load(places + at), tl.load(values + at)
    if OP == "cas":
        old = tl.atomic_cas(cells, value & 1, value)
    else:
        old = getattr(tl, "atomic_" + OP)(cells, value)
    if RETURNS:
        tl.store(out + at, old)


@triton.jit
def last_arrival(x, partials, arrivals, out, ORDER: tl.constexpr, LAST: tl.constexpr):
    """Split-K: the program that arrives last adds the partial sums, and resets the counter."""
    at = tl.arange(0, 512)
    tl.store(partials + tl.program_id(0) * 512 + at, tl.load(x + tl.program_id(0) * 512 + at) * 2)
    tl.debug_barrier()
    if tl.atomic_add(arrivals, 1, sem=ORDER) == LAST:
        tl.store(out + at, tl.sum(tl.load(partials + tl.arange(0, 4)[:, None] * 512 + at), 0))
        tl.store(arrivals, 0)


def run_last_arrival(props, order="acq_rel", last=3):
    x, arrivals, out = torch.randint(100, (4, 512)).float(), torch.zeros(1, dtype=torch.int32), torch.empty(512)
    props.start(last_arrival, (4,), x, torch.empty(4, 512), arrivals, out, ORDER=order, LAST=last)
    return torch.equal(out, 2 * x.sum(0)) and not arrivals.item()


def run_product(props, dtype=torch.float16, **options):
    """Whether it gives the right integers. gfx11 comes only near them."""
    a, b = (torch.randint(-100, 100, (64, 64)).to(dtype) for _ in range(2))
    out = torch.zeros(64, 64, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
    props.start(product, (1,), a, b, out, SIZE=64, **options)
    return torch.allclose(out.double(), a.double() @ b.double(), rtol=0, atol=0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64])
def test_add(props, dtype):
    x, y, out = ((100 * torch.randn(1000)).to(dtype) for _ in range(3))
    props.start(add, (4,), x, y, out, 1000, BLOCK=256)
    assert torch.equal(out, x + y)
    assert not findings(props)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("size", [16, 32])
def test_product(props, dtype, size):
    if size == 32 and props.props.family == "rdna":
        pytest.skip("WMMA has one size")
    assert run_product(props, dtype, matrix_instr_nonkdim=size)
    assert any(each.name.startswith(("v_mfma", "v_wmma")) for each in props.runs[0].program.kernel.instructions)
    assert not findings(props)


def test_registers_that_spill_keep_their_values_and_are_found(props):
    x, out = (
        torch.arange(256 * props.props.warp_size).int().view(256, -1),
        torch.zeros(256, props.props.warp_size).int(),
    )
    props.start(copy_at_once, (1,), x, out, ROWS=256, LANES=props.props.warp_size, num_warps=1, waves_per_eu=4)
    assert torch.equal(out, x)
    assert "registers spill" in findings(props)


def test_reductions_and_scans(props):
    x, out = torch.randn(3, 1024), torch.zeros(3, 1024)
    props.start(row_functions, (3,), x, out, SIZE=1024)
    torch.testing.assert_close(out, x.softmax(1).cumsum(1) + x.argmax(1, True), rtol=1e-6, atol=1e-6)
    assert not findings(props)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers(props, dtype):
    most = torch.iinfo(dtype).max
    x, y, out = (torch.randint(-most, most, (256,), dtype=dtype) for _ in range(3))
    y = y >> torch.randint(30, (256,), dtype=dtype) | 1
    props.start(integers, (1,), x, y, out, SIZE=256)
    assert torch.equal(out, x.div(y, rounding_mode="trunc") + x.fmod(y) * 3 + (x >> (y & 7)) + x.minimum(y) * x)


def test_workgroups_that_part_ways(props):
    out, totals = torch.zeros(6, 512, dtype=torch.int32), [0]
    props.start(uneven_loops, (6,), out, SIZE=512)
    for turn in range(5):
        totals.append(totals[-1] + (512 * totals[-1] + sum(range(512)) * turn) % 7)
    assert out.tolist() == [[total] * 512 for total in totals]
    assert not findings(props)


def test_an_overrun_of_one_element_faults(props):
    with pytest.raises(FaultError, match="of out, which has 3996"):
        props.start(add, (4,), torch.ones(1000), torch.ones(1000), torch.ones(1000)[:999], 1000, BLOCK=256)


def test_a_race_between_workgroups_is_found(props):
    props.start(increment, (2,), torch.zeros(1))
    assert "global (x) race" in findings(props)


@pytest.mark.xfail(strict=True, raises=pytest.fail.Exception, reason="the race must fail this test")
def test_a_finding_fails_its_test(emulator):
    emulator.start(increment, (2,), torch.zeros(1))


def test_a_kernel_sees_the_target_that_it_is_compiled_for(props):
    out, before = torch.zeros(1).int(), current_target()
    props.start(store_is_hip, (1,), out)
    assert out.item() == 1
    assert current_target() == before


def test_an_access_before_a_buffer_is_found(props):
    """The hardware drops it, and gives zeros."""
    props.edit = lambda text: re.sub(r"(buffer_load\w+ [^,]+, (v\d+), .*)", r"v_mov_b32 \2, -64\n\1", text, count=1)
    props.start(copy_at_once, (1,), torch.ones(256), torch.ones(256), ROWS=1, LANES=256)
    assert "drops an access that was not masked" in findings(props)


def test_a_misaligned_lds_access_is_found(props):
    props.edit = lambda text: text.replace("s_endpgm", "v_mov_b32 v0, 2\nds_store_b32 v0, v0\ns_endpgm")
    run_product(props)
    assert "misaligned LDS" in findings(props)


def test_an_access_past_the_lds_faults(props):
    props.edit = lambda text: text.replace("s_endpgm", "v_mov_b32 v0, 0xfffc\nds_store_b32 v0, v0\ns_endpgm")
    with pytest.raises(FaultError, match="touches LDS up to byte 65536"):
        run_product(props)


@pytest.mark.parametrize(
    ("line", "finding"), [(r"v_mbcnt_lo_u32_b32 v\2, -1, 0", "halves"), ("s_mov_b32 exec_lo, 1", "inactive lanes")]
)
def test_misuse_of_wmma_is_found(props, line, finding):
    if props.props.family != "rdna":
        pytest.skip("this card has no WMMA")
    props.edit = lambda text: re.sub(r"(v_wmma\S+ \S+ v\[(\d+):.*)", rf"{line}\n\1", text, count=1)
    run_product(props)
    assert finding in findings(props)


def test_a_hang_faults(props):
    props.edit = lambda text: text.replace("s_endpgm", ".LBB9_9:\n" + 2000 * "s_nop 0\n" + "s_branch .LBB9_9")
    with pytest.raises(FaultError, match="seems to hang"):
        props.start(increment, (1,), torch.zeros(1))


def test_a_missing_matrix_instruction_changes_the_result(props):
    props.edit = without(r"v_(mfma|wmma)_.*", 1)
    assert not run_product(props)


def test_a_missing_barrier_is_found(props):
    props.edit = without("s_barrier")
    run_product(props)
    assert "LDS race" in findings(props)


def test_a_missing_lds_store_is_found(props):
    props.edit = without(r"ds_(write|store).*", 1)
    assert not run_product(props)
    assert "unwritten LDS" in findings(props)


@pytest.mark.parametrize("line", ["v_sin_f32_e32 v0, v0", "v_add_f32_e64 v0, v0, v0 mul:2"])
def test_what_is_not_modelled_is_refused(props, line):
    props.edit = lambda text: text.replace("s_endpgm", f"{line}\ns_endpgm")
    with pytest.raises(UnsupportedError):
        run_product(props)


def test_an_access_in_a_gap_of_a_view_is_found(props):
    props.start(add, (4,), torch.ones(2, 600)[:, :500], torch.ones(1000), torch.ones(1000), 1000, BLOCK=256)
    assert "access in a gap of x" in findings(props)


@pytest.mark.parametrize("fence", [True, False])
def test_waves_that_exchange_through_global_memory_need_a_barrier(props, fence):
    props.start(exchange, (1,), torch.zeros(256).int(), torch.zeros(256).int(), FENCE=fence)
    assert ("global (x) race" in findings(props)) != fence


def test_only_gfx11_must_wait_for_global_stores_before_a_barrier(props):
    props.edit = lambda text: re.sub(r"s_waitcnt_vscnt.*", "s_nop 0", text)
    props.start(exchange, (1,), torch.zeros(256).int(), torch.zeros(256).int(), FENCE=True)
    assert ("global (x) race" in findings(props)) == (props.props.family == "rdna")


@pytest.mark.parametrize("counter", ["vmcnt", "lgkmcnt"])
def test_a_missing_wait_faults(props, counter):
    props.edit = without(rf"s_waitcnt {counter}.*")
    with pytest.raises(FaultError, match="does not wait for"):
        run_product(props)


def test_a_wait_that_is_one_too_lax_faults(props):
    props.edit = lambda text: re.sub(r"vmcnt\((\d+)\)", lambda wait: f"vmcnt({int(wait[1]) + 1})", text)
    with pytest.raises(FaultError, match=r"does not wait for `(buffer|global)_load"):
        run_product(props)


def test_subnormal_factors(props):
    """MI200's matrix units flush float16's, and gfx11's keep them."""
    a, b, out = torch.full((64, 64), 2.0**-20).half(), torch.ones(64, 64).half(), torch.empty(64, 64)
    props.start(product, (1,), a, b, out, SIZE=64)
    assert out.unique().item() == {"gfx90a": 0, "gfx1151": 2.0**-14}[props.props.arch]


def test_the_sign_of_a_zero_product_matters_on_gfx11_alone(props):
    a, b, outs = torch.zeros(64, 64).half(), torch.ones(64, 64).half(), torch.empty(2, 64, 64)
    a[:, 0] = 1
    for out, sign in zip(outs, (1, -1), strict=True):
        b[1] = sign
        props.start(product, (1,), a, b, out, SIZE=64)
    assert [out.unique().item() for out in outs] == {"gfx90a": [1, 1], "gfx1151": [1, 1 - 2.0**-24]}[props.props.arch]


UPDATES = {
    "add": torch.add, "max": torch.maximum, "min": torch.minimum, "or": torch.bitwise_or, "xchg": lambda _, new: new,
    "cas": lambda old, new: torch.where(old == new & 1, new, old),
}  # fmt: skip


@pytest.mark.parametrize("returns", [True, False])
@pytest.mark.parametrize(
    ("op", "dtype"),
    [*((op, dtype) for op in UPDATES for dtype in (torch.int32, torch.int64)), ("add", torch.float32)],
    ids=str,
)
def test_atomics(props, op, dtype, returns):
    x, values, out = (torch.randint(-2, 3, (512,)).to(dtype) for _ in range(3))
    places, before = torch.randperm(512), x.clone()
    props.start(update, (2,), x, places.int(), values, out, OP=op, RETURNS=returns)
    assert torch.equal(x[places], UPDATES[op](before[places], values))
    assert not returns or torch.equal(out, before[places])
    assert not findings(props)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_atomics_on_one_address_take_turns_and_do_not_race(props, dtype):
    x, out, places = torch.zeros(64, dtype=dtype), torch.zeros(512, dtype=dtype), torch.arange(512).int() % 64 // 2
    props.start(update, (2,), x, places, torch.ones_like(out), out, OP="add", RETURNS=True)
    assert x.tolist() == [16] * 32 + [0] * 32
    assert sorted(out[places == 5].tolist()) == list(range(16))
    assert not findings(props)


def test_an_atomic_races_with_a_plain_read(props):
    x = torch.zeros(512, dtype=torch.int32)
    props.start(update, (2,), x, torch.arange(512).int().flip(0), x, x.clone(), OP="xchg", RETURNS=False)
    assert "race: read against a write" in findings(props)


def test_the_last_arrival_may_read_what_the_others_wrote(props):
    assert run_last_arrival(props)
    assert not findings(props)


@pytest.mark.parametrize("fault", ["relaxed", "release", "an earlier arrival", "no wait for stores"])
def test_a_hand_over_that_is_not_ordered_is_found(props, fault):
    """The sum is right here, since the programs run in step."""
    if fault == "no wait for stores":
        props.edit = without(r"s_waitcnt_vscnt.*|s_waitcnt vmcnt\(0\).*(?=\s+(\.loc.*\s+)?\w+_atomic)")
    order = fault if fault in ("relaxed", "release") else "acq_rel"
    assert run_last_arrival(props, order, last=2 if fault == "an earlier arrival" else 3)
    assert "global (partials) race" in findings(props)
