"""Stream a model's reply to a prompt."""

import argparse
import sys

from tritonkern.model.loading import load
from tritonkern.tools.options import add_loading, load_arguments
from tritonkern.tools.prompts import read_prompt
from tritonkern.tools.replies import add_controls, add_sampling, add_system, finish_reply, reply_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", metavar="TEXT", help="default: standard input")
    source.add_argument("-f", "--file", metavar="FILE", help="read the prompt from this file; - is standard input")
    form = parser.add_mutually_exclusive_group()
    text = "continue the text, without the chat template"
    form.add_argument("--raw", "-no-cnv", "--no-conversation", action="store_true", help=text)
    add_system(form)
    add_sampling(parser)
    add_controls(parser)
    add_loading(parser)


def _prompt(options: argparse.Namespace) -> str:
    if options.prompt is not None:
        return options.prompt
    if options.file is None and sys.stdin.isatty():
        raise ValueError("give a prompt with -p TEXT, -f FILE or a pipe, or use `tritonkern chat`")
    return read_prompt("-" if options.file is None else options.file, options.raw)


def run(options: argparse.Namespace) -> None:
    arguments, prompt = reply_arguments(options), _prompt(options)
    if options.raw and arguments["template_args"]:
        raise ValueError("--reasoning and --chat-template-kwargs are for the chat template, which --raw leaves out")
    model = load(**load_arguments(options))
    roles = {"system": options.system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in roles.items() if text is not None]
    finish_reply(model, model.generate(prompt if options.raw else messages, **arguments))
