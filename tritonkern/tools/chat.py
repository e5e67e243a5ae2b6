"""Talk with a model: each line of input is a message."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from tritonkern.model.loading import load
from tritonkern.runtime.errors import TooLargeError
from tritonkern.tools.options import add_loading, load_arguments, say
from tritonkern.tools.replies import add_sampling, finish_reply, reply_arguments

HELP = "Type a message. /clear starts again, Ctrl-C drops a reply, and /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_sampling(parser)
    add_loading(parser)


def _lines(at_terminal: bool) -> Iterator[str]:
    if at_terminal:
        import readline  # noqa: F401  Importing it gives `input` line editing.

        say(HELP)
    with suppress(EOFError):
        while (line := input("> " if at_terminal else "").strip()) != "/exit":
            if line:
                yield line


def run(options: argparse.Namespace) -> None:
    arguments, at_terminal = reply_arguments(options), sys.stdin.isatty()
    model = load(**load_arguments(options))
    conversation = model.conversation(options.system)
    for line in _lines(at_terminal):
        if line == "/clear":
            conversation = model.conversation(options.system)
            continue
        try:
            finish_reply(model, conversation.send(line, **arguments))
        except (KeyboardInterrupt, TooLargeError) as error:
            if not at_terminal:
                raise
            say(f"{error}; /clear starts again" if isinstance(error, TooLargeError) else "\n[that turn was dropped]")
