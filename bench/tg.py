"""Generation speed, without MTP and with it: `python bench/tg.py`. The same as `tritonkern bench tg`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tritonkern.tools.cli import main

    sys.exit(main(["bench", "tg", *sys.argv[1:]]))
