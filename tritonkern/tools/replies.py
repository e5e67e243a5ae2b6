"""What `generate` and `chat` share: the options of a reply, and printing it."""

import argparse
import sys
from typing import Any

from tritonkern.model.model import Model
from tritonkern.model.results import Generation
from tritonkern.runtime.display import printable
from tritonkern.sampling import Sampling
from tritonkern.tools.options import positive, say

ENDINGS = {"stop": "", "length": "; stopped at --max-tokens", "context": "; stopped at the end of the context"}


def _max_tokens(text: str) -> int:
    return sys.maxsize if text in ("-1", "-2") else positive(text)


def _seed(text: str) -> int | None:
    return None if text == "-1" else int(text)


def add_system(parser: Any) -> None:
    parser.add_argument("--system", "-sys", "--system-prompt", metavar="TEXT", help="a system message")


def add_sampling(parser: argparse.ArgumentParser) -> None:
    flags, text = ("-n", "--max-tokens", "--predict", "--n-predict"), "-1 is no limit (default: %(default)s)"
    parser.add_argument(*flags, type=_max_tokens, default=1024, metavar="N", help=text)
    parser.add_argument("--temperature", "--temp", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--top-k", type=int, default=0, help="default: 0, which is off")
    parser.add_argument("--top-p", type=float, default=1.0, help="default: 1, which is off")
    parser.add_argument("--min-p", type=float, default=0.0, help="default: 0, which is off")
    parser.add_argument("-s", "--seed", type=_seed, help="default, or -1: a fresh one")


def _show(_: int, text: str) -> None:
    """A pipe or a file gets the exact text."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def reply_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords for a streamed reply. They are checked here, before the model is loaded."""
    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.min_p)
    return {
        **vars(sampling),
        "max_tokens": options.max_tokens,
        "seed": options.seed,
        "on_token": _show,
    }


def finish_reply(model: Model, result: Generation) -> None:
    print(flush=True)
    cached = f" ({result.cached_tokens} cached)" if result.cached_tokens else ""
    rate = f" at {result.tokens_per_second:.1f} a second" if result.tokens_per_second else ""
    drafts = f", {result.drafts_accepted} of {result.drafts_made} drafts accepted" if model.mtp else ""
    devices = ", ".join(map(str, model.devices))
    say(
        f"[{devices}: {result.prompt_tokens} prompt tokens{cached}, first token after "
        f"{result.time_to_first_token:.2f} s, {len(result.tokens)} tokens{rate}{drafts}{ENDINGS[result.finish_reason]}]"
    )
