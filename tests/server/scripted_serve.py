"""The command line on a scripted model. Loading waits for a line of input if the model is "slow"."""

import ctypes
import sys
import time

from tests.server.families import FAMILIES, family_model, family_script, prompt_of
from tritonkern.tools import serve
from tritonkern.tools.cli import main


def script(request):
    return [ord("a")] * 10**6 if prompt_of(request) == "endless" else family_script(FAMILIES["qwen3.5"])(request)


def load(path, **_):
    if path == "slow":
        input()
    model = family_model("qwen3.5", script, context=10**6)
    step = model.engine.step

    def failing_step():
        prompt = prompt_of(model.engine.added[-1])
        if prompt == "hang":
            ctypes.PyDLL(None).sleep(600)  # with the GIL held
        if prompt == "fault":
            raise RuntimeError("HIP error: an illegal memory access")
        if prompt == "endless":
            time.sleep(0.02)  # or it would outrun its reader
        return step()

    model.engine.step = failing_step
    return model


if __name__ == "__main__":
    serve.load, serve.open_model = load, str
    sys.exit(main())
