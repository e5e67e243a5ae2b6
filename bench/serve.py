"""Put one load on our server, llama-server and the bare engine: `python bench/serve.py MODEL --llama DIR`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tritonkern.tools.cli import run_program

    sys.exit(run_program("serve.py", "bench.serving.command:run", None))
