import os
import stat
from pathlib import Path

import pytest

from tritonkern.runtime.writing import ANY_FILE, check_output, json_kind, write_text, writing

NOTE = json_kind("note", lambda fields: "note" in fields)
OLD, NEW = '{"note": 1}', '{"note": 2}'


@pytest.fixture
def path(tmp_path):
    (tmp_path / "note").write_text(OLD)
    return tmp_path / "note"


@pytest.mark.parametrize("content", [b"GGUF\3\0\0\0", b'{"inner": {"note": 1}}', b'[{"note": 1}]', b"{\xff"])
def test_a_file_of_another_kind_is_kept(path, content):
    path.write_bytes(content)
    with pytest.raises(FileExistsError, match="it is no note"):
        write_text(path, NOTE, NEW)
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", ["", OLD, f"\ufeff\r\n{OLD}\r\n"])
def test_an_empty_file_or_one_of_the_same_kind_is_replaced(path, content):
    path.write_text(content, "utf-8")
    write_text(path, NOTE, NEW)
    assert path.read_text() == NEW


def test_an_input_is_known_under_any_name(path, tmp_path):
    (tmp_path / "soft").symlink_to("note")
    (tmp_path / "hard").hardlink_to(path)
    (tmp_path / "here").symlink_to(".")
    for output, other in ("note", "note"), ("soft", "note"), ("note", "soft"), ("hard", "note"), ("here/new", "new"):
        with pytest.raises(FileExistsError, match="the same run uses it"):
            check_output(tmp_path / output, NOTE, [tmp_path / other])


def test_what_cannot_be_written_is_refused_ahead(path, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for output in tmp_path, path / "below", tmp_path / "loop":
        with pytest.raises(OSError, match=output.name):
            check_output(output, ANY_FILE)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    with pytest.raises(KeyboardInterrupt), writing(path, NOTE) as draft:
        draft.write_text("{")
        raise KeyboardInterrupt
    assert (path.read_text(), list(path.parent.iterdir())) == (OLD, [path])


@pytest.mark.parametrize("target", ["note", "absent/new"])
def test_a_link_is_written_through(path, target):
    (link := path.with_name("link")).symlink_to(target)
    write_text(link, NOTE, NEW)
    assert link.is_symlink() and (path.parent / target).read_text() == NEW


def test_a_fifo_is_written_through(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(fifo, NOTE, NEW)
        assert fifo.is_fifo() and reader.read() == NEW


def test_a_device_is_written_through():
    reader, terminal = os.openpty()
    with open(reader, "rb", 0) as screen, open(terminal, "rb"):
        write_text(Path(os.ttyname(terminal)), NOTE, NEW)
        assert screen.read(len(NEW)) == NEW.encode()


def test_a_redirected_descriptor_keeps_its_other_output(path):
    with path.open("wb", 0) as stdout:
        stdout.write(b"before ")
        write_text(Path(f"/dev/fd/{stdout.fileno()}"), NOTE, NEW)
        stdout.write(b" after")
    assert path.read_text() == f"before {NEW} after"


def test_the_mode_is_the_old_files_or_the_umasks(path):
    path.chmod(0o604)
    umask = os.umask(0o027)
    try:
        for output, mode in (path, 0o604), (path.with_name("new"), 0o640):
            with writing(output, NOTE) as draft:
                draft.chmod(0o600)
            assert stat.S_IMODE(output.stat().st_mode) == mode
    finally:
        os.umask(umask)
