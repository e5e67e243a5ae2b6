"""What several commands share."""

import argparse
import sys
from typing import Any

from tritonkern.engine.planner import DEFAULT_DRAFTS, KV_CACHES
from tritonkern.runtime.display import one_line

# What llama.cpp's users give -ngl to mean every layer.
ALL_LAYERS = 99


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _context(text: str) -> int | None:
    return None if text == "0" else positive(text)


def _gpu_layers(text: str) -> str:
    if text not in ("all", "auto", "-1") and not (text.isdecimal() and int(text) >= ALL_LAYERS):
        raise argparse.ArgumentTypeError("layers are not shared with the CPU: leave this out, or choose with --device")
    return text


def add_model(parser: argparse.ArgumentParser, text: str, required: bool = False) -> None:
    """The model is the first argument, or follows one of llama.cpp's flags."""
    model = parser.add_mutually_exclusive_group(required=required)
    parser.set_defaults(model=None)
    model.add_argument("-m", "--model", "-hf", metavar="MODEL", help="the same as the first argument")
    model.add_argument("model", nargs="?", default=argparse.SUPPRESS, help=text)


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
    add_model(parser, "a GGUF file, the first part of a split one, or OWNER/REPO:QUANT", required=True)
    text = "default, or 0: the file's, or as much of it as fits"
    parser.add_argument("-c", "--context", "--ctx-size", type=_context, metavar="N", help=text)
    text = "accepted for all the layers, which is what always happens"
    parser.add_argument("-ngl", "--gpu-layers", "--n-gpu-layers", type=_gpu_layers, metavar="all", help=text)
    add_mtp(parser)
    add_placement(parser)


def load_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `load`, from the options of `add_loading`."""
    names = ("device", "mtp", "context", "mtp_max", "mtp_p_min", "kv_cache")
    return {"path": options.model, **{name: getattr(options, name) for name in names}}


def say(message: str) -> None:
    """A note is one line on stderr, so that stdout holds the result alone."""
    print(one_line(message), file=sys.stderr)
