"""What importing the package loads, and which way its modules import each other."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tritonkern
from tests.runtime.op_cases import CASES

PACKAGE = Path(tritonkern.__file__).parent
# A folder imports only from its own line and those above.
LAYERS = """
ref
runtime
quant
mmq
recurrent ssd delta
layers
attention
sampling
files
text
cache
nets
engine
model
modules compat server plugins
synthetic timing validation
tools
__init__ __main__ ops
"""
RANKS = {folder: rank for rank, line in enumerate(LAYERS.split("\n")) for folder in line.split()}


def printed_by(script):
    done = subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.stderr == ""
    return set(done.stdout.split())


def test_a_name_loads_only_what_it_needs():
    script = "import sys, tritonkern as tk; assert 'torch' not in sys.modules; tk.matmul; print(*sys.modules)"
    modules = printed_by(script)
    folders = {name.split(".")[1] for name in modules if name.startswith("tritonkern.")}
    assert folders == {"ref", "runtime", "quant", "mmq"}
    assert not {"transformers", "tokenizers", "jinja2", "safetensors"} & modules


def test_one_import_registers_every_op():
    names = printed_by("import torch, tritonkern.ops; print(*torch._C._dispatch_get_all_op_names())")
    assert {name.removeprefix("tritonkern::") for name in names if name.startswith("tritonkern::")} == set(CASES)


def test_every_public_name_resolves():
    assert [getattr(tritonkern, name).__name__ for name in tritonkern.__all__] == tritonkern.__all__
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        _ = tritonkern.absent


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from ([*name, "__init__"][1] for name in names if name[0] == "tritonkern")


def test_imports_point_up_the_layers():
    paths = {*PACKAGE.rglob("*.py"), *(PACKAGE / "ref").glob("*.py")}  # in a checkout, ref is a link
    downward = {
        (str(path.relative_to(PACKAGE)), folder)
        for path in paths
        for folder in imported_folders(path)
        if RANKS.get(folder, RANKS["__init__"]) > RANKS[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    }
    assert sorted(downward) == []
