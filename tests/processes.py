"""Triton compiles kernels, and tells their variants apart, only in a process that starts without its interpreter."""

import os
import subprocess
import sys


def run_without_interpreter(*arguments, **variables):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
