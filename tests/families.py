"""A small chat template for each family's way to write tool calls, and a call as each one writes it."""

import json
from typing import NamedTuple

from tests.scripted import scripted_model, vocabulary


class Family(NamedTuple):
    """`hint` is what its template says about calls. `write` gives the text of a list of (name, arguments)."""

    hint: str
    write: object
    several: bool = True


def _object(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def _xml(name, arguments):
    texts = {key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in arguments.items()}
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def _each(write, between):
    return lambda calls: between.join(write(*call) for call in calls)


def _listed(start, end):
    return lambda calls: f"{start}[{_each(_object, ', ')(calls)}]{end}"


FAMILIES = {
    "qwen3.5": Family("<tool_call><function=NAME><parameter=KEY>", _each(_xml, "\n")),
    "hermes": Family(
        '<tool_call>{"name", "arguments"}', _each(lambda *call: f"<tool_call>\n{_object(*call)}\n</tool_call>", "\n")
    ),
    "nemotron-h": Family("<TOOLCALL>", _listed("<TOOLCALL>", "</TOOLCALL>")),
    "mistral-nemo": Family("[TOOL_CALLS]", _listed("[TOOL_CALLS]", "")),
    "devstral": Family(
        "[TOOL_CALLS][ARGS]", _each(lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}", "")
    ),
    "mistral-small": Family(
        "[TOOL_CALLS][CALL_ID][ARGS]",
        _each(lambda name, arguments: f"[TOOL_CALLS]{name}[CALL_ID]abc123XYZ[ARGS]{json.dumps(arguments)}", ""),
    ),
    "llama": Family('<|start_header_id|> "parameters": ', _each(lambda *call: _object(*call, "parameters"), ""), False),
}
# The prompt's end, for each way to think. Like Qwen's, the history keeps only the thoughts since the last user message.
THINKING = {
    "never": "",
    "model opens": "{# </think> #}",
    "prompt opens": "<think>{{ '\n\n</think>\n\n' if enable_thinking is false else '\n' }}",
}
_HISTORY = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and not messages[loop.index:] | selectattr('role', '==', 'user') | list %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content | trim }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
)


def family_model(script, family="qwen3.5", thinking="never", **settings):
    history = _HISTORY if thinking != "never" else _HISTORY.replace("think>", "thought>")
    ending = f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{THINKING[thinking]}{{% endif %}}"
    metadata = vocabulary(
        f"{{# {FAMILIES[family].hint} #}}{history}{ending}",
        added=["<tool_call>", "</tool_call>", "<think>"],
        controls=["</think>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"],
    )
    return scripted_model(script, metadata, **settings)
