"""Prompt processing speed: `python bench/pp.py --len 16384`. The same as `tritonkern bench pp`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tritonkern.tools.cli import main

    sys.exit(main(["bench", "pp", *sys.argv[1:]]))
