"""A small template for each family of tool calls, and a scripted model that thinks, calls a tool and then answers."""

import json
from typing import NamedTuple

from tests.scripted import scripted_model, vocabulary

CODE = "    if x:\n        return '5'"
ARGUMENTS = {"code": CODE, "line": 5, "tag": "5"}
SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string"}, "line": {"type": "integer"}, "tag": {"type": "string"}},
    "required": list(ARGUMENTS),
}
THOUGHT, RESULT, ANSWER = "Plan.", "It is saved.", "Done: é🙂"
JSON = json.dumps(ARGUMENTS)


class Family(NamedTuple):
    """`history` is how its template writes a past `call`, and `written` is what the model writes."""

    history: str
    written: str
    thinks: bool = False

    @property
    def template(self):
        """Like Qwen3.5's, it refuses a system message that is not the first."""
        opening = "{% if enable_thinking %}<think>\n{% endif %}" if self.thinks else ""
        thought = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        return (
            "{% if tools %}{{ tools | tojson }}{% endif %}{{ reasoning_effort }}{% for m in messages %}"
            "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}"
            f"<|im_start|>{{{{ m.role }}}}\n{thought * self.thinks}{{{{ m.content }}}}"
            f"{{% for each in m.tool_calls %}}{{% set call = each.function %}}{self.history}{{% endfor %}}<|im_end|>\n"
            f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
        )


def _json_family(opening, closing="", key="arguments", thinks=False):
    def call(name, arguments):
        return f'{opening}{{"name": "{name}", "{key}": {arguments}}}{closing}'

    return Family(call("{{ call.name }}", "{{ call.arguments | tojson }}"), call("edit", JSON), thinks)


def _tagged(name, parameters):
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


_PARAMETER = "<parameter={}>\n{}\n</parameter>\n".format
_LLAMA = _json_family("", key="parameters")
FAMILIES = {
    "qwen3.5": Family(
        _tagged(
            "{{ call.name }}",
            "{% for key, value in call.arguments | items %}" + _PARAMETER("{{ key }}", "{{ value }}") + "{% endfor %}",
        ),
        _tagged("edit", "".join(_PARAMETER(*item) for item in ARGUMENTS.items())),
        thinks=True,
    ),
    "qwen3": _json_family("<tool_call>\n", "\n</tool_call>", thinks=True),
    "granite": _json_family("<tool_call>\n", "\n</tool_call>"),
    "nemotron-h": _json_family("<TOOLCALL>[", "]</TOOLCALL>"),
    "devstral": Family(
        "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}", f"[TOOL_CALLS]edit[ARGS]{JSON}"
    ),
    "llama3": _LLAMA._replace(history="{# <|start_header_id|> #}" + _LLAMA.history),
}


def prompt_of(request):
    """Control tokens show as |."""
    return bytes(token if token < 256 else ord("|") for token in request.prompt).decode(errors="replace")


def family_script(family):
    def script(request):
        prompt = prompt_of(request)
        thought = f"{THOUGHT}\n</think>\n\n" if prompt.endswith("<think>\n") else ""
        return thought + (family.written if "properties" in prompt and RESULT not in prompt else ANSWER)

    return script


def family_model(name, script=None, **settings):
    family = FAMILIES[name]
    return scripted_model(script or family_script(family), vocabulary(family.template), **settings)
