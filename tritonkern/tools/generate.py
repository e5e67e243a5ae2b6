"""Stream a model's reply to a prompt."""

import argparse

from tritonkern.model.loading import load
from tritonkern.tools.options import add_loading, load_arguments
from tritonkern.tools.replies import add_sampling, finish_reply, reply_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", required=True, metavar="TEXT")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    form.add_argument("--system", metavar="TEXT", help="a system message")
    add_sampling(parser)
    add_loading(parser)


def run(options: argparse.Namespace) -> None:
    arguments = reply_arguments(options)
    model = load(**load_arguments(options))
    roles = {"system": options.system, "user": options.prompt}
    messages = [{"role": role, "content": text} for role, text in roles.items() if text is not None]
    finish_reply(model, model.generate(options.prompt if options.raw else messages, **arguments))
