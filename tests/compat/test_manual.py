import re

import pytest


def test_the_examples_run(references, pytestconfig, monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    examples = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / "docs/backends.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), scope := {})
    assert scope["y"].shape == (2, 64) and scope["patch"].patched
