import tracemalloc

import pytest

from tritonkern.runtime.errors import ModelFileError
from tritonkern.text.chat_template import MAX_TEMPLATE_LENGTH, ChatTemplate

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
        ("{{ '<' + ('\"' | safe) }}{{ '<&' | e }}", '<"&lt;&amp;'),
        ("{{ '%s=%03d' % ('a', 7) }} {{ '{:>{}}'.format('b', 2) }} {{ '%s' | format(1) }}", "a=007  b 1"),
        ("{{ 'a\nb' | indent(2) }}{{ 'a'.center(3) }}{{ range(3) | batch(2) | list }}", "a\n  b a [[0, 1], [2]]"),
        ("{{ messages | selectattr('role', 'in', ['user']) | map(attribute='role') | join('-') }}", "user"),
        ("{% for x in [[1], 2] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}", "12"),
        ("{% for n in range(4) if n is odd %}{{ n }}{% endfor %}{{ '-'.join('ab') }}", "13a-b"),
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
        ("{{ raise_exception('\x1b[2J\x9b\u202e') }}", r"failed: \\x1b\[2J\\x9b\\u202e$"),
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


HUGE = 1_500_000_000
# Small in memory, and 2 GB when written out.
SHARED = "{% set a = ['a' * 2000] * 1000 %}{% set v = [a] * 1000 %}"
LONG = "{% set s = 'a' * 100000 %}"
GROWING = [
    *(f"{{{{ 'a'.{method}({HUGE}) }}}}" for method in ("ljust", "rjust", "center", "zfill")),
    *(f"{{{{ 'a\\nb' | {name}({HUGE}) | list }}}}" for name in ("center", "indent", "slice")),
    f"{{{{ 'a'['ljust']({HUGE}) }}}}",
    f"{{{{ ['a'] | map('center', width={HUGE}) | first }}}}",
    f"{{{{ [1] | batch({HUGE}, 0) | list }}}}",
    f"{{{{ '\\t'.expandtabs({HUGE}) }}}}",
    f"{{{{ [1] | tojson(indent={HUGE}) }}}}",
    f"{{{{ 1 | round(-{HUGE}) }}}}",
    f"{{{{ '%{HUGE}s' % 1 }}}}",
    f"{{{{ '%.*f' % ({HUGE}, 1) }}}}",
    f"{{{{ '%(a(b)){HUGE}s' % {{'a(b)': 1}} }}}}",
    f"{{{{ '%{HUGE}s' | format(1) }}}}",
    f"{{{{ '%{HUGE}s' is odd }}}}",
    f"{{{{ '{{:{HUGE}}}'.format(1) }}}}",
    "{{ '{:{}{}}'.format(1, 15000, '00000') }}",
    f"{{% filter center({HUGE}) %}}a{{% endfilter %}}",
    f"{{% if false %}}{{{{ 'a' | center({HUGE}) }}}}{{% endif %}}{{{{ [0] * {HUGE} }}}}",
    LONG + "{{ strftime_now(s) }}",
    *(LONG + f"{{{{ {call} }}}}" for call in ("s.replace('a', s)", "s | replace('', s)", "s.join(s)", "s | join(s)")),
    LONG + "{{ ('\\n' * 9999) | indent(s, blank=true) }}",
    LONG + "{{ ('{0}' * 9999).format(s) }}",
    LONG + "{{ ('%(s)s' * 999) % {'s': s} }}",
    LONG + "{{ range(9999) | list | tojson(separators=(s, s)) }}",
    LONG + "{% set t %}{% for _ in range(9999) %}{{ s }}{% endfor %}{% endset %}",
    LONG + "{% macro f() %}{% for _ in range(9999) %}{{ s }}{% endfor %}{% endmacro %}{{ f() | length }}",
    LONG + "{% set n = namespace(l=[]) %}{% for i in range(9999) %}{% set n.l = [n.l, s ~ i] %}{% endfor %}",
    LONG + "{% macro f(t) %}{{ f(t[1:]) }}{% endmacro %}{{ f(s * 20) }}",
    LONG + "{{ ('é' * 2000000) | list | length }}",
    *(SHARED + f"{{{{ {use} }}}}" for use in ("v", "v ~ ''", "v | string", "v | tojson", "v == v[:]", "'%s' % [v]")),
    SHARED + "{{ namespace(v=v) }}",
    SHARED + "{{ raise_exception(v) }}",
]


@pytest.mark.parametrize("source", GROWING)
def test_a_large_value_is_refused_before_it_is_made(source):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="larger than"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "use",
    ["s | upper", "s.lower()", "s + 'b'", "s[1:]", "'b' in s", "s.strip(s)", "s.rfind(s[9:] + 'b')", "s | pprint"],
)
def test_work_on_a_long_string_counts(use):
    with pytest.raises(ValueError, match=r"too many steps|larger than"):
        render("{% set s = 'a' * 1000000 %}{% for _ in range(9999) %}{% set t = " + use + " %}{% endfor %}")


@pytest.mark.parametrize(
    ("statement", "message"),
    [("{% set n.v = n.v * n.v %}", "number larger"), ("{% set n.v = (n.v,) %}", "nested too deeply")],
)
def test_numbers_and_nesting_are_bounded(statement, message):
    with pytest.raises(ValueError, match=message):
        render("{% set n = namespace(v=3) %}{% for _ in range(999) %}" + statement + "{% endfor %}{{ {n.v: 1} }}")


def test_a_long_conversation_renders():
    messages = [{"role": "user", "content": f" {index}" + "a" * 10_000} for index in range(500)]
    source = (
        "{% set n = namespace(text='') %}{% for m in messages %}"
        "{% set n.text = n.text + m.content.split('</think>')[-1] | trim | replace('b', 'c') | tojson %}"
        "{% endfor %}{{ n.text }}"
    )
    assert render(source, messages) == "".join(f'"{message["content"][1:]}"' for message in messages)


def test_a_conversation_past_the_limit():
    with pytest.raises(ValueError, match="conversation has over 33,554,432 characters"):
        render("", [{"role": "user", "content": "a" * (1 << 20)}] * 32)


@pytest.mark.parametrize(
    "source", ["{% if %}", "{{ 1 | absent }}", "{{" + "(" * 5000, "a" * (MAX_TEMPLATE_LENGTH + 1)], ids=range(4)
)
def test_a_template_that_does_not_compile(source):
    with pytest.raises(ModelFileError, match="chat template"):
        ChatTemplate(source)
