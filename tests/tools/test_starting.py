"""What a new process imports, and what it says with no Triton."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments, first=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*first, ROOT]))}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture
def no_triton(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    return [tmp_path]


@pytest.mark.parametrize("command", ["-m tritonkern", "bench/pp.py", "bench/tg.py", "bench/ops.py dense"])
def test_no_triton_is_one_line(no_triton, command):
    done = python(*command.split(), first=no_triton)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and done.stderr.endswith("pip install triton\n")


def test_no_triton_is_an_import_error_at_the_first_name(no_triton):
    last = python("-c", "from tritonkern import matmul", first=no_triton).stderr.splitlines()[-1]
    assert last.startswith("ImportError: tritonkern needs Triton")
