"""What `generate` and `chat` share: the options of a reply, and printing it."""

import argparse
from typing import Any

from tritonkern.model.generation import Generation
from tritonkern.model.model import Model
from tritonkern.mtp import Sampling
from tritonkern.tools.options import positive, say

ENDINGS = {"stop": "", "length": "; stopped at --max-tokens", "context": "; stopped at the end of the context"}


def add_sampling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--max-tokens", type=positive, default=1024, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--top-k", type=int, default=0, help="default: 0, which is off")
    parser.add_argument("--top-p", type=float, default=1.0, help="default: 1, which is off")
    parser.add_argument("--min-p", type=float, default=0.0, help="default: 0, which is off")
    parser.add_argument("--seed", type=int, help="default: a fresh one")


def reply_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords for a streamed reply. They are checked here, before the model is loaded."""
    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.min_p)
    return {
        **vars(sampling),
        "max_tokens": options.max_tokens,
        "seed": options.seed,
        "on_token": lambda _, text: print(text, end="", flush=True),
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
