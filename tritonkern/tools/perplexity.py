"""Measure a model's perplexity on a text, and its KL divergence from another file."""

import argparse
import json
import math
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tritonkern.files.model_file import ModelFile, open_model
from tritonkern.model.loading import load
from tritonkern.model.model import Model
from tritonkern.runtime.errors import NotFiniteError, UnsupportedError
from tritonkern.text.tokenizer import PREFIX, load_tokenizer
from tritonkern.tools.options import add_model, add_placement, positive
from tritonkern.tools.prompts import read_text

LEAST_CONTEXT = 4
# The rows of logits that are scored at once, in float64.
ROWS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a GGUF file, the first part of a split one, or OWNER/REPO:QUANT", required=True)
    parser.add_argument("-f", "--file", required=True, metavar="TEXT", help="a text file; - is standard input")
    parser.add_argument("--against", metavar="OTHER", help="the model to compare with, such as an unquantized file")
    text = "the tokens in a chunk, whose second half is scored (default: %(default)s)"
    parser.add_argument("-c", "--context", "--ctx-size", type=positive, default=512, metavar="N", help=text)
    parser.add_argument("--chunks", type=positive, metavar="N", help="the most chunks to score (default: all)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_placement(parser)


def _chunks(file: ModelFile, text: str, size: int, most: int | None) -> list[list[int]]:
    """As in llama-perplexity, BOS takes the place of each chunk's first token, and a short last chunk is dropped."""
    if (tokenizer := load_tokenizer(file.metadata)) is None:
        raise UnsupportedError(f"{file.name} has no tokenizer, so it cannot read a text")
    ids, start = tokenizer.encode(text, parse_special=False), tokenizer.encode("")
    if len(ids) < size:
        raise ValueError(f"the text has {len(ids):,} tokens, and a chunk needs {size:,}: give more text, or a lower -c")
    return [start + ids[at + len(start) : at + size] for at in range(0, len(ids) - size + 1, size)[:most]]


def _scored_logits(model: Model, chunk: list[int]) -> Tensor:
    """The rows that have half a chunk before them, and a token to predict."""
    logits = model.logits(chunk)[len(chunk) // 2 : -1]
    if not logits.isfinite().all():
        raise NotFiniteError(f"the logits of {model.name} are not finite: `tritonkern check MODEL` shows why")
    return logits


def _score(models: list[Model], chunk: list[int]) -> Tensor:
    """A row for each token: its loss. With two models, also the second's loss, the KL, and whether their tops agree."""
    device, table = models[0].device, []
    targets = torch.tensor(chunk[len(chunk) // 2 + 1 :], device=device)[:, None]
    logits = [_scored_logits(model, chunk).split(ROWS) for model in models]
    for tokens, *rows in zip(targets.split(ROWS), *logits, strict=True):
        logprobs = [each.to(device, torch.float64).log_softmax(1) for each in rows]
        columns = [-each.gather(1, tokens)[:, 0] for each in logprobs]
        if logprobs[1:]:
            own, other = logprobs
            columns += [(other.exp() * (other - own)).sum(1), (own.argmax(1) == other.argmax(1)).double()]
        table.append(torch.stack(columns, 1).cpu())
    return torch.cat(table)


def _mean(values: Tensor) -> dict[str, float]:
    return {"value": values.mean().item(), "error": math.sqrt(values.var(correction=0) / max(len(values) - 1, 1))}


def _perplexity(losses: Tensor) -> dict[str, float]:
    value = losses.mean().exp().item()
    return {"value": value, "error": value * _mean(losses)["error"]}


def _print(report: dict[str, Any]) -> None:
    def spread(figure: dict[str, float], digits: int = 4) -> str:
        return f"{figure['value']:.{digits}f} +/- {figure['error']:.{digits}f}"

    print(f"Scored {report['tokens']:,} tokens, in {report['chunks']:,} chunks of {report['context']:,}")
    print(f"Perplexity: {spread(report['perplexity'])}")
    if against := report["against"]:
        print(f"Perplexity of the other file: {spread(against['perplexity'])}")
        print(f"KL divergence: {spread(against['kl'], 6)}; at most {against['max_kl']:.6f}")
        print(f"Same likeliest token: {against['same_top']:.2%}")


def run(options: argparse.Namespace) -> None:
    if options.context < LEAST_CONTEXT:
        raise ValueError(f"-c is {options.context}; a chunk needs at least {LEAST_CONTEXT} tokens")
    text = read_text(options.file)
    files = [open_model(path) for path in (options.model, options.against) if path is not None]
    if files[0].metadata.get(PREFIX + "tokens") != files[-1].metadata.get(PREFIX + "tokens"):
        raise ValueError(f"{files[0].name} and {files[-1].name} have different vocabularies")
    chunks = _chunks(files[0], text, options.context, options.chunks)
    caches = options.kv_cache, None
    models = [load(file, options.device, False, options.context, kv_cache=caches[at]) for at, file in enumerate(files)]
    losses, *compared = torch.cat([_score(models, chunk) for chunk in tqdm(chunks, leave=False, disable=None)]).T
    report = {"format": 1, "model": files[0].name, "context": options.context, "chunks": len(chunks)}
    report |= {"tokens": len(losses), "perplexity": _perplexity(losses), "against": None}
    if compared:
        other_losses, kl, same_top = compared
        report["against"] = {
            "model": files[1].name,
            "perplexity": _perplexity(other_losses),
            "kl": _mean(kl),
            "max_kl": kl.max().item(),
            "same_top": same_top.mean().item(),
        }
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
