"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

from tests.models import smallest_nemotron
from tests.processes import run_without_interpreter
from tritonkern import Model
from tritonkern.synthetic.model import write_gguf

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_gguf(smallest_nemotron(), (folder := tmp_path_factory.mktemp("manual")) / "model.gguf")
    return folder


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_examples(page, folder, request, monkeypatch):
    """A page's examples are one script. The emulator's needs compiled kernels, and so a process of its own."""
    if page.name == "emulator.md":
        done = run_without_interpreter("-c", examples_of(page), TRITON_INTERPRET="off")
        assert done.returncode == 0, done.stderr
        return
    if page.name == "backends.md":
        pytest.importorskip("transformers")
    request.getfixturevalue("references")
    monkeypatch.chdir(folder)
    exec(examples_of(page), scope := {})
    results = [value for value in scope.values() if torch.is_tensor(value) or isinstance(value, Model)]
    assert results and all(value.isfinite().all() for value in filter(torch.is_tensor, results))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
