"""Runs a chat template, which is a stranger's program. Each operation pays from a budget before it runs."""

import html
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tritonkern.text.escaping import STAND_INS, as_key, as_operand, call_method
from tritonkern.text.template_budget import ITEM, NODE, STEP, Budget, shallow_size

# Jinja evaluates constant expressions while it compiles. With no budget that fails, and they run later.
_budget: ContextVar[Budget] = ContextVar("budget")

# A prompt has no use for bytes, and these have costs that their arguments do not show.
_REFUSED_METHODS = {"encode", "to_bytes", "from_bytes", "translate", "striptags", "unescape"}
_COMPARING_TESTS = {"in", "==", "eq", "equalto", "!=", "ne", ">", "gt", "greaterthan", ">=", "ge", "<", "lt"}
_COMPARING_TESTS |= {"lessthan", "<=", "le", "lower", "upper", "filter", "test"}
_NOT_ASCII = re.compile("[\x7f-\ud7ff\ue000-\U0010ffff]+")
_MAX_BITS = 256


def compile_template(source: str) -> Template:
    sandbox = _Sandbox()
    return sandbox.from_string(_Metering().visit(sandbox.parse(source)).set_environment(sandbox))


def run_template(template: Template, variables: Mapping[str, Any], budget: Budget) -> str:
    outer = _budget.set(budget)
    try:
        return budget.join(template.generate(variables))
    finally:
        _budget.reset(outer)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with the whitespace rules and helpers of transformers, for which templates are written."""

    intercepted_binops = frozenset({"+", "-", "*", "/", "//", "%", "**"})

    def __init__(self) -> None:
        extensions = [loopcontrols, _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, finalize=_text, extensions=extensions, optimized=False)
        del self.globals["lipsum"]
        self.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
        # Jinja's own `safe` would make `+` escape the other operand as HTML.
        self.filters.update(tojson=_to_json, trim=_trim, replace=_replace, safe=_text, e=_html, escape=_html)
        self.filters["format"] = lambda layout, *args, **kwargs: _percent(_text(layout), kwargs or args)
        self.filters = {name: _metered_filter(name, function) for name, function in self.filters.items()}
        self.filters.update(_HOOKS)
        self.tests.update({name: _comparing(self.tests[name]) for name in _COMPARING_TESTS})
        self.tests.update(divisibleby=lambda a, b: _remainder(a, b) == 0, even=lambda a: _remainder(a, 2) == 0)
        self.tests.update(odd=lambda a: _remainder(a, 2) == 1)

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins the output of a macro or a block."""
        return _budget.get().join(pieces)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _REFUSED_METHODS and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return super().getitem(obj, _key(argument))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if super().wrap_str_format(value) is None:
            return None
        if value.__name__ == "format_map":
            return lambda fields: _Formatter(self).vformat(value.__self__, (), fields)
        return lambda *args, **kwargs: _Formatter(self).vformat(value.__self__, args, kwargs)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.spend(STEP + ITEM * (len(args) + len(kwargs)))
        if isinstance(function, Macro) or function is Namespace:
            budget.keep(args)
            budget.read(args if function is Namespace else None)
            return super().call(context, function, *args, **kwargs)
        # Jinja passes the variables of the enclosing loop or block along with the arguments.
        named = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
        subject, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        arguments = [*args, *(named[key] for key in sorted(named, key=lambda key: key != "sep"))]
        if function is self.globals["range"]:
            _check_numbers(*args)
        if not isinstance(subject, str):
            budget.before_call(name, subject, arguments)
            return budget.keep(super().call(context, function, *map(as_key, args), **kwargs))
        if name == "join" and args:
            budget.before_call(name, args[0], [subject])
        else:
            budget.before_call(name, subject, arguments)
        return budget.keep(_with_items(call_method(subject, name, *args, **named)))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.spend(STEP // 2)
        if operator == "**":
            raise SecurityError("powers are not allowed")
        if operator == "%" and isinstance(left, str):
            return _percent(left, right)
        _check_numbers(left, right)
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                budget.fit(shallow_size(items) * times if isinstance(times, int) else 0)
        elif operator == "-":
            # The keys of a dict subtract as a set does.
            budget.spend(ITEM * (budget.measure(left) + budget.measure(right)) if shallow_size(left) else 0)
        else:
            budget.fit(shallow_size(left) + shallow_size(right))
        return budget.keep(super().call_binop(context, operator, left, right))


class _Formatter(SandboxedFormatter):
    """Checks the fields of one `str.format`, each after its width is known."""

    size = 0

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return super().convert_field(_budget.get().read(value), conversion)

    def format_field(self, value: Any, format_spec: str) -> Any:
        budget = _budget.get()
        size = ITEM + budget.measure(value) + sum(map(int, re.findall(r"\d+", format_spec)))
        self.size += size
        budget.fit(self.size)
        budget.spend(STEP + size + len(format_spec))
        return super().format_field(value, format_spec)

    def parse(self, format_string: str) -> Iterable[Any]:
        _budget.get().spend(ITEM * len(format_string))
        return super().parse(format_string)


class _Metering(NodeTransformer):
    """Jinja has no hook for these constructs, so their values are passed through filters that no template can name."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        repeats = isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block)
        work = STEP + NODE * sum(1 for _ in node.find_all(nodes.Node)) if repeats else 0
        super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            node.body.insert(0, nodes.ExprStmt(_hook("spend", nodes.Const(work)), lineno=node.lineno))
        if isinstance(node, nodes.For):
            node.iter = _hook("loop over", node.iter)
            node.test = node.test and nodes.And(_hook("spend", nodes.Const(work)), node.test)
        elif isinstance(node, nodes.Compare | nodes.Operand):
            searched = isinstance(node, nodes.Operand) and node.op in ("in", "notin")
            node.expr = _hook("search" if searched else "compare", node.expr)
        elif isinstance(node, nodes.Pair):
            node.key = _hook("key", node.key)
        elif isinstance(node, nodes.Concat):
            return _hook("concat", nodes.List(node.nodes))
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _hook("keep", node)
        elif isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _hook("unpack", node.dyn_args)
        return node


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _hook(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, f"hook {name}", [], [], None, None, lineno=value.lineno or 0)


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters take the environment or the context first.
    first = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.before_call(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return budget.keep(function(*args, **kwargs))

    return metered


def _comparing(test: Any) -> Callable[..., Any]:
    return wraps(test)(lambda *args: test(*map(_operand, args)))


def _with_items(result: Any) -> Any:
    """The pieces of a split string are new values too."""
    if isinstance(result, list | tuple):
        for piece in result:
            _budget.get().keep(piece)
    return result


def _operand(value: Any) -> Any:
    return as_operand(_budget.get().read(value))


def _key(value: Any) -> Any:
    _budget.get().spend(STEP // 4 + _budget.get().measure(value))
    return as_key(value)


def _text(value: Any) -> str:
    budget = _budget.get()
    return value if isinstance(value, str) else budget.keep(str(budget.read(value)))


def _spend(work: int) -> bool:
    _budget.get().spend(work)
    return True


def _items(values: Any) -> Any:
    """A loop or a call may make a list of a string's characters."""
    if isinstance(values, str | range):
        _budget.get().fit(ITEM * len(values))
        _budget.get().spend(ITEM * len(values))
    return values


_HOOKS: dict[str, Callable[..., Any]] = {
    "hook spend": _spend,
    "hook loop over": _items,
    "hook unpack": _items,
    "hook compare": _operand,
    "hook search": lambda within: within if isinstance(within, Mapping) else _operand(within),
    "hook key": _key,
    "hook concat": lambda values: _budget.get().join(map(_text, values)),
    "hook keep": lambda value: _budget.get().keep(value),
}


def _check_numbers(*values: Any) -> None:
    if any(isinstance(value, int) and value.bit_length() > _MAX_BITS for value in values):
        raise SecurityError(f"it makes a number larger than {_MAX_BITS} bits")


def _remainder(left: Any, right: Any) -> Any:
    _check_numbers(left, right)
    return _percent(left, right) if isinstance(left, str) else left % right


def _percent(layout: str, values: Any) -> str:
    _budget.get().before_percent(layout, values)
    return _budget.get().keep(layout % values)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _strftime_now(layout: str) -> str:
    # A field may have a width. Python stops at 256 times the layout's length.
    _budget.get().fit(256 * len(layout))
    _budget.get().spend(256 * len(layout))
    return datetime.now().strftime(layout)


def _trim(value: Any, chars: str | None = None) -> str:
    return call_method(_text(value), "strip", chars)


def _replace(value: Any, old: Any, new: Any, /, count: int | None = None) -> str:
    text, old, new = map(_text, (value, old, new))
    _budget.get().before_call("replace", text, [old, new])
    return call_method(text, "replace", old, new, -1 if count is None else count)


def _html(value: Any) -> str:
    text = _text(value).replace(STAND_INS["<"], "<").replace(STAND_INS[">"], ">")
    return html.escape(text, quote=False).replace('"', "&#34;").replace("'", "&#39;")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys. Stand-ins pass through, whatever `ensure_ascii` says."""
    text = _budget.get().join(json.JSONEncoder(ensure_ascii=False, **options).iterencode(value))
    if ensure_ascii:
        _budget.get().spend(ITEM * len(text))
        return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text)
    return text
