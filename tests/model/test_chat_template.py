import pytest

from tritonkern.model.chat_template import MAX_TEMPLATE_LENGTH, ChatTemplate
from tritonkern.runtime.errors import ModelFileError

MESSAGES = [{"role": "system", "content": "<é>"}, {"role": "user", "content": "{{ 6 * 7 }}"}]


def render(source, messages=MESSAGES):
    return ChatTemplate(source).render(messages, {})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for m in messages %}\n  {% if true %}\n{{ m.role }}\n  {% endif %}\n{% endfor %}", "system\nuser\n"),
        ("{{ messages[1].content }}", "{{ 6 * 7 }}"),
        ("{{ messages[0] | tojson }}", '{"role": "system", "content": "<é>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for m in messages[::-1] %}{{ loop.length }}{{ loop.nextitem.role }}{% break %}{% endfor %}", "2system"),
        ("{% for tool in tools %}x{% else %}none{% endfor %}", "none"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ strftime_now('%Y') | int > 2000 }}", "True"),
        (
            "{% macro twice(x) %}{% for _ in 'ab' %}{{ x ~ '-' * 2 }}{% endfor %}{% endmacro %}{{ twice(1 + 1) }}",
            "2--2--",
        ),
    ],
)
def test_what_templates_use(source, expected):
    assert render(source) == expected


def doubling(statement):
    return "{% set n = namespace(s='ab') %}{% for _ in range(27) %}" + statement + "{% endfor %}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must\nalternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "too many steps"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(20) }}", "too many steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 9 ** 99 }}", "powers"),
        ("{% set s = 'a' * 99999999 %}", "larger than"),
        ("{% for _ in range(99) %}{{ 'a' * 999999 }}{% endfor %}", "larger than"),
        (doubling("{% set n.s = n.s + n.s %}"), "larger than"),
        (doubling("{% set n.s = n.s ~ n.s %}"), "larger than"),
        (doubling("{% set n.s %}{{ n.s }}{{ n.s }}{% endset %}"), "larger than"),
    ],
)
def test_a_template_cannot_escape_or_run_away(source, message):
    with pytest.raises(ValueError, match=message):
        render(source)


@pytest.mark.parametrize(
    "source", ["{% if %}", "{{ 1 | absent }}", "{{" + "(" * 5000, "a" * (MAX_TEMPLATE_LENGTH + 1)], ids=range(4)
)
def test_a_template_that_does_not_compile(source):
    with pytest.raises(ModelFileError, match="chat template"):
        ChatTemplate(source)


@pytest.mark.parametrize(
    ("messages", "error"), [("hi", TypeError), (["hi"], TypeError), ([], ValueError), ([{"role": "user"}], ValueError)]
)
def test_bad_messages(messages, error):
    with pytest.raises(error, match="message"):
        render("", messages)
