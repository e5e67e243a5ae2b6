"""Talk with a model: each line of input, or each paste, is a message."""

import argparse
import sys

from tritonkern.model.loading import load
from tritonkern.runtime.errors import TooLargeError
from tritonkern.tools.options import add_loading, load_arguments, say
from tritonkern.tools.prompts import piped_messages, typed_messages
from tritonkern.tools.replies import add_controls, add_sampling, add_system, finish_reply, reply_arguments

HELP = "Type a message. /clear starts again, Ctrl-C drops a reply, and /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_system(parser)
    add_sampling(parser, "what the file recommends, or else ")
    add_controls(parser)
    add_loading(parser)


def run(options: argparse.Namespace) -> None:
    arguments, at_terminal = reply_arguments(options), sys.stdin.isatty()
    model = load(**load_arguments(options))
    arguments = model.recommended_sampling | arguments
    conversation = model.conversation(options.system)
    if at_terminal:
        say(HELP)
    for message in filter(None, map(str.strip, typed_messages() if at_terminal else piped_messages())):
        if message == "/exit":
            return
        if message == "/clear":
            conversation = model.conversation(options.system)
            continue
        try:
            finish_reply(model, conversation.send(message, **arguments))
        except (KeyboardInterrupt, TooLargeError) as error:
            if not at_terminal:
                raise
            print(file=sys.stderr)
            say(f"{error}; /clear starts again" if isinstance(error, TooLargeError) else "[that turn was dropped]")
