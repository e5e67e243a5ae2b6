"""What several commands share."""

import argparse
import sys
from typing import Any

from tritonkern.model.plan import DEFAULT_DRAFTS, KV_CACHES


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help='"cpu", "cuda" or "cuda:N", for AMD GPUs too (default: the best one)')


def device_list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def add_placement(
    parser: argparse.ArgumentParser, default: str = "the best one, or all GPUs if it is too small"
) -> None:
    """Where a model and its cache are kept."""
    text = '"cpu", "cuda" or "cuda:N", for AMD GPUs too; a list such as cuda:0,cuda:1 splits the layers'
    parser.add_argument("--device", type=device_list, help=f"{text} (default: {default})")
    parser.add_argument("--kv-cache", choices=KV_CACHES, help="keep keys and values in 8 bits (default: 16)")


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
    add_placement(parser)


def load_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `load`, from the options of `add_loading`."""
    names = ("device", "mtp", "context", "mtp_max", "mtp_p_min", "kv_cache")
    return {"path": options.model, **{name: getattr(options, name) for name in names}}


def say(message: str) -> None:
    """Notes go to stderr, so that stdout holds the result alone."""
    print(message, file=sys.stderr)
