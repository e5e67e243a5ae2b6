"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.models import MODELS
from tritonkern.synthetic.model import write_gguf

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.fixture
def run_examples(references, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(page):
        examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        exec("\n".join(examples), scope := {})
        return scope

    return run


def test_readme(run_examples):
    write_gguf(MODELS["nemotron-tiny"](), Path("model.gguf"))
    scope = run_examples("README.md")
    assert scope["y"].shape == (1, 100, 4, 64) and scope["state"].shape == (1, 4, 64, 128)


def test_matmul_page(run_examples):
    assert run_examples("docs/matmul.md")["y"].shape == (5, 128)


def test_backends_page(run_examples):
    pytest.importorskip("transformers")
    scope = run_examples("docs/backends.md")
    assert scope["y"].shape == (2, 64) and scope["patch"].patched


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
