"""Time single ops beside their peers: `python bench/ops.py dense moe --llama DIR`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tritonkern.tools.cli import run_program

    sys.exit(run_program("ops.py", "bench.operations.command:run", None))
