"""Measure whole models beside their peers: `python bench/session.py SPEC.toml --out DIR`. See docs/protocol.md."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from bench.protocol.launcher import main

    sys.exit(main())
