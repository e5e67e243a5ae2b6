"""The reader of machine code, on a listing whose counts are known."""

from types import SimpleNamespace

from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.validation.inspect.inspection import missed_targets
from tritonkern.validation.inspect.machine_code import read_code

LISTING = """
; %bb.0:
	v_mov_b32_e32 v0, 0
.LBB0_1:                                ; =>This Loop Header: Depth=1
                                        ;     Child Loop BB0_3 Depth 2
	v_mfma_f32_16x16x16f16 a[0:3], v[0:1], v[2:3], a[0:3]
	v_mfma_f32_16x16x16f16 a[0:3], v[0:1], v[2:3], a[0:3]
	v_mfma_f32_16x16x16f16 a[0:3], v[0:1], v[2:3], a[0:3]
.LBB0_2:                                ;   in Loop: Header=BB0_3 Depth=2
	v_and_b32_e32 v0, 15, v0
	s_barrier
.LBB0_3:                                ;   Parent Loop BB0_1 Depth=1
                                        ; =>  This Inner Loop Header: Depth=2
	.loc	3 20 0                          ; reading.py:20:0
	buffer_load_dwordx4 v[0:3], v4, s[0:3], 0 offen
	global_load_ushort v0, v[0:1], off
	.loc	2 30 0 is_stmt 0                ; loop.py:30:0
	global_load_b128 v[0:3], v[0:1], off
	ds_read_b128 v[0:3], v4
	v_pk_fma_f16 v0, v0, v1, v2
	v_mfma_f32_32x32x8f16 a[0:15], v[0:1], v[2:3], a[0:15]
	v_mfma_f32_16x16x16bf16_1k a[0:3], v[0:1], v[2:3], a[0:3]
	s_cbranch_scc1 .LBB0_2
; %bb.4:                                ;   in Loop: Header=BB0_1 Depth=1
	v_mov_b32_e32 v0, 0
	s_cbranch_scc1 .LBB0_1
; %bb.5:
	s_endpgm
.Lfunc_end0:
; Occupancy: 4
    .private_segment_fixed_size: 28
    .sgpr_count:     72
    .vgpr_count:     128
    .vgpr_spill_count: 7
"""


def test_counts_the_inner_loop_wherever_its_blocks_lie():
    kernel = SimpleNamespace(asm={"amdgcn": LISTING}, metadata=SimpleNamespace(shared=30000, num_warps=4))
    code = read_code(kernel, "gfx90a")
    assert code[:6] == (128, 72, 7, 28, 30000, 2)
    assert code.instructions == {"matrix": 2, "vector": 2, "lds": 1, "memory": 3, "barrier": 1, "scalar": 1}
    assert (code.loads, code.weight_loads) == ({128: 2, 16: 1}, {128: 1, 16: 1})
    assert code.matrix_share == (64 + 32) / (64 + 32 + 2 * 4)


def test_names_each_missed_target():
    good = {"kernel": "matmul_kernel", "role": "prefill-matmul", "format": "Q4_K", "constants": {"BLOCK_M": 16}}
    good |= {"spills": 0, "scratch_bytes": 0, "lds_bytes": 65536, "matrix_share": 0.75, "matrix_cycles": 0}
    good |= {"wide_weight_loads": True, "cycles_per_byte": 0.4, "memory_cycles_per_byte": 0.43}
    for change, missed in (
        ({}, []),
        ({"role": "decode-matmul"}, []),
        ({"format": "Q2_K", "matrix_share": 0.5}, []),
        ({"spills": 1, "lds_bytes": 65537, "matrix_share": 0.749}, ["spills", "lds", "matrix share"]),
        ({"role": "decode-matmul", "wide_weight_loads": False}, ["narrow loads"]),
        ({"role": "decode-matmul", "cycles_per_byte": 0.5}, ["cycles per byte"]),
        ({"role": "scan", "kernel": "ssd_scan_kernel"}, ["no matrix instructions"]),
    ):
        assert missed_targets(good | change, KNOWN_DEVICES["gfx90a"]) == missed
