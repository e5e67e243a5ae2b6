"""Runs every op against its float64 reference."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from tqdm import tqdm

from tritonkern.engine.selftest.transfers import copy_is_sound, replay_is_sound
from tritonkern.mmq import matmul
from tritonkern.mmq.prologue import Rows
from tritonkern.quant import QuantWeight
from tritonkern.ref.accuracy import relative_error
from tritonkern.runtime.compiling import load_ahead
from tritonkern.runtime.device import device_props
from tritonkern.runtime.trees import tree_leaves, tree_map
from tritonkern.validation.cases import Case, Inputs, Sizes
from tritonkern.validation.check.report import FAIL, PASS, Result, at_most, attempt
from tritonkern.validation.layer_cases import layer_cases
from tritonkern.validation.matmul_cases import matmul_cases

GRAPH_WIDTH, GRAPH_MATMULS = 2048, 100


def all_cases(device: torch.device, sizes: Sizes, everything: bool = False) -> Iterator[Case]:
    """Each case's tensors are made when it is reached."""
    inputs = Inputs(device)
    return chain(matmul_cases(inputs, sizes, everything), layer_cases(inputs, sizes))


def _widened(value: Any) -> Any:
    if isinstance(value, QuantWeight):
        return value.to_blocks(), value.ggml_type
    if isinstance(value, Tensor):
        return value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)
    return value


def _floats(tree: Any) -> list[Tensor]:
    leaves = tree_leaves(tree, lambda node: isinstance(node, Rows))
    return [leaf.floats() if isinstance(leaf, Rows) else leaf for leaf in leaves if isinstance(leaf, Rows | Tensor)]


def _error(out: Tensor, expected: Tensor, per_row: bool) -> float:
    if not out.is_floating_point():
        return float((out != expected).double().mean())
    return relative_error(out, expected, per_row)


def check_case(case: Case) -> Iterator[Result]:
    """Arguments are compared too, which catches a stray write. The error of integers is the share that differ."""
    args = [_widened(each) if isinstance(each, QuantWeight) else tree_map(_widened, each) for each in case.args]
    expected, out = case.reference(*args), case.function(*case.args)
    plain = [wide for wide, given in zip(args, case.args, strict=True) if not isinstance(given, QuantWeight)]
    pairs = zip(_floats((out, case.args)), _floats((expected, plain)), strict=True)
    yield at_most(case.label, max(_error(*pair, case.per_row) for pair in pairs), case.tolerance)


def _compile_cases(device: torch.device, sizes: Sizes, everything: bool) -> None:
    props, cases = device_props(device), all_cases(torch.device("meta"), sizes, everything)
    with torch.cuda.device(device):
        load_ahead((launch for case in cases for launch in case.launches(props)), props)


def check_driver(device: torch.device) -> Iterator[Result]:
    """Copies, and a graph of a chain of matmuls against a plain run."""
    yield Result("copies to the GPU and back", PASS if copy_is_sound(torch.device("cpu"), device) else FAIL)
    inputs = Inputs(device)
    w = inputs.weight(Type.Q4_K, GRAPH_WIDTH, GRAPH_WIDTH)

    def chain_of_matmuls(x: Tensor) -> Tensor:
        for _ in range(GRAPH_MATMULS):
            x = matmul(x, w).sin()
        return x

    is_sound = replay_is_sound(chain_of_matmuls, inputs.halves(4, GRAPH_WIDTH))
    yield Result("a graph's replay equals a plain run", PASS if is_sound else FAIL)


def check_ops(device: torch.device, sizes: Sizes, everything: bool = False) -> Iterator[Result]:
    if device.type == "cuda":
        # A kernel that does not compile fails its own case below, which then names it.
        with suppress(Exception):
            _compile_cases(device, sizes, everything)
    for case in tqdm(all_cases(device, sizes, everything), "Checking ops", leave=False, disable=None):
        yield from attempt(case.label, partial(check_case, case))
