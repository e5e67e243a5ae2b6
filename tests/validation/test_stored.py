"""The three stored formats: a frozen file of each version is read, and a damaged one is named."""

import json
import math
import os
import pwd
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st

from tritonkern.files.model_file import ModelFile, TensorInfo
from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles import Gemm, Tile, choose, default_choice, with_tuning
from tritonkern.runtime import tuning
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.validation.check.baseline import Baseline
from tritonkern.validation.check.report import Report

FROZEN, CARD = Path(__file__).parent / "version_1", KNOWN_DEVICES["gfx90a"]


def model(last_byte=3, width=4):
    keys, tensors = {"general.architecture": "llama", "llama.width": width}, {"w": TensorInfo("w", Type.F32, (1,))}
    return ModelFile("one", keys, tensors, lambda *_: torch.tensor([0, 1, 2, last_byte], dtype=torch.uint8))


def read_tuning(path):
    tuning.read_tuning.cache_clear()
    choose.cache_clear()
    return tuning.read_tuning(CARD)


READERS = {"tuning": read_tuning, "report": Report.read, "baseline": lambda path: Baseline.read(path, model())}


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Where the frozen tuning file belongs. It serves for the other formats too."""
    monkeypatch.setenv(tuning.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    yield tmp_path / "gfx90a-104-triton-3.6.0.json"
    tuning.read_tuning.cache_clear()
    choose.cache_clear()


def test_version_1_of_the_tuning_file_is_used(path):
    path.write_bytes((FROZEN / "tuning.json").read_bytes())
    read_tuning(path)
    dense, routed = Gemm(1, 1, 0, 4096, 4096, "f16"), Gemm(384, 2, 8, 4096, 4096, "f16")
    for gemm in (dense._replace(tokens=tokens) for tokens in range(1, 65)):
        tokens = default_choice(CARD, gemm, None, Type.Q4_K)[0].block_m
        assert choose(CARD, gemm, None, Type.Q4_K) == (Tile(tokens, 64, 128, 4, 3, 4, 0, 16), Split(split_k=4))
    for gemm in (dense._replace(tokens=tokens) for tokens in (1025, 16384)):
        assert choose(CARD, gemm, None, Type.Q4_K) == (Tile(256, 64, 32, 8, 1, 3, 0, 1), Split(stream_k_programs=312))
    assert choose(CARD, routed, None, Type.Q4_K) == (Tile(128, 32, 32, 2, 1, 2, 0, 1), Split())
    for props, gemm, stream_k, ggml_type in (
        (CARD, dense, None, Type.Q6_K),
        (CARD, dense, None, Type.Q8_0),
        (CARD, dense, False, Type.Q4_K),
        (CARD, dense._replace(compute_dtype="q8_1"), None, Type.Q4_K),
        (CARD, dense._replace(tokens=1024), None, Type.Q4_K),
        (KNOWN_DEVICES["gfx1151"], dense, None, Type.Q4_K),
    ):
        assert choose(props, gemm, stream_k, ggml_type) == default_choice(props, gemm, stream_k, ggml_type)


def test_a_tuning_file_cannot_change_the_block_m_of_an_moe_tile(path):
    tuning.write_tuning(CARD, {"Q4_K 8x4096x4096 tile 128": tuning.Tuned({"block_m": 32, "block_n": 16})})
    assert choose(CARD, Gemm(384, 2, 8, 4096, 4096, "f16"), None, Type.Q4_K)[0][:2] == (128, 16)


def test_tuning_runs_at_once_keep_all_their_entries(path):
    def tune(run):
        for job in range(8):
            tuning.write_tuning(CARD, {f"{run} {job}": tuning.Tuned({}, finished=True)})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(tune, range(3)))
    tuning.write_tuning(CARD, {"0 0": tuning.Tuned({"block_n": 16})})
    assert read_tuning(path) == {
        f"{run} {job}": tuning.Tuned({}, finished=True) for run in range(3) for job in range(8)
    }


def test_a_user_with_no_home_gets_the_default_tiles(path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", tuning.FOLDER_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert read_tuning(path) == {}
    with pytest.raises(ValueError, match="set TRITONKERN_TUNING_DIR"):
        tuning.write_tuning(CARD, {})


def test_another_triton_has_its_own_file(path, monkeypatch):
    path.write_bytes((FROZEN / "tuning.json").read_bytes())
    monkeypatch.setattr(triton, "__version__", "3.9.0")
    assert read_tuning(path) == {}
    path.rename(tuning.tuning_path(CARD))
    with pytest.raises(ValueError, match="another card or another Triton"):
        read_tuning(path)


def test_version_1_of_the_report_is_read():
    report = Report.read(FROZEN / "report.json")
    assert report.named("FAIL") == ["delta_scan"]
    assert "0.0024" in report.markdown() and report.markdown().endswith("1 pass, 1 FAIL, 1 skip")


def test_version_1_of_the_baseline_is_read_and_pinned_to_its_model():
    baseline = Baseline.read(FROZEN / "baseline.json", model())
    assert baseline.answered == {"known answer: capital": True}
    same = torch.tensor([[0.5, 0.25, 0.125, 0.125], [0.125, 0.125, 0.25, 0.5]]).log()
    assert baseline.predictions.agreement(same) == 1 and abs(baseline.predictions.divergence(same + 3)) < 1e-6
    # From (1/2, 1/4, the rest 1/4) to (1/4, 1/4, the rest 1/2).
    assert baseline.predictions.divergence(torch.zeros(2, 4)) == pytest.approx(math.log(2) / 4)
    assert baseline.predictions.agreement(same[[0, 0]]) == 0.5
    for other in model(last_byte=4), model(width=5):
        with pytest.raises(ValueError, match=r"baseline\.json is of the model \w{12}, but one is"):
            Baseline.read(FROZEN / "baseline.json", other)


@pytest.mark.parametrize("kind", READERS)
def test_a_damaged_file_is_named(path, kind):
    text = (FROZEN / f"{kind}.json").read_bytes()
    wrong_value = {"tuning": (b'"rows": 64', b'"rows": 63'), "report": (b"FAIL", b"?"), "baseline": (b"[1, 2]", b"[1]")}
    for damaged, cause in (
        (b"", "not a sound"),
        (text[: len(text) // 2], "not a sound"),
        (b"\xff\x00\x80", "not a sound"),
        (b"[" * 100_000, "not a sound"),
        (b"[]", "is no dict"),
        (text.replace(*wrong_value[kind]), "not a sound"),
        (text.replace(b"tritonkern", b"other"), "its format is"),
        (text.replace(b'"version": 1', b'"version": 2'), "of version 2, and this is version 1"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=cause) as error:
            READERS[kind](path)
        assert str(path) in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("kind", READERS)
@given(data=st.data())
def test_a_missing_or_mistyped_field_is_named(path, kind, data):
    fields = json.loads((FROZEN / f"{kind}.json").read_text())
    name = data.draw(st.sampled_from(list(fields)))
    fields[name] = data.draw(st.sampled_from([None, 7, [[]]]))
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not None}))
    with pytest.raises(ValueError, match=path.name):
        READERS[kind](path)


def test_a_write_that_fails_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    Report({"run": "first"}).write(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError):
        Report({"run": "second"}).write(path)
    assert Report.read(path).setting == {"run": "first"}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("rows", "tokens"), [(1024, 16), (131072, 32)])
def test_a_stored_decode_tile_takes_no_more_than_it_was_checked_with(rows, tokens):
    """The default for 64 tokens is another kind of tile, whose size and serial split-K do not suit the stored one."""
    props, gemm = KNOWN_DEVICES["sm_90"], Gemm(64, 1, 0, rows, 4096, "f16")
    default, _ = default_choice(props, gemm, None, Type.Q4_K)
    tile, split = with_tuning(
        props, gemm, default, tuning.Tuned({"sliced_k": 8, "num_warps": 8, "block_k": 1024, "block_n": 16}, 0)
    )
    assert (default.block_m, tile.block_m, tile.serial_split_k, any(split)) == (64, tokens, 1, False)
