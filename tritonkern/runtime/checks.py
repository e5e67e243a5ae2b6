"""Argument checks for public functions. A message names the argument, what it is and what was expected."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32, torch.int64)


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int | str] | None = None,
    dtypes: Sequence[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """In `shape`, a number must match and a string names a size that is free."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {' or '.join(map(str, dtypes))}")
    if shape is not None and not _fits(value.shape, shape):
        raise ValueError(f"{name} has shape {list(value.shape)}; expected [{', '.join(map(str, shape))}]")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}, where the other arguments are")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} needs a gradient, but tritonkern is for inference: call it under torch.no_grad()")


def _fits(actual: Sequence[int], expected: Sequence[int | str]) -> bool:
    """These run on every call, so equal shapes skip the loop, and the loop is no generator."""
    if not is_compiling() and actual == expected:
        return True
    if len(actual) != len(expected):
        return False
    for axis, wanted in enumerate(expected):  # noqa: SIM110
        if type(wanted) is not str and actual[axis] != wanted:
            return False
    return True


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}") from None


def as_count(name: str, value: Any) -> int:
    if (number := as_integer(name, value)) < 0:
        raise ValueError(f"{name} is {number}; expected a whole number, 0 or more")
    return number


def as_number(name: str, value: Any) -> float:
    if not isinstance(value, str | bytes | bytearray):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)
    raise TypeError(f"{name} must be a number, not {type(value).__name__}")


def as_token_ids(name: str, values: Any) -> list[int]:
    """From any flat collection of integers. Bytes would pass for one, but they are text."""
    if isinstance(values, str | bytes | bytearray | memoryview | Mapping):
        raise TypeError(f"{name} must be token ids, not {type(values).__name__}")
    try:
        return list(map(operator.index, values.tolist() if isinstance(values, Tensor) else values))
    except TypeError as error:
        raise TypeError(f"{name} must be token ids, a flat sequence of integers: {error}") from None
