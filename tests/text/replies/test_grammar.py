import json
import random

import numpy as np
import pytest

from tests.families import FAMILIES, family_model
from tests.scripted import END, START, ScriptedEngine, allowed_tokens, scripted_model, vocabulary
from tritonkern.model.options import Options
from tritonkern.runtime.errors import UnsupportedError

USER = [{"role": "user", "content": "Hi"}]
PARAMETERS = {
    "$defs": {"unit": {"enum": ["C", "F"]}},
    "properties": {
        "city": {"type": "string", "maxLength": 8},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "also": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2, "uniqueItems": True},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "w", "parameters": {"additionalProperties": False}}},
]
WEATHER, SHORT = ("weather", {"city": " Oslo\n", "days": 2, "unit": "C", "also": ["F"]}), ("w", {})
NAMED = {"type": "function", "function": {"name": "weather"}}
NUMBER = {"type": "integer"}


def accepts(model, prompt=USER, **options):
    """Whether the grammar lets the script through, to its end."""
    try:
        result = model.generate(prompt, 999, **options)
    except ScriptedEngine.Forbidden:
        return False
    return result.tokens == model.engine.tokens_for(None)


def masks_of(model, constraint, drafts=()):
    masks = np.zeros((len(drafts) + 1, -(-model.vocabulary // 32)), np.int32)
    constraint.fill_masks(masks, drafts)
    return [allowed_tokens(mask) for mask in masks]


def test_masks():
    model = scripted_model("", vocabulary(words=[b"ab", b"ba"]))
    constraint = model.prepare("x", Options(grammar='root ::= "a" "b"+')).request.constraint
    assert masks_of(model, constraint, b"abab") == [[97, 258], [98], [98, END], [], []]
    assert masks_of(model, constraint, [258, END]) == [[97, 258], [98, END], []]
    assert masks_of(model, constraint, [-1]) == [[97, 258], []]
    assert not constraint.advance(97) and masks_of(model, constraint, b"b") == [[98], [98, END]]
    assert not constraint.advance(98) and masks_of(model, constraint) == [[98, END]]


def test_free_text_has_no_control_token_and_no_padding():
    model = scripted_model("")
    (allowed,) = masks_of(model, model.prepare("x", Options(grammar="start: /(?s:.+)/")).request.constraint)
    assert 97 in allowed and max(allowed) < END < START


def test_a_stop_token_that_is_text_ends_only_a_valid_reply():
    options = {"prompt": "x", "grammar": r"start: /a\n?b+/", "stop_tokens": [10]}
    assert not accepts(scripted_model("a\nb"), **options)
    assert scripted_model("ab\n").generate(**options).text == "ab"
    with pytest.raises(ValueError, match="grammar cannot be satisfied: it needs a token that is one of stop_tokens"):
        scripted_model("a\nb").generate(**options | {"grammar": r"start: /a\nb/"})


def test_a_finished_grammar_ends_the_reply_with_no_stop_token():
    result = scripted_model("[1]x").generate("x", json_schema={"type": "array"}, stop_tokens=())
    assert (result.text, result.finish_reason) == ("[1]", "stop")


@pytest.mark.parametrize(
    ("thinking", "script", "expected"),
    [
        ("prompt opens", "So {\n</think>\n\n12", True),
        ("prompt opens", [*b"So</think>", "12"], True),
        ("prompt opens", "12", False),
        ("prompt opens", "So</think>twelve", False),
        ("model opens", "<think>So</think>12", True),
        ("model opens", "12", True),
        ("model opens", "So", False),
        ("never", "<think>So</think>12", False),
    ],
)
@pytest.mark.parametrize("options", [{"json_schema": NUMBER}, {"grammar": "root ::= [0-9]+"}])
def test_the_grammar_binds_the_answer_after_the_thought(thinking, script, expected, options):
    model = family_model(script, thinking=thinking)
    assert accepts(model, **options) == expected
    assert not expected or model.generate(USER, **options).content == "12"


def test_a_continued_answer_counts_for_the_grammar():
    options = {"json_schema": {"type": "array", "items": NUMBER}, "continue_final_message": True}
    assert accepts(family_model("2]"), [*USER, {"role": "assistant", "content": "[1, "}], **options)
    with pytest.raises(ValueError, match="json_schema does not allow the text"):
        family_model("").generate([*USER, {"role": "assistant", "content": "Sure"}], **options)


@pytest.mark.parametrize("thinking", ["never", "model opens"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tool_choice(family, thinking):
    write, several = FAMILIES[family].write, FAMILIES[family].several
    one, short, two = write([WEATHER]), write([SHORT]), write([WEATHER, SHORT])
    bad = [write([("weather", arguments)]) for arguments in ({"city": "Oslo"}, {"city": "Oslo", "days": 0})]
    scripts = ["Hello", "12", one, short, two, *bad, write([("other", {})])]
    model = family_model(script := [], family, thinking)
    for options, expected in (
        ({"tool_choice": "required"}, [one, short] + [two] * several),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [one, short]),
        ({"tool_choice": NAMED}, [one]),
        ({"tool_choice": "none"}, ["Hello", "12"]),
        ({"parallel_tool_calls": False}, ["Hello", "12", one, short]),
        ({"json_schema": NUMBER}, ["12", one, short] + [two] * several),
    ):
        for thought in ["", "<think>Hm</think>\n\n"][: 1 + (thinking != "never")]:
            for text in scripts:
                script[:] = [thought + text]
                assert accepts(model, tools=TOOLS, **options) == (text in expected), (options, script)


def test_free_calls_need_no_grammar_and_forced_ones_a_known_template():
    assert family_model("").prepare(USER, Options(tools=TOOLS)).request.constraint is None
    with pytest.raises(UnsupportedError, match="tool_choice cannot be enforced"):
        scripted_model("").generate(USER, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_the_masks_allow_is_read_as_a_valid_call(family):
    script, generator = [], random.Random(0)
    model = family_model(script, family)
    for _ in range(8):
        constraint, script[:] = model.prepare(USER, Options(tools=TOOLS, tool_choice=NAMED)).request.constraint, []
        while not (script and constraint.advance(script[-1])):
            script.append(generator.choice(masks_of(model, constraint)[0]))
        result = model.generate(USER, 999, tools=TOOLS, tool_choice=NAMED)
        assert (len(result.tool_calls), result.content) == (1, ""), result.text
        arguments = result.tool_calls[0].arguments
        assert len(arguments["city"]) <= 8 and arguments["days"] in range(1, 10), result.text
        assert {arguments.get("unit"), *arguments.get("also", ())} <= {"C", "F", None}, result.text


def chained(count):
    links = {f"d{index}": {"items": {"$ref": f"#/$defs/d{index + 1}"}} for index in range(count)}
    return {"$defs": links | {f"d{count}": NUMBER}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"$ref": "#"}, "cannot be satisfied"),
        ("json_schema", {"const": {1}}, "not JSON"),
        ("json_schema", {"const": "a" * (1 << 20)}, "the limit is 1,048,576"),
        ("json_schema", json.loads('{"items":' * 65 + "{}" + "}" * 65), "64 levels"),
        ("json_schema", {"properties": dict.fromkeys(map(str, range(5001)), NUMBER)}, "5,001 properties"),
        ("json_schema", chained(5000), "too many different"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "root = 1", "neither Lark"),
        ("grammar", 'start: a\na[stop="b"]: /a*/', "stop="),
        ("grammar", "start: r0\n" + "".join(f"r{index}: r{index + 1}\n" for index in range(4000)), "1,200 rules"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_grammar_is_refused_by_name(name, value, message):
    with pytest.raises(ValueError, match=f"^{name} .*{message}"):
        scripted_model("").stream("x", **{name: value})


def test_the_longest_chain_of_references_fits_the_stack():
    assert accepts(scripted_model("[[]]"), "x", json_schema=chained(299))
