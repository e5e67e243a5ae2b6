"""Time generation without MTP and with it, after checking the kernels against the reference."""

import argparse
import json
from typing import Any

import torch

from tritonkern.files.model_file import open_model
from tritonkern.model.loading import load
from tritonkern.runtime.discovery import choose_devices
from tritonkern.runtime.display import markdown_table
from tritonkern.synthetic.model import synthetic_model
from tritonkern.text.tokenizer import load_tokenizer
from tritonkern.timing.tg import DecodeWorkload, measure
from tritonkern.tools.options import add_mtp, add_placement, positive, say
from tritonkern.tools.reports import describe_model, model_cells, note_cpu, rate_cell

ACCEPTANCES = (0.0, 0.6, 0.8, 0.9)
SCRIPTED = (
    "In a row with an acceptance rate the real head runs, and its tokens are then replaced by the known continuation,\n"
    "of which each token is right at that rate. Every run gave the same tokens."
)


def _acceptance(text: str) -> float | None:
    if text != "head" and not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 0 to 1")
    return None if text == "head" else float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", "-hf", metavar="FILE", help="a GGUF file (default: a synthetic Qwen)")
    parser.add_argument("-n", "--tokens", type=positive, metavar="N", help="default: 256 on a GPU, 16 on the CPU")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument(
        "-d", "--depth", type=positive, default=67, metavar="N", help="random prompt tokens (default: 67)"
    )
    prompt.add_argument("-p", "--prompt", metavar="TEXT", help="a user's message to reply to")
    parser.add_argument(
        "--acceptance", type=_acceptance, nargs="+", metavar="RATE",
        help='rates from 0 to 1, or "head" for its own tokens (default: head with --prompt, else 0 0.6 0.8 0.9)',
    )  # fmt: skip
    parser.add_argument("--draft-length", type=positive, metavar="N", help="default: it follows the acceptance")
    parser.add_argument("-b", "--batch", type=positive, default=1, metavar="N", help="sequences at once (default: 1)")
    parser.add_argument("-r", "--repetitions", type=positive, metavar="N", help="default: 5 on a GPU, 1 on the CPU")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_mtp(parser)
    add_placement(parser)


def run(options: argparse.Namespace) -> None:
    devices = choose_devices(options.device)
    on_gpu, note = all(device.type == "cuda" for device in devices), None
    tokens = options.tokens or (256 if on_gpu else 16)
    if tokens < 2:
        raise ValueError("--tokens is 1; a rate needs 2 at least")
    note_cpu(devices, options.device)
    file = open_model(options.model) if options.model else synthetic_model("qwen-27b" if on_gpu else "qwen-tiny")
    if not options.model:
        note = f"{'the shapes of Qwen3.5-27B' if on_gpu else 'a tiny Qwen3.5'} in Q4_K_M, with random weights"
        say(f"No --model given: using {note}.")
    prompt = None
    if options.prompt is not None:
        if not (tokenizer := load_tokenizer(file.metadata)):
            raise ValueError(f"{file.name} has no tokenizer, so it cannot take --prompt")
        prompt = tokenizer.encode_chat([{"role": "user", "content": options.prompt}])
    # The head is off by default on the CPU, but it is what is being measured.
    wanted = options.acceptance or options.draft_length or (not on_gpu and not options.model)
    mtp = True if options.mtp is None and wanted else options.mtp
    context = (len(prompt) if prompt else options.depth) + tokens
    settings = {name: getattr(options, name) for name in ("batch", "mtp_max", "mtp_p_min", "kv_cache")}
    model = load(file, options.device, mtp, context, **settings)
    if not model.mtp:
        say(f"No run with MTP: {model.drafter}.")
    acceptances = (options.acceptance or ([None] if prompt else ACCEPTANCES)) if model.mtp else ()
    prompt = (
        prompt or torch.randint(model.vocabulary, (options.depth,), generator=torch.Generator().manual_seed(0)).tolist()
    )
    runs = options.repetitions or (5 if on_gpu else 1), int(on_gpu)
    report = measure(model, DecodeWorkload(prompt, tokens, acceptances, *runs, options.batch, options.draft_length))
    report["model"] = describe_model(file, model, note)
    print(json.dumps(report, indent=2) if options.json else _table(report))


def _table(report: dict[str, Any]) -> str:
    test = f"tg{report['tokens']} @ d{report['prompt_tokens']}" + f" x{report['batch']}" * (report["batch"] > 1)
    rows, plain = [], report["results"][0]["tokens_per_second"]["mean"]
    for result in report["results"]:
        scripted, speed = result["acceptance"] is not None, result["tokens_per_second"]
        mtp = f"acceptance {result['acceptance']:g}" if scripted else "head" if result["mtp"] else "off"
        drafts = f"{result['drafts_accepted']} of {result['drafts_made']}" if result["mtp"] else ""
        rows.append((*model_cells(report), test, mtp, drafts, rate_cell(speed), f"{speed['mean'] / plain:.2f}"))
    text = markdown_table(
        rows, ("model", "size", "device", "backend", "test", "MTP", "drafts accepted", "t/s", "ratio")
    )
    return f"{text}\n\n{SCRIPTED}" if any(result["acceptance"] is not None for result in report["results"]) else text
