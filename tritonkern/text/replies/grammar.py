"""The grammar of a whole reply: a free thought, then the answer or the calls that the caller asks for."""

import json
import re
from typing import NamedTuple

from tritonkern.runtime.errors import UnsupportedError
from tritonkern.text.escaping import SURROGATE
from tritonkern.text.replies.calls import Tools
from tritonkern.text.replies.formats import ReplyFormat
from tritonkern.text.replies.lark import ANYTHING, Rules, either, literal, without
from tritonkern.text.replies.schemas import MAX_RECURSION, Schema, check_schema

MAX_GRAMMAR_LENGTH = 1 << 16
# A matcher cannot take back a draft past the first two, and the engine would ignore the third.
_UNSUPPORTED_OPTION = re.compile(r"\w\s*\[[^\[\]\n]*\b(stop|max_tokens|temperature)\s*=")


class Demands(NamedTuple):
    """What a caller asks of a reply. `tools` are those that it may call, and None if the prompt offers none."""

    json_schema: Schema | None = None
    grammar: str | None = None
    tools: Tools | None = None
    requires_call: bool = False
    several_calls: bool = True

    @property
    def subject(self) -> str:
        """The options that make a grammar necessary, for messages. Empty if the reply is free."""
        names = [name for name in ("json_schema", "grammar") if getattr(self, name) is not None]
        limits_calls = self.requires_call or not self.several_calls or not self.tools or names
        return " with ".join(names + ["tools"] * bool(self.tools is not None and limits_calls))


def reply_grammar(form: ReplyFormat, demands: Demands) -> str:
    """In llguidance's JSON form, which lets a caller's grammar keep its own names."""
    rules, grammars = Rules(), []
    answer = None
    if demands.json_schema is not None:
        check_schema("json_schema", dict(demands.json_schema))
        answer = rules.json(demands.json_schema)
    elif demands.grammar is not None:
        grammars.append({"name": "answer", "lark_grammar": _as_lark(demands.grammar)})
        answer = "@answer"
    for name, parameters in (demands.tools or {}).items():
        check_schema(f"tools: the schema of {name[:80]!r}", dict(parameters))

    if not form.thought:
        start = _after_thought(rules, form, demands, answer, ANYTHING)
    else:
        rest = f"{ANYTHING} {literal(form.thought.close)}"
        # The lexer is greedy: free text that could start with these line ends would take them, and rule out the rest.
        start = r"/\n{1,2}/? " + _after_thought(rules, form, demands, answer, r"~/\n(?s:.*)/")
        if form.is_thinking:
            start = f"{rules.shortest(rest)} {start}"
        else:
            opening = f"/\\s{{0,2}}/ {literal(form.thought.open)}"
            direct = _after_thought(rules, form, demands, answer, f"~({opening} {ANYTHING})")
            start = f"{rules.shortest(f'{opening} {rest}')} {start} | {direct}"
    return json.dumps({"grammars": [{"name": "reply", "lark_grammar": rules.grammar(start)}, *grammars]})


def _after_thought(rules: Rules, form: ReplyFormat, demands: Demands, answer: str | None, free: str) -> str:
    """With no `answer`, the text is any that the terminal `free` matches."""
    if demands.tools is None or form.calls is None:
        return answer or rules.terminal(ANYTHING)
    mark, choices = form.calls.open, []
    calls = rules.rule(form.calls.grammar(rules, demands.tools, demands.several_calls)) if demands.tools else None
    if form.calls.bare:
        free += f' & ~(/\\s*\\{{\\s*"name"/ {ANYTHING})'
        choices += [calls] if calls else []
    if not demands.requires_call:
        choices.append(answer or rules.terminal(f"{without(mark)} & {free}"))
    if calls and (demands.requires_call or answer):
        choices.append(f"{literal(mark)} {calls}")
    elif calls:
        choices.append(f"{rules.shortest(f'({ANYTHING} & {free}) {literal(mark)}')} {calls}")
    return either(choices)


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    _check_grammar(grammar)
    try:
        lark = any_to_lark(grammar)
    except Exception as error:  # The converter raises plain Exception.
        raise ValueError(f"grammar is neither Lark with a `start:` rule nor GBNF: {str(error)[:300]}") from None
    if option := _UNSUPPORTED_OPTION.search(lark):
        raise UnsupportedError(f"grammar has a rule with the option {option[1]}=, which is not supported")
    return lark


def _check_grammar(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"grammar has {len(grammar):,} characters; the limit is {MAX_GRAMMAR_LENGTH:,}")
    if SURROGATE.search(grammar):
        raise ValueError("grammar is not valid UTF-8")
    # Each rule, group and level of a schema has one of these characters.
    if sum(map(grammar.count, ":([")) - grammar.count("::=") > MAX_RECURSION:
        raise ValueError(f"grammar has more than {MAX_RECURSION:,} rules, groups and character classes")
