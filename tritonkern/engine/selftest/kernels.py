"""Holds each kernel variant of a model against its reference, once for each card, driver and Triton."""

import hashlib
import platform
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from tritonkern.engine.plan import Plan
from tritonkern.engine.selftest.ops import Comparison
from tritonkern.engine.warmup import run_every_variant
from tritonkern.nets.decoder import Decoder
from tritonkern.ref.formats import format_of
from tritonkern.runtime.compiling import variant
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.errors import DeviceError
from tritonkern.runtime.intercepting import Op, intercepting
from tritonkern.runtime.internals import source_key
from tritonkern.runtime.launch import Launch, props_at, recording
from tritonkern.runtime.registry import runs_kernels
from tritonkern.runtime.stored import StoredFormat, typed
from tritonkern.runtime.writing import cache_folder

VERDICTS = StoredFormat("tritonkern self-test file", 1, "delete it")
DRIVER_VERSIONS = [Path("/sys/module", name, "version") for name in ("amdgpu", "nvidia")]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _variant_key(launch: Launch, props: DeviceProps) -> str:
    """Changes with the kernel's source, its constants and the types of its arguments."""
    return _digest(source_key(launch.kernel), variant(launch, props)[1:])


class Verdicts:
    """The keys that have passed on one card with this software. A failure is not kept, so the next load tries again.

    The file is only a cache. If it cannot be read or written, the checks run again.
    """

    def __init__(self, props: DeviceProps) -> None:
        modules = [path.read_text() for path in DRIVER_VERSIONS if path.exists()]
        software = torch.__version__, torch.version.hip, triton.__version__, platform.release(), modules
        folder = cache_folder()
        self._path = folder and folder / f"self-test-{props.arch}-{_digest(props, software)}.json"
        self.passed = self._read()

    def _read(self) -> set[str]:
        with suppress(OSError, ValueError):
            if self._path:
                return VERDICTS.read(self._path, lambda fields: {typed(key, str) for key in fields["passed"]})
        return set()

    def save(self) -> None:
        with suppress(OSError):
            if self._path:
                VERDICTS.update(self._path, lambda: {"passed": sorted(self.passed | self._read())})


class _Checker:
    """Compares each op call that would run a variant with no verdict. No other call runs at all."""

    def __init__(self, verdicts: dict[DeviceProps, Verdicts]) -> None:
        self.verdicts, self.undecided = verdicts, set[str]()

    def __call__(self, op: Op, args: dict[str, Any]) -> Any:
        device = next(iter(args.values())).device
        if runs_kernels(device):
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                self._check(op, args, device)
        result = op.fake(*args.values())
        for tensor in (result,) if isinstance(result, Tensor) else result or ():
            if not tensor.is_floating_point():  # it may be used as an index
                tensor.zero_()
        return result

    def _check(self, op: Op, args: dict[str, Any], device: torch.device) -> None:
        props = props_at(device)
        with recording(props) as launches:
            op.launcher(*args.values())
        passed = self.verdicts[props].passed
        names = {_variant_key(launch, props): launch.kernel.__name__ for launch in launches if 0 not in launch.grid}
        if not (new := names.keys() - passed - self.undecided):
            return
        del launches  # and with them the op's results
        try:
            failure = Comparison(op, args).failure()
        except FloatingPointError:  # the model's own fault, which generation reports
            self.undecided |= new
            return
        if failure:
            raise DeviceError(_message(op, args, names.values(), f"{device} ({props.arch})", failure))
        passed |= new


def _message(op: Op, args: dict[str, Any], kernels: Iterable[str], device: str, failure: str) -> str:
    types = args.get("types", [args["ggml_type"]] if "ggml_type" in args else [])
    call = ", ".join([str(list(next(iter(args.values())).shape)), *(format_of(each).type.name for each in types)])
    return (
        f"{device} computes {op.name}({call}) wrongly with Triton {triton.__version__}, in the kernel "
        f"{' or '.join(dict.fromkeys(kernels))}: {failure}. Try another release of Triton or ROCm, and delete Triton's "
        "cache and any tuning file. `tritonkern check` writes a report to send with a bug"
    )


def check_kernels(decoder: Decoder, plan: Plan, launches: dict[DeviceProps, list[Launch]]) -> None:
    """Raises DeviceError if a kernel is wrong. `launches` are the model's variants, by which it is known next time."""
    verdicts = {props: Verdicts(props) for props in launches}
    models = {props: _digest(sorted(_variant_key(each, props) for each in launches[props])) for props in launches}
    if all(models[props] in verdicts[props].passed for props in launches):
        return
    checker = _Checker(verdicts)
    try:
        with intercepting(checker):
            run_every_variant(decoder, replace(plan, graphs=False))
        for props, model in models.items():
            if not checker.undecided:
                verdicts[props].passed.add(model)
    finally:
        for each in verdicts.values():
            each.save()
