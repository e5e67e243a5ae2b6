"""Renders a model's Jinja chat template. The template is a stranger's program, so it runs in a sandbox."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

from tritonkern.runtime.errors import ModelFileError

Message = Mapping[str, Any]

MAX_TEMPLATE_LENGTH = 1 << 18
MAX_LENGTH = 1 << 25
# A step is a turn of a loop or a call. The allowance grows with the conversation.
STEPS, STEPS_PER_MESSAGE = 200_000, 2_000


class ChatTemplate:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_LENGTH:
            raise ModelFileError(
                f"the chat template has {len(source):,} characters; the limit is {MAX_TEMPLATE_LENGTH:,}"
            )
        self._sandbox = _Sandbox()
        try:
            tree = _Metering().visit(self._sandbox.parse(source)).set_environment(self._sandbox)
            self._template = self._sandbox.from_string(tree)
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise ModelFileError(f"the chat template does not compile: {_one_line(error)}") from error

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The conversation as text, ending where the assistant's reply starts."""
        _check_messages(messages)
        steps = iter(range(STEPS + STEPS_PER_MESSAGE * len(messages)))
        given = {"add_generation_prompt": True, **variables, "messages": list(messages), _STEPS_LEFT: steps}
        pieces, length = [], 0
        try:
            for piece in self._template.generate(given):
                pieces.append(piece)
                _check_length(length := length + len(piece))
        except Exception as error:  # A template can raise whatever Python's operators and Jinja's filters can.
            raise ValueError(f"the chat template failed: {_one_line(error)}") from error
        return "".join(pieces)


def _check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple):
        raise TypeError(f"messages must be a list, not {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"message {index} must be a dict, not {type(message).__name__}")
        if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
            raise ValueError(f'message {index} needs a "role" and a "content"; it has {list(message)}')


def _one_line(error: Exception) -> str:
    return " ".join(str(error)[:300].split()) or type(error).__name__


# No template can spell this variable.
_STEPS_LEFT = "steps left"


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with the whitespace rules and helpers of transformers, for which templates are written."""

    intercepted_binops = frozenset({"+", "*", "**"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, finalize=_bounded, extensions=[loopcontrols, _Generation]
        )
        self.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))
        self.filters.update(tojson=_to_json, metered=_metered, bounded=_bounded)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _step(context)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            raise SecurityError("powers are not allowed")
        if operator == "*":
            sizes = [len(side) if isinstance(side, Sized) else abs(side) for side in (left, right)]
            _check_length(sizes[0] * sizes[1])
        return _bounded(super().call_binop(context, operator, left, right))


class _Metering(NodeTransformer):
    """Jinja has no hook for loops or for `~`, so their values are passed through a filter."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = nodes.Filter(node.iter, "metered", [], [], None, None, lineno=node.lineno)
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "bounded", [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _step(context: Context) -> None:
    if next(context[_STEPS_LEFT], None) is None:
        raise SecurityError("it takes too many steps")


@pass_context
def _metered(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step(context)
        yield item


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise SecurityError(f"it makes a value larger than {MAX_LENGTH:,}")


def _bounded(value: Any) -> Any:
    if isinstance(value, Sized):
        _check_length(len(value))
    return value


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
