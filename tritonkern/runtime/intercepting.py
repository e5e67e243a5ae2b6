"""Lets a caller see every op call in its thread, and decide what runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Op(NamedTuple):
    """A registered op. Its three functions take the `parameters` in their order."""

    name: str
    parameters: tuple[str, ...]
    mutates: tuple[str, ...]
    launcher: Callable[..., Any]
    reference: Callable[..., Any]
    fake: Callable[..., Any]


Interceptor = Callable[[Op, dict[str, Any]], Any]

interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@contextmanager
def intercepting(function: Interceptor) -> Iterator[None]:
    """Each op call returns `function(op, arguments by name)` instead."""
    token = interceptor.set(function)
    try:
        yield
    finally:
        interceptor.reset(token)
