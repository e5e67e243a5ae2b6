"""Measure the engine's scheduling, controls and lookup drafts: `python bench/engine.py MODEL`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tritonkern.tools.cli import run_program

    sys.exit(run_program("engine.py", "bench.serving.engine_command:run", None))
