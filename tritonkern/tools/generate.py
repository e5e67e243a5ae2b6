"""Stream a model's reply to a prompt."""

import argparse

from tritonkern.model.loading import load
from tritonkern.model.sampling import Sampling
from tritonkern.tools.options import add_device, positive, say

ENDINGS = {"stop": "", "length": "; stopped at --max-tokens", "context": "; stopped at the end of the context"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a GGUF file, or the first part of a split one")
    parser.add_argument("-p", "--prompt", required=True, metavar="TEXT")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    form.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("-n", "--max-tokens", type=positive, default=1024, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--top-k", type=int, default=0, help="default: 0, which is off")
    parser.add_argument("--top-p", type=float, default=1.0, help="default: 1, which is off")
    parser.add_argument("--min-p", type=float, default=0.0, help="default: 0, which is off")
    parser.add_argument("--seed", type=int, help="default: a fresh one")
    parser.add_argument("--context", type=positive, help="default: the file's, or as much of it as fits")
    add_device(parser)


def run(options: argparse.Namespace) -> None:
    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.min_p)
    model = load(options.model, options.device, context=options.context)
    roles = {"system": options.system, "user": options.prompt}
    messages = [{"role": role, "content": text} for role, text in roles.items() if text is not None]
    result = model.generate(
        options.prompt if options.raw else messages,
        options.max_tokens,
        **vars(sampling),
        seed=options.seed,
        on_token=lambda _, text: print(text, end="", flush=True),
    )
    print(flush=True)
    rate = f" at {result.tokens_per_second:.1f} a second" if result.tokens_per_second else ""
    say(
        f"[{model.device}: {result.prompt_tokens} prompt tokens, first token after {result.time_to_first_token:.2f} s, "
        f"{len(result.tokens)} tokens{rate}{ENDINGS[result.finish_reason]}]"
    )
