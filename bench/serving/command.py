"""Put the same load on tritonkern's server, on llama-server, and on the engine called directly. Nothing drafts.

Each target is started once and runs every workload. Prompts are token ids; replies are greedy and of a fixed length.
"""

import argparse
import asyncio
import gc
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from bench.protocol import ROOT, machine
from bench.serving import crowd, workloads
from bench.serving.direct import Direct
from bench.serving.processes import started
from bench.serving.remote import Remote
from bench.serving.workloads import Client, Prompts, Row, summarize
from tritonkern.model.loading import load
from tritonkern.runtime.display import markdown_table
from tritonkern.runtime.writing import check_output, json_kind, write_text
from tritonkern.timing.block_check import CheckError
from tritonkern.tools.options import add_device, positive, say

FORMAT_VERSION = 1
RESULTS = json_kind("result of serve.py", lambda fields: fields.keys() >= {"version", "workloads", "rows"})
WORKLOADS = ("streams", "burst", "agents", "history", "crowd")
TARGETS = ("server", "llama", "engine")
ONLY_IN_JSON = ("rates", "missing ids", "faults", "statuses")


def _add_sizes(parser: argparse.ArgumentParser, flag: str, text: str, **sizes: int) -> None:
    names, default = tuple(map(str.upper, sizes)), list(sizes.values())
    parser.add_argument(flag, nargs=len(sizes), type=positive, default=default, metavar=names, help=f"{text} {default}")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", help="a GGUF file, on which each target is started")
    source.add_argument("--url", help="a server that is running; a key comes from TRITONKERN_API_KEY")
    add("--targets", nargs="+", choices=TARGETS, help="default: server and engine, and llama with --llama")
    add("--llama", type=Path, metavar="DIR", help="the folder that holds llama-server")
    add("--llama-args", default="-ngl 999 -fa on -b 4096 -ub 4096", metavar="TEXT", help="default: %(default)s")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--stream-counts", nargs="+", type=positive, default=[1, 48], metavar="N", help="default: %(default)s")
    _add_sizes(parser, "--streams", "long replies, at each of --stream-counts", prompt=64, reply=512)
    _add_sizes(parser, "--burst", "requests that arrive together", clients=16, prompt=512, reply=128)
    text = "conversations that share a first prompt"
    _add_sizes(parser, "--agents", text, clients=4, shared=12000, turns=10, message=500, reply=64)
    text = "a long chat's next turn, at once and after other requests, and a prompt that leaves it"
    _add_sizes(parser, "--history", text, first=16000, message=300, others=8, kept=9000)
    text = "clients of which some leave, stall or send nonsense; not for the engine"
    _add_sizes(parser, "--crowd", text, clients=256, prompt=64, reply=32, rounds=5)
    add(
        "--repeats",
        type=positive,
        default=3,
        metavar="N",
        help="runs of streams, burst and history (default: %(default)s)",
    )
    add("--parallel", type=positive, metavar="N", help="slots (default: what the widest workload but the crowd needs)")
    add("--seed", type=int, default=0, help="change it to run again on a server that has cached the prompts")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add_device(parser)
    options = parser.parse_args(arguments)
    if options.url and (options.targets or options.llama):
        parser.error("--url is the only target, so --targets and --llama do not apply")
    if "llama" in (options.targets or ()) and not options.llama:
        parser.error("the target llama needs --llama DIR")
    return options


def _capacity(options: argparse.Namespace) -> tuple[int, int]:
    """The slots, and the context of each, that the workloads need."""
    agents, shared, turns, message, reply = options.agents
    needs = {
        "streams": (max(options.stream_counts), sum(options.streams)),
        "burst": (options.burst[0], sum(options.burst[1:])),
        "agents": (agents, shared + turns * (message + reply)),
        "history": (1, options.history[0] + 3 * options.history[1]),
        "crowd": (options.burst[0], options.crowd[1] + crowd.GREED * options.crowd[2]),
    }
    slots, tokens = map(max, zip(*map(needs.get, options.workloads), strict=True))
    return options.parallel or slots, (tokens // 256 + 1) * 256


@contextmanager
def _target(name: str, options: argparse.Namespace) -> Iterator[tuple[Remote | Direct, int | None]]:
    """A target that is ready, and its process if it is a server that was started here."""
    slots, context = _capacity(options)
    if name == "url":
        yield Remote(options.url), None
        return
    if name == "engine":
        model = load(options.model, options.device, mtp=False, context=context, batch=slots)
        # As the server does.
        if model.device.type != "cpu":
            model.engine.allocate_prefix_cache()
        gc.freeze()
        try:
            yield Direct(model), None
        finally:
            gc.unfreeze()
        return
    if name == "llama":
        command = [options.llama / "llama-server", *shlex.split(options.llama_args), "--ctx-size", slots * context]
        variable, folder = "LD_LIBRARY_PATH", options.llama
    else:
        command = [sys.executable, "-m", "tritonkern", "serve", "--no-mtp", "--ctx-size", context]
        command += ["--device", options.device] if options.device else []
        variable, folder = "PYTHONPATH", ROOT
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))
    with started([*command, "--model", options.model, "--parallel", slots], {variable: path}) as (url, pid):
        yield Remote(url), pid


def _cases(options: argparse.Namespace) -> Iterator[tuple[str, int, Callable[[Prompts], list[Client]]]]:
    """Each one's name, runs and clients."""

    def clients_of(make: Callable[..., list[Client]], *sizes: int) -> Callable[[Prompts], list[Client]]:
        return lambda prompts: make(prompts, *sizes)

    if "streams" in options.workloads:
        for count in options.stream_counts:
            yield f"streams, {count}", options.repeats, clients_of(workloads.requests, count, *options.streams)
    if "burst" in options.workloads:
        yield "burst", options.repeats, clients_of(workloads.requests, *options.burst)
    if "agents" in options.workloads:
        yield "agents", 1, clients_of(workloads.agents, *options.agents)


def _crowd(remote: Remote, pid: int | None, prompts: Prompts, sizes: Sequence[int]) -> Row:
    """Memory is read after each round. The GPU's is the driver's count, for all programs."""
    rounds, resident, on_device = [], [], []
    for _ in range(sizes[-1]):
        rounds.append(asyncio.run(crowd.run_round(remote, prompts, *sizes[:-1])))
        if pid:
            resident.append(psutil.Process(pid).memory_info().rss >> 20)
            on_device += [used >> 20] if (used := machine.used_device_bytes()) else []
    statuses = [status for each in rounds for status in each.statuses]
    return summarize([each.answers for each in rounds]) | {
        "nonsense with a 4xx": f"{sum(400 <= status < 500 for status in statuses)} of {len(statuses)}",
        "statuses": sorted(set(statuses)),
        "RSS, MiB": resident or None,
        "GPU, MiB": on_device or None,
    }


def _measure(target: Remote | Direct, pid: int | None, options: argparse.Namespace) -> Iterator[Row]:
    prompts_for = partial(Prompts, target.vocabulary)
    target.run(workloads.requests(prompts_for(f"{options.seed} warm-up"), 2, 32, 4))
    for name, count, clients in _cases(options):
        prompts = prompts_for(f"{options.seed} {name}")
        yield {"workload": name} | summarize([target.run(clients(prompts)) for _ in range(count)])
    if "history" in options.workloads:
        prompts = prompts_for(f"{options.seed} history")
        runs = [target.run([workloads.history(prompts, *options.history)]) for _ in range(options.repeats)]
        for name, index in workloads.HISTORY_TURNS.items():
            yield {"workload": f"history, {name}"} | summarize([[answers[index]] for answers in runs])
    if "crowd" in options.workloads and isinstance(target, Remote):
        yield {"workload": "crowd"} | _crowd(target, pid, prompts_for(f"{options.seed} crowd"), options.crowd)


def run(arguments: Sequence[str] | None) -> None:
    options = _parse(arguments)
    if options.json:
        check_output(options.json, RESULTS)
    chosen = options.targets or [name for name in TARGETS if options.llama or name != "llama"]
    sizes = {name: getattr(options, name) for name in options.workloads}
    rows: list[Row] = []
    try:
        # The engine is last, because it loads in this process.
        for name in ["url"] if options.url else [name for name in TARGETS if name in chosen]:
            with _target(name, options) as (target, pid):
                for row in _measure(target, pid, options):
                    rows.append({"target": name} | row)
                    say(f"{name}, {row['workload']}: {row['tokens/s']:.1f} tokens a second {row['faults'] or ''}")
    finally:
        if rows:
            shown = [{key: value for key, value in row.items() if key not in ONLY_IN_JSON} for row in rows]
            print(markdown_table(shown, float_format=",.1f"))
        if rows and options.json:
            about = {"version": FORMAT_VERSION, "machine": machine.describe(), "model": options.model}
            write_text(options.json, RESULTS, json.dumps(about | {"workloads": sizes, "rows": rows}, indent=1))
    if lost := sum(row["requests"] - row["answered"] for row in rows):
        raise CheckError(f"{lost} requests were not answered in full")
