import os
import struct

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType, GGUFWriter
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models import resized
from tritonkern.files import header
from tritonkern.files import upload as streaming
from tritonkern.files.model_file import open_model
from tritonkern.nets import reader
from tritonkern.runtime.errors import ModelFileError, UnsupportedError
from tritonkern.synthetic.model import write_gguf

RANDOM = np.random.default_rng(0)
TENSORS = {
    "norm": (Type.F32, (5,), RANDOM.integers(0, 256, 20, np.uint8)),
    "dense": (Type.Q8_0, (3, 64), RANDOM.integers(0, 256, (3, 68), np.uint8)),
    "experts": (Type.Q4_K, (2, 7, 512), RANDOM.integers(0, 256, (2, 7, 288), np.uint8)),
}


def write(path, prepare=lambda writer: None, **options):
    """A file from gguf's own writer."""
    writer = GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, (kind, _, data) in TENSORS.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_holds_the_tensors(model, device="cpu"):
    assert list(model.tensors) == list(TENSORS)
    for name, (kind, shape, data) in TENSORS.items():
        info, read = model.tensors[name], model.read(name, device)
        assert (info.name, info.ggml_type, info.shape, info.nbytes) == (name, kind, shape, data.nbytes)
        assert read.device == torch.device(device)
        assert torch.equal(read.cpu(), torch.from_numpy(data))


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + value


def tensor(name=b"w", shape=(32,), kind=Type.F32, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def raw(keys=(), tensors=()):
    """A file put together by hand, with 1 KiB of data."""
    keys = [key(b"general.architecture", GGUFValueType.STRING, string(b"llama")), *keys]
    return b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join([*keys, *tensors]) + bytes(1024)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def parts(path):
    write(path, split_max_tensors=1)
    return sorted(path.parent.iterdir())


def test_tensors(path, device):
    model = open_model(write(path))
    assert (model.name, model.architecture) == ("model.gguf", "llama")
    assert_holds_the_tensors(model, device)
    assert model.read("experts", "meta").shape == (2, 7, 288)
    with pytest.raises(ModelFileError, match="no tensor 'absent'"):
        model.read("absent", device)


def test_every_value_type(path):
    values = {f"UINT{bits}": 2**bits - 1 for bits in (8, 16, 32, 64)}
    values |= {f"INT{bits}": -(2 ** (bits - 1)) for bits in (8, 16, 32, 64)}
    values |= {"FLOAT32": 0.25, "FLOAT64": 0.1, "BOOL": True, "STRING": "héllo"}

    def prepare(writer):
        for name, value in values.items():
            writer.add_key_value(name, value, GGUFValueType[name])
            writer.add_key_value(name + "s", [value] * 3, GGUFValueType.ARRAY, GGUFValueType[name])

    metadata = open_model(write(path, prepare)).metadata
    for name, value in values.items():
        assert (metadata[name], type(metadata[name]), metadata[name + "s"]) == (value, type(value), [value] * 3)


@pytest.mark.parametrize("alignment", [8, 4096])
def test_alignment(path, alignment):
    assert_holds_the_tensors(open_model(write(path, lambda writer: writer.add_custom_alignment(alignment))))


def test_strings_that_are_not_utf8_keep_their_bytes(path):
    path.write_bytes(raw([key(b"tokens", 9, struct.pack("<IQ", 8, 2) + string(b"\xe4\xb8") + string(b"ok"))]))
    tokens = open_model(path).metadata["tokens"]
    assert [token.encode(errors="surrogateescape") for token in tokens] == [b"\xe4\xb8", b"ok"]


def test_staging_buffers_are_reused_only_after_their_copy(path, device, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 37)
    model = open_model(write(path))
    assert model.tensors["experts"].nbytes > 3 * streaming.BUFFERS * streaming.CHUNK_BYTES
    assert_holds_the_tensors(model, device)
    if device.type == "cuda":
        torch.cuda._sleep(100_000_000)  # the copies queue behind this while the readers run ahead
    assert torch.equal(model.read("experts", device).cpu(), torch.from_numpy(TENSORS["experts"][2]))


@pytest.mark.large
def test_a_tensor_past_4_gib(path, device):
    size, start = 5 << 30, raw(tensors=[tensor(shape=(1 << 20, 5 << 10), kind=Type.I8)])[:-1024]
    with path.open("wb") as file:
        file.write(start)
        file.seek(-len(start) % 32 + size - 3, os.SEEK_CUR)
        file.write(b"end")
    assert bytes(open_model(path).read("w", device)[-1, -4:].tolist()) == b"\0end"


def test_a_relative_path_survives_a_change_of_directory(path, monkeypatch):
    monkeypatch.chdir(write(path).parent)
    model = open_model(path.name)
    monkeypatch.chdir("/")
    assert_holds_the_tensors(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 300), "changed"),
        (lambda path: os.utime(path, (0, 0)), "changed"),
        (os.remove, "No such"),
    ],
)
def test_a_file_that_changes_after_opening(path, change, message):
    model = open_model(write(path))
    change(path)
    with pytest.raises(ModelFileError, match=message):
        model.read("experts", "cpu")


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_file(path, small_first_shard):
    write(path, split_max_tensors=2, small_first_shard=small_first_shard)
    assert_holds_the_tensors(open_model(min(path.parent.iterdir())))


def test_split_file_behind_links(parts, tmp_path):
    """The layout of Hugging Face's cache."""
    for index, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / f"blob{index}"))
    assert_holds_the_tensors(open_model(parts[0]))


def test_a_missing_part_is_named(parts):
    parts[1].unlink()
    with pytest.raises(ModelFileError, match=r"part 2 of 3 is missing: .*model-00002-of-00003"):
        open_model(parts[0])


def test_a_later_part_names_the_first(parts):
    with pytest.raises(ModelFileError, match="open the first part, model-00001-of-00003"):
        open_model(parts[2])


def test_a_renamed_part(parts, path):
    with pytest.raises(ModelFileError, match="must be named NAME-00001-of-00003"):
        open_model(parts[0].rename(path))


def test_a_part_in_the_wrong_place(parts):
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(ModelFileError, match="named as part 2 of 3"):
        open_model(parts[0])


def test_parts_that_lack_tensors(parts):
    parts[0].write_bytes(parts[0].read_bytes().replace(b"tensors.count\5\0\0\0\3", b"tensors.count\5\0\0\0\4"))
    with pytest.raises(ModelFileError, match="lists 4 tensors, but its 3 parts hold 3"):
        open_model(parts[0])


def test_paths_that_are_no_file(path):
    with pytest.raises(ModelFileError, match="No such file"):
        open_model(path)
    with pytest.raises(ModelFileError, match=r"is a directory.*model\.gguf"):
        open_model(write(path).parent)
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(ModelFileError, match="is a pipe"):
        open_model(pipe)


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML": b"\n<!DOCTYPE html><title>404</title>",
    "Invalid username": b"Invalid username or password.",
    "old GGML": b"tjgg\3\0\0\0",
    "safetensors": struct.pack("<Q", 8) + b'{"w":{}}',
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1;": b"GGUF" + struct.pack("<III", 1, 0, 0),
    "version 4;": b"GGUF" + struct.pack("<IQQ", 4, 0, 0),
    "no general.architecture": b"GGUF" + struct.pack("<IQQ", 3, 0, 0),
    "lists 1,000,000,000,000 tensors": b"GGUF" + struct.pack("<IQQ", 3, 10**12, 0),
    "lists 1,000,000,000,000 keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 10**12),
    "items in 'k'": raw([key(b"k", 9, struct.pack("<IQ", 8, 2**63))]),
    "header runs past": raw([key(b"k", 8, struct.pack("<Q", 2**63))]),
    "value type 99": raw([key(b"k", 99, b"")]),
    "value type 9": raw([key(b"k", 9, struct.pack("<IQ", 9, 1))]),
    "key 'k' occurs twice": raw([key(b"k", 0, b"\1")] * 2),
    "alignment is 0": raw([key(b"general.alignment", 0, b"\0")]),
    "alignment is 48": raw([key(b"general.alignment", 0, b"\x30")]),
    "must be integers": raw([key(b"split.count", 8, string(b"2"))]),
    "Hadamard": raw([key(b"prism.hadamard.version", 0, b"\1")]),
    "tensors end at byte 1,099,": raw(tensors=[tensor(offset=2**40)]),
    "tensors end at byte 73,786,": raw(tensors=[tensor(shape=(2**32, 2**32))]),
    "not aligned": raw(tensors=[tensor(offset=4)]),
    "overlap": raw(tensors=[tensor(), tensor(b"v", offset=96)]),
    "tensor 'w' occurs twice": raw(tensors=[tensor(), tensor(offset=128)]),
    "5 dimensions": raw(tensors=[tensor(shape=(1,) * 5)]),
    "empty shape": raw(tensors=[tensor(shape=(0, 2**63))]),
    "not whole Q4_K blocks": raw(tensors=[tensor(kind=Type.Q4_K)]),
    "quant type Q4_0_4_4": raw(tensors=[tensor(kind=31)]),
    "quant type number 200": raw(tensors=[tensor(kind=200)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_with_the_cause(path, cause):
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises((ModelFileError, UnsupportedError), match=cause) as caught:
        open_model(path)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


def test_truncation_anywhere(path):
    for size in (write(path).stat().st_size - 1, *range(400, 3, -1)):
        os.truncate(path, size)
        with pytest.raises(ModelFileError, match="truncated"):
            open_model(path)


@pytest.mark.parametrize(("kind", "size"), [(b"\x09\0\0\0\x08", 10**8), (b"\x08", header.MAX_HEADER_BYTES)])
def test_a_damaged_count_in_a_large_file_is_not_followed(path, kind, size):
    path.write_bytes(raw([string(b"k") + kind + bytes(3) + struct.pack("<Q", size)]))
    os.truncate(path, 1 << 28)
    with pytest.raises(ModelFileError, match="limit"):
        open_model(path)


@settings(max_examples=200)
@given(st.dictionaries(st.integers(0, 210), st.integers(0, 255), min_size=1, max_size=3))
def test_a_corrupt_header_is_refused_or_stays_inside_the_file(path, changes):
    data = bytearray(write(path).read_bytes())
    for position, byte in changes.items():
        data[position] = byte
    path.write_bytes(data)
    try:
        model = open_model(path)
    except (ModelFileError, UnsupportedError) as error:
        assert "\n" not in str(error)
    else:
        assert all(model.read(name, "cpu").numpy().tobytes() in data for name in model.tensors)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_large_matrix_is_repacked_in_pieces(device, tmp_path, monkeypatch, on_disk):
    """The embedding's rows end inside a panel, and the experts do not divide into the pieces."""
    monkeypatch.setattr(reader, "REPACK_BYTES", 400_000)
    file = resized("nemotron-tiny", pattern="E", vocabulary=7001, experts=13)
    if on_disk:
        write_gguf(file, tmp_path / "tiny.gguf")
        file = open_model(tmp_path / "tiny.gguf")
    for name in ("token_embd.weight", "blk.0.ffn_up_exps.weight"):
        entry = file.tensors[name]
        weight = reader.Reader(file, device, torch.bfloat16).repacked_in_chunks(entry)
        assert entry.nbytes > reader.REPACK_BYTES and weight.shape == entry.shape
        assert torch.equal(weight.to_blocks(), file.read(name, device))


def test_a_tilde_is_a_home_only_where_no_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, typed in ("~model.gguf", "~model.gguf"), ("~root", "~root"), ("model.gguf", "~/model.gguf"):
        write(tmp_path / name)
        assert open_model(typed).name == name
    with pytest.raises(ModelFileError, match=r"cannot read ~absent\.gguf: No such file"):
        open_model("~absent.gguf")


def test_names_stay_text_in_errors(tmp_path):
    path = write(tmp_path / "a\x1b[2J\n.gguf")
    model = open_model(path)
    path.write_bytes(b"")
    attempts = [lambda: open_model(path), lambda: open_model(tmp_path)]
    for attempt in (*attempts, lambda: model.read("absent", "cpu"), lambda: model.read("norm", "cpu")):
        with pytest.raises(ModelFileError) as caught:
            attempt()
        assert str(caught.value).isprintable() and r"a\x1b[2J" in str(caught.value)
