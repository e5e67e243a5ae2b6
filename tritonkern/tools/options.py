"""What several commands share."""

import argparse
import sys


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help='"cpu", "cuda" or "cuda:N", for AMD GPUs too (default: the best one)')


def say(message: str) -> None:
    """Notes go to stderr, so that stdout holds the result alone."""
    print(message, file=sys.stderr)
