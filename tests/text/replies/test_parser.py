import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.families import FAMILIES, family_model
from tritonkern.model.results import Piece
from tritonkern.text.messages import ToolCall
from tritonkern.text.replies.formats import SYNTAXES, THOUGHTS, ReplyFormat
from tritonkern.text.replies.parser import ReplyParser
from tritonkern.text.replies.schemas import typed_argument

TYPES = {"code": "string", "zip": "string", "line": "integer", "dry": "boolean", "tags": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("edit", "run")]
CODE = '\n    if a < b:\n\tprint("é \\" }] </tool_call> </parameter> [TOOL_CALLS]")\n'
EDIT, RUN = ("edit", {"code": CODE, "zip": "12345", "line": 7, "dry": True, "tags": ["a", 1]}), ("run", {})
USER = [{"role": "user", "content": "<think>"}]
xml = FAMILIES["qwen3.5"].write


def parts(script, family="qwen3.5", thinking="never", messages=USER, tools=TOOLS, max_tokens=999, **options):
    """Also checks that the pieces add up to the result."""
    pieces = list(family_model(script, family, thinking).stream(messages, max_tokens, tools=tools, **options))
    result = pieces[-1].result
    for name in "text", "reasoning", "content":
        assert "".join(getattr(piece, name) for piece in pieces) == getattr(result, name)
    assert [call for piece in pieces for call in piece.tool_calls] == result.tool_calls
    assert script.startswith(result.text)
    return result.reasoning, result.content, [(call.name, call.arguments) for call in result.tool_calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_keep_their_text_and_types(family):
    write, several = FAMILIES[family].write, FAMILIES[family].several
    calls = [EDIT, RUN][: 1 + several]
    assert parts(write(calls), family) == ("", "", calls)
    assert parts(f"Hm.\n</think>\n\n{write(calls)}\n", family, "prompt opens") == ("Hm.", "", calls)
    assert parts(write(calls), family, tools=None) == ("", write(calls), [])
    if several:
        assert parts(f"One.\n\n{write([EDIT])}\n{write([RUN])}\nTwo.", family) == ("", "One.\n\nTwo.", calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_off_is_content(family):
    text = FAMILIES[family].write([("edit", {"line": 7})])
    model = family_model(text, family)
    for count in range(1, len(model.tokenizer.encode(text))):
        result = model.generate(USER, count, tools=TOOLS)
        assert (result.tool_calls, result.content) == ([], result.text)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3.5", "Write <tool_call> tags.\n"),
        ("hermes", "<tool_call>{'name': 'run'}</tool_call>"),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"line": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"code": "\\ud800"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "arguments": [1]}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 1500 + "]" * 1500),
        ("nemotron-h", "<TOOLCALL>[]</TOOLCALL>"),
    ],
)
def test_what_is_no_call_hides_no_later_one(family, text):
    script = text + FAMILIES[family].write([RUN])
    assert parts(script, family, max_tokens=4000) == ("", text.rstrip(), [RUN])


def test_llamas_json_is_a_call_only_of_a_known_function():
    for text in '{"name": "Ada", "parameters": {}}', '{"name": "run"}', ' {"age": 3} ':
        assert parts(text, "llama") == ("", text, [])
    assert parts('Now.<|python_tag|>{"name": "run", "parameters": {}}', "llama") == ("", "Now.", [RUN])
    assert (
        next(piece for piece in family_model('{"age": 3}', "llama").stream(USER, tools=TOOLS) if piece.content).text
        == "a"
    )


@pytest.mark.parametrize(
    ("thinking", "script", "expected"),
    [
        ("never", "<think>a</think>b", ("", "<think>a</think>b", [])),
        ("model opens", "\n<think>\na\n\nb\n</think>\n\n  c\n", ("a\n\nb", "  c\n", [])),
        ("model opens", " b <think>a</think> ", ("", " b <think>a</think> ", [])),
        ("model opens", " <thi", ("", " <thi", [])),
        ("prompt opens", "a</think> b</think>", ("a", "b</think>", [])),
        ("prompt opens", "a </thi", ("a </thi", "", [])),
        ("prompt opens", "a <tool_call>\n<function=run></think>b", ("a <tool_call>\n<function=run>", "b", [])),
        ("prompt opens", f"a\n{xml([EDIT, RUN])}\n", ("a", "", [EDIT, RUN])),
        ("prompt opens", f"a\n{xml([RUN])}\n</think>\n\n", ("a", "", [RUN])),
        ("prompt opens", f"a {xml([RUN])} no</think>", (f"a {xml([RUN])} no", "", [])),
        ("prompt opens", f"a {xml([RUN])}</think>b", (f"a {xml([RUN])}", "b", [])),
        ("prompt opens", f"a {xml([RUN])}</think>{xml([EDIT])}", (f"a {xml([RUN])}", "", [EDIT])),
    ],
)
def test_thoughts(thinking, script, expected):
    assert parts(script, thinking=thinking) == expected


def test_a_thought_that_is_cut_off_makes_no_call():
    assert parts(f"{xml([RUN])} Or", thinking="prompt opens", stop=" Or") == (xml([RUN]), "", [])


def test_thinking_can_be_turned_off():
    assert parts("a", thinking="prompt opens", template_args={"enable_thinking": False}) == ("", "a", [])


def test_continuing_a_message():
    for message, script, expected, ending in (
        ({"content": "It is "}, " 4 ", ("", " 4 ", []), "assistant\nIt is "),
        ({"reasoning": "So", "content": "It"}, " is", ("", " is", []), "<think>\nSo\n</think>\n\nIt"),
        ({"reasoning": "So"}, " 4</think>\nFour", (" 4", "Four", []), "<think>\nSo"),
        ({"content": "<think>So"}, " 4</think>Four", (" 4", "Four", []), "assistant\n<think>So"),
    ):
        messages = [*USER, {"role": "assistant", **message}]
        assert parts(script, "qwen3.5", "prompt opens", messages, continue_final_message=True) == expected
        model = family_model(script, thinking="prompt opens")
        model.generate(messages, continue_final_message=True)
        assert model.tokenizer.decode(model.engine.added[0].prompt).endswith(ending)
    with pytest.raises(ValueError, match="needs a last message from the assistant"):
        model.generate(USER, continue_final_message=True)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}, "[1]", "[1]"),
        ({"allOf": [{"$ref": "#/$defs/word"}]}, "5", "5"),
        ({"$ref": "#/properties/x"}, "5", 5),
        (True, '{"a": 1}', {"a": 1}),
    ],
)
def test_the_schema_types_an_argument(schema, text, value):
    found = typed_argument("x", text, {"properties": {"x": schema}, "$defs": {"word": {"type": "string"}}})
    assert (found, type(found)) == (value, type(value))


@settings(max_examples=200)
@given(st.sampled_from(range(len(FAMILIES))), st.booleans(), st.data())
def test_no_part_depends_on_where_the_text_is_cut(index, is_thinking, data):
    family = list(FAMILIES.values())[index]
    syntax = next(syntax for signs, syntax in SYNTAXES.items() if all(sign in family.hint for sign in signs))
    call = family.write([EDIT])
    words = [call, call[:15], call[:-5], syntax.open, "<think>", "</think>", "<", "\n", " ", "a", '"', "\\", "}"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=8)))
    outcomes = []
    for size in 1, 3, 7, 10_000:
        parser, piece = ReplyParser(ReplyFormat(THOUGHTS[0], is_thinking, syntax), {"edit": SCHEMA}, True), Piece()
        for start in range(0, len(text), size):
            parser.feed(text[start : start + size], piece)
        parser.finish(piece, is_complete=True)
        outcomes.append(piece)
    assert outcomes == outcomes[:1] * 4


def test_a_conversation_answers_a_call():
    replies = iter([f"Hm</think>{xml([EDIT, RUN])}", "Ok</think>Done."])
    model = family_model(lambda _: next(replies), thinking="prompt opens")
    chat = model.conversation(tools=TOOLS)
    calls = chat.send("Fix it.").tool_calls
    assert calls == [ToolCall("", *EDIT), ToolCall("", *RUN)] and calls[0].id != calls[1].id
    assert chat.send([call.answer(f"did {call.name}") for call in calls]).content == "Done."
    _, asked, first, second, last = chat.messages
    assert [call["id"] for call in asked["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert last == {"role": "assistant", "content": "Done.", "reasoning_content": "Ok"}
    prompt = model.tokenizer.decode(model.engine.added[1].prompt)
    assert '<think>\nHm\n</think>\n\n{"name": "edit"' in prompt and "tool\ndid run" in prompt
