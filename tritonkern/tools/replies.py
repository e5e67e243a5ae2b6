"""What `generate` and `chat` share: the options of a reply, and printing it."""

import argparse
import json
import re
import sys
from dataclasses import fields
from typing import Any

from tritonkern.model.model import Model
from tritonkern.model.options import Options
from tritonkern.model.results import Generation
from tritonkern.runtime.display import printable
from tritonkern.sampling import Sampling
from tritonkern.tools.options import positive, say
from tritonkern.tools.prompts import read_text

ENDINGS = {"stop": "", "length": "; stopped at --max-tokens", "context": "; stopped at the end of the context"}


def _max_tokens(text: str) -> int:
    return sys.maxsize if text in ("-1", "-2") else positive(text)


def _seed(text: str) -> int | None:
    return None if text == "-1" else int(text)


def add_system(parser: Any) -> None:
    parser.add_argument("--system", "-sys", "--system-prompt", metavar="TEXT", help="a system message")


def _bias(text: str) -> tuple[int, float]:
    if not (parts := re.fullmatch(r"(\d+)([+-](?:inf|\d+\.?\d*|\.\d+))", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a token id and a signed number, such as 15043+1 or 13-inf")
    return int(parts[1]), float(parts[2])


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} is not a JSON object")
    return value


def add_sampling(parser: argparse.ArgumentParser, default: str = "") -> None:
    """`default` says what comes before an option's own default."""
    flags, text = ("-n", "--max-tokens", "--predict", "--n-predict"), "-1 is no limit (default: %(default)s)"
    parser.add_argument(*flags, type=_max_tokens, default=1024, metavar="N", help=text)
    parser.add_argument("--temperature", "--temp", type=float, help=f"default: {default}0, which is greedy")
    parser.add_argument("--top-k", type=int, help=f"default: {default}0, which is off")
    parser.add_argument("--top-p", type=float, help=f"default: {default}1, which is off")
    parser.add_argument("--min-p", type=float, help=f"default: {default}0, which is off")
    text = f"default: {default}1, which is off"
    parser.add_argument("--repetition-penalty", "--repeat-penalty", type=float, metavar="X", help=text)
    for name in "presence", "frequency":
        parser.add_argument(f"--{name}-penalty", type=float, metavar="X", help="default: 0, which is off")
    text = "add to a token's logit, as in 15043+1 or 13-inf; may be repeated"
    parser.add_argument("-l", "--logit-bias", type=_bias, action="append", metavar="ID+BIAS", help=text)
    parser.add_argument("-s", "--seed", type=_seed, help="default, or -1: a fresh one")


def add_controls(parser: argparse.ArgumentParser) -> None:
    text = "end the reply before this text; may be repeated"
    parser.add_argument("--stop", "-r", "--reverse-prompt", action="append", metavar="TEXT", help=text)
    parser.add_argument("--ignore-eos", action="store_true", help="go on after the model's end tokens")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("-j", "--json-schema", metavar="JSON", help="answer with JSON that fits this schema")
    form.add_argument("-jf", "--json-schema-file", metavar="FILE", help="the same, from a file")
    form.add_argument("--grammar", metavar="TEXT", help="answer in this grammar, in GBNF or Lark")
    form.add_argument("--grammar-file", metavar="FILE", help="the same, from a file")
    text = "whether a thinking model thinks (default: auto, as its template says)"
    parser.add_argument("-rea", "--reasoning", choices=("on", "off", "auto"), default="auto", help=text)
    parser.add_argument("--chat-template-kwargs", default="{}", metavar="JSON", help="variables for the chat template")


def _show(_: int, text: str) -> None:
    """A pipe or a file gets the exact text."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def reply_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords that were given for a streamed reply. They are checked here, before the model is loaded."""
    given = {field.name: getattr(options, field.name) for field in fields(Sampling)}
    given["logit_bias"] = dict(options.logit_bias) if options.logit_bias else None
    given |= {name: getattr(options, name) for name in ("max_tokens", "seed", "stop", "grammar")}
    given["stop_tokens"] = () if options.ignore_eos else None
    if options.grammar_file is not None:
        given["grammar"] = read_text(options.grammar_file)
    if options.json_schema_file is not None:
        given["json_schema"] = _json_object(options.json_schema_file, read_text(options.json_schema_file))
    if options.json_schema is not None:
        given["json_schema"] = _json_object("--json-schema", options.json_schema)
    given["template_args"] = _json_object("--chat-template-kwargs", options.chat_template_kwargs)
    if options.reasoning != "auto":
        given["template_args"]["enable_thinking"] = options.reasoning == "on"
    given = {name: value for name, value in given.items() if value is not None}
    Options(**given)
    return {**given, "on_token": _show}


def finish_reply(model: Model, result: Generation) -> None:
    print(flush=True)
    cached = f" ({result.cached_tokens} cached)" if result.cached_tokens else ""
    rate = f" at {result.tokens_per_second:.1f} a second" if result.tokens_per_second else ""
    drafts = (
        f", {result.drafts_accepted} of {result.drafts_made} drafts accepted" if model.mtp or result.drafts_made else ""
    )
    devices = ", ".join(map(str, model.devices))
    say(
        f"[{devices}: {result.prompt_tokens} prompt tokens{cached}, first token after "
        f"{result.time_to_first_token:.2f} s, {len(result.tokens)} tokens{rate}{drafts}{ENDINGS[result.finish_reason]}]"
    )
