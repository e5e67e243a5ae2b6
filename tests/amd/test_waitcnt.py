"""The rules of `s_waitcnt`, on a few lines of assembly each. These need no compiler."""

import pytest

from tests.amd.emulator.errors import FaultError
from tests.amd.emulator.machine import Program

LOAD_1, LOAD_2 = "global_load_b32 v1, v0, s[0:1]", "global_load_b32 v2, v0, s[0:1]"
STORE, SCALAR = "global_store_b32 v0, v3, s[0:1]", "s_load_b32 s4, s[0:1], 0x0"
LDS_1, LDS_2, USE_1 = "ds_load_b32 v1, v0", "ds_load_b32 v2, v0", "v_mov_b32 v5, v1"


def is_accepted(arch, lines):
    text = "\n".join([f'.amdgcn_target "amdgcn-amd-amdhsa--{arch}"', *lines, "s_endpgm", ".amdhsa_kernel test"])
    try:
        Program(text)
    except FaultError:
        return False
    return True


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1151"])
@pytest.mark.parametrize(
    ("accepted", "lines"),
    [
        (False, [LOAD_1, USE_1]),
        (False, [LOAD_1, "s_waitcnt lgkmcnt(0)", USE_1]),
        (True, [LOAD_1, LOAD_2, "s_waitcnt vmcnt(1)", USE_1]),
        (False, [LOAD_2, LOAD_1, "s_waitcnt vmcnt(1)", USE_1]),
        (False, [LOAD_1, "v_mov_b32 v1, 0"]),
        (True, [LOAD_1, LOAD_1]),
        (False, [LOAD_1, LDS_1]),
        (False, [SCALAR, SCALAR]),
        (True, [LDS_1, LDS_2, SCALAR, "s_waitcnt lgkmcnt(1)", USE_1]),
        (False, [LDS_1, SCALAR, "s_waitcnt lgkmcnt(1)", USE_1]),
        (False, [SCALAR, "s_load_b32 s5, s[0:1], 0x0", "s_waitcnt lgkmcnt(1)", "s_mov_b32 s6, s4"]),
        (True, [SCALAR, "s_waitcnt lgkmcnt(0)", "s_mov_b32 s6, s4"]),
        (False, ["ds_store_b32 v0, v1", "s_barrier"]),
        (True, ["ds_store_b32 v0, v1", "s_waitcnt lgkmcnt(0)", "s_barrier"]),
        (False, ["global_atomic_add_u32 v1, v0, v2, s[0:1] glc", USE_1]),
        (False, [LOAD_1, "s_cbranch_scc1 .LBB0_1", "s_waitcnt vmcnt(0)", ".LBB0_1:", USE_1]),
        (False, [LOAD_1, "s_cbranch_scc1 .LBB0_1", LOAD_2, ".LBB0_1:", "s_waitcnt vmcnt(1)", USE_1]),
        (False, [".LBB0_1:", USE_1, LOAD_1, "s_cbranch_scc1 .LBB0_1"]),
        (True, [".LBB0_1:", "s_waitcnt vmcnt(1)", USE_1, LOAD_1, LOAD_2, "s_cbranch_scc1 .LBB0_1"]),
    ],
)
def test_rules_of_both_cards(arch, accepted, lines):
    assert is_accepted(arch, lines) == accepted


def test_only_gfx90a_counts_stores_with_loads():
    lines = [LOAD_1, STORE, "s_waitcnt vmcnt(1)", USE_1]
    assert is_accepted("gfx90a", lines)
    assert not is_accepted("gfx1151", lines)


def test_gfx11_may_use_one_half_while_the_other_loads():
    load = "global_load_d16_hi_b16 v1, v0, s[0:1]"
    assert is_accepted("gfx1151", [load, "v_mov_b16 v5.l, v1.l"])
    assert not is_accepted("gfx1151", [load, "v_mov_b16 v5.l, v1.h"])
