"""Unfinished downloads are refused, and a model's own zeros are not."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFWriter, quants
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models import load_quickly, resized
from tritonkern.files import upload as streaming
from tritonkern.files.header import read_header
from tritonkern.files.model_file import open_model
from tritonkern.runtime.errors import ModelFileError
from tritonkern.synthetic.model import write_gguf

SHAPES = {
    "token_embd.weight": (96, 1024),
    "blk.0.attn_norm.weight": (1024,),
    "blk.0.ffn_up.weight": (64, 1024),
    "blk.0.ffn_down.bias": (2048,),
    "blk.0.ffn_up_exps.weight": (3, 16, 1024),
    "output.weight": (96, 1024),
}


def write(path, kind=Type.Q8_0, zeros=(), alignment=32, **options):
    random, writer = np.random.default_rng(0), GGUFWriter(path, "llama", **options)
    writer.add_custom_alignment(alignment)
    for name, shape in SHAPES.items():
        values, own_kind = random.normal(size=shape).astype(np.float32), kind if len(shape) > 1 else Type.F32
        for index in [index for each, index in zeros if each == name]:
            values[index] = 0
        writer.add_tensor(name, quants.quantize(values, own_kind), raw_dtype=own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def punch(path, start, stop=None):
    data = np.fromfile(path, np.uint8)
    data[start:stop] = 0
    data.tofile(path)


def position(path, name):
    return next(at for info, at in read_header(path).tensors if info.name == name)


def read_all(path):
    file = open_model(path)
    return sum(file.read(name, "cpu").numel() for name in file.tensors)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 16 << 10)
    return tmp_path / "model.gguf"


def test_a_missing_second_half_is_refused_at_opening(path):
    punch(write(path), path.stat().st_size // 2)
    with pytest.raises(ModelFileError, match=r"is incomplete: from tensor 'blk\.0\.ffn_up\.weight' on"):
        open_model(path)


@settings(max_examples=60)
@given(st.sampled_from([Type.Q8_0, Type.Q4_0, Type.BF16, Type.F32]), st.floats(0, 1), st.integers(1, 16))
def test_a_hole_anywhere_is_refused(path, kind, where, pages):
    pages_in_file = write(path, kind).stat().st_size // 4096
    start = 1 + round(where * (pages_in_file - pages - 1))
    punch(path, start * 4096, (start + pages) * 4096)
    with pytest.raises(ModelFileError, match="is incomplete: from tensor '"):
        read_all(path)


def test_holes_that_end_with_rows(path):
    punch(write(path), position(path, "blk.0.attn_norm.weight"))
    with pytest.raises(ModelFileError, match=r"incomplete: from tensor 'blk\.0\.attn_norm\.weight'"):
        read_all(path)
    punch(write(path, Type.F16, alignment=4096), 64 << 10, 128 << 10)
    with pytest.raises(ModelFileError, match=r"incomplete: from tensor 'token_embd\.weight'"):
        read_all(path)


@pytest.mark.parametrize("hole", [(0, None), (60, None), (9000, None), (9000, 20000)])
def test_a_later_part_is_named(path, hole):
    write(path, split_max_tensors=2)
    first, second, _ = sorted(path.parent.iterdir())
    punch(second, *hole)
    with pytest.raises(ModelFileError, match=f"{second.name} .*incomplete"):
        read_all(first)


HONEST = {
    "padding rows": [("token_embd.weight", np.s_[70:]), ("output.weight", np.s_[70:])],
    "unused tokens": [("token_embd.weight", np.s_[:9]), ("token_embd.weight", np.s_[20:60])],
    "a bias": [("blk.0.ffn_down.bias", ...)],
    "a layer turned off": [("blk.0.ffn_up.weight", ...), ("blk.0.ffn_down.bias", ...)],
    "a pruned expert": [("blk.0.ffn_up_exps.weight", 1)],
    "padded rows and columns": [("blk.0.ffn_up.weight", np.s_[40:]), ("blk.0.ffn_up.weight", np.s_[:, 800:])],
    "a sparse matrix": [("output.weight", np.s_[1::2]), ("output.weight", np.s_[:, 5:])],
}


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.F16, Type.F32])
@pytest.mark.parametrize("zeros", HONEST)
def test_a_models_own_zeros_load(path, kind, zeros):
    expected = sum(info.nbytes for info, _ in read_header(write(path, kind, HONEST[zeros])).tensors)
    assert read_all(path) == expected


def test_loading_refuses_a_hole(path, device):
    write_gguf(resized("llama-tiny", pattern="*"), path)
    start = position(path, "blk.0.ffn_down.weight") + 1000
    punch(path, start, start + 8192)
    with pytest.raises(ModelFileError, match=r"incomplete: from tensor 'blk\.0\.ffn_down\.weight'"):
        load_quickly(path, device)
