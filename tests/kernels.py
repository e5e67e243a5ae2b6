import ast
from pathlib import Path

import tritonkern


def kernels_of_the_package():
    """The functions that call `pdl_wait` before any load of their own."""
    for path in Path(tritonkern.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef):
                before, call, _ = ast.unparse(node.body[ast.get_docstring(node) is not None :]).partition("pdl_wait(")
                if call and "tl.load(" not in before:
                    yield node.name
