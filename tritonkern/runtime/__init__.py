"""What every op stands on: device properties, registration, launching, compiling, argument checks and errors."""

try:
    import triton
except ModuleNotFoundError as error:
    raise ImportError("tritonkern needs Triton, which CPU builds of torch do not bring: pip install triton") from error

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(
        f"tritonkern needs Triton 3.6 or newer, not {triton.__version__}: install torch 2.10 or newer for your GPU, "
        "which brings its own Triton"
    )
