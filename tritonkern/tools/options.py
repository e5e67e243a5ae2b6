"""What several commands share."""

import argparse
import sys
from typing import Any

from tritonkern.model.plan import DEFAULT_DRAFTS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help='"cpu", "cuda" or "cuda:N", for AMD GPUs too (default: the best one)')


def add_mtp(parser: argparse.ArgumentParser) -> None:
    head = parser.add_mutually_exclusive_group()
    head.add_argument(
        "--mtp", metavar="FILE", help="draft with the MTP head in this file (default: the model's, on a GPU)"
    )
    head.add_argument("--no-mtp", dest="mtp", action="store_const", const=False, help="never draft")
    parser.add_argument(
        "--mtp-max", type=positive, default=DEFAULT_DRAFTS, metavar="N", help="the longest draft (default: %(default)s)"
    )
    parser.add_argument(
        "--mtp-p-min", type=float, default=0.0, metavar="P", help="end a draft at a less likely token (default: 0)"
    )


def add_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a GGUF file, or the first part of a split one")
    parser.add_argument("--context", type=positive, help="default: the file's, or as much of it as fits")
    add_mtp(parser)
    add_device(parser)


def load_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `load`, from the options of `add_loading`."""
    names = ("device", "mtp", "context", "mtp_max", "mtp_p_min")
    return {"path": options.model, **{name: getattr(options, name) for name in names}}


def say(message: str) -> None:
    """Notes go to stderr, so that stdout holds the result alone."""
    print(message, file=sys.stderr)
