"""Serve a model over HTTP, with OpenAI's, Anthropic's and llama-server's APIs."""

import argparse
import gc
import json
import logging
import os
import signal
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tritonkern.files.model_file import ModelFile, open_model
from tritonkern.model.loading import load, plan_load
from tritonkern.model.options import Options
from tritonkern.runtime.display import one_line
from tritonkern.runtime.errors import DeviceError, UnsupportedError
from tritonkern.server.settings import Settings
from tritonkern.text.chat_template import ChatTemplate
from tritonkern.tools import plan
from tritonkern.tools.options import add_loading, load_arguments, positive

LIBRARIES = ("pydantic", "starlette", "uvicorn")
KEY_VARIABLES = ("TRITONKERN_API_KEY", "LLAMA_API_KEY")
SAMPLING_FLAGS = {
    "temperature": ("--temperature", "--temp"),
    "top_k": ("--top-k",),
    "top_p": ("--top-p",),
    "min_p": ("--min-p",),
    "repetition_penalty": ("--repetition-penalty", "--repeat-penalty"),
    "presence_penalty": ("--presence-penalty",),
    "frequency_penalty": ("--frequency-penalty",),
}
DEFAULT_PARALLEL = 4
# The longest that the engine waits for the GIL, each time that torch has released it. Python's default is 5 ms.
SWITCH_SECONDS = 2e-4
EXIT_SECONDS = 20


class Terminated(KeyboardInterrupt):
    """SIGTERM, which interrupts as Ctrl-C does."""


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port")
    return int(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"this is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("this is not a JSON object")
    return value


def _optional(text: str) -> int | None:
    return None if text == "-1" else positive(text)


def _mebibytes(text: str) -> int | None:
    return None if text == "-1" else 0 if text == "0" else positive(text) << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--host", default=Settings.host, help="any but a loopback address needs a key" + default)
    add("--port", type=_port, default=Settings.port, help="0 takes a free one" + default)
    add("-a", "--alias", metavar="NAME", help="the model's name in the API (default: the file's)")
    text = f"sequences at once; they share one KV pool (default, or -1: {DEFAULT_PARALLEL})"
    add("-np", "--parallel", type=_optional, metavar="N", help=text)
    text = "memory for the states of cached prefixes; 0 is none (default, or -1: up to 8 GiB)"
    add("-cram", "--cache-ram", type=_mebibytes, metavar="MIB", help=text)
    add("--max-queue", type=positive, default=Settings.max_queue, metavar="N", help="sequences that may wait" + default)
    text = "exit if a step takes longer (default: 120, or 3600 with a CPU)"
    add("--step-timeout", type=positive, metavar="SECONDS", help=text)
    add("--print-plan", action="store_true", help="show what would run, and start nothing")
    add_loading(parser)

    add = parser.add_argument_group("access").add_argument
    add("--api-key-file", type=Path, metavar="FILE", help=f"a key on each line; or set {KEY_VARIABLES[0]}")
    add("--api-key", action="append", default=[], metavar="KEYS", help="other users can see these in the process list")
    add("--allow-no-key", action="store_true", help="let anyone who can reach --host use the model")
    text = "names besides localhost by which clients may call a server that has no key"
    add("--allowed-hosts", type=_names, default=(), metavar="NAMES", help=text)
    add("--cors-origins", type=_names, default=(), metavar="ORIGINS", help="web pages that may call it (default: none)")

    add = parser.add_argument_group(
        "defaults for requests", "Unless given, sampling is as the file recommends."
    ).add_argument
    for name, flags in SAMPLING_FLAGS.items():
        add(*flags, type=int if name == "top_k" else float, metavar="N")
    flags = "-n", "--max-tokens", "--predict", "--n-predict"
    add(*flags, type=_optional, metavar="N", help="default, or -1: until the context is full")
    add("-s", "--seed", type=lambda text: None if text == "-1" else int(text), help="default, or -1: a fresh one")
    add("--chat-template-file", type=Path, metavar="FILE", help="a Jinja template, instead of the model's")
    add("--chat-template-kwargs", type=_json_object, default={}, metavar="JSON", help="variables for the template")
    add("--reasoning", choices=("on", "off", "auto"), default="auto", help="sets enable_thinking; auto is on" + default)
    add("--reasoning-budget", type=int, choices=(-1, 0), default=-1, help="0 is --reasoning off")

    add = parser.add_argument_group("accepted from llama-server, for what always happens").add_argument
    add("--jinja", "--metrics", "--no-webui", "--no-ui", "--kv-unified", "--cont-batching", action="store_true")
    add("-fa", "--flash-attn", nargs="?", choices=("on", "auto"))


def _keys(options: argparse.Namespace) -> tuple[str, ...]:
    """A source that holds no key is an error, so that a slip does not leave the server open."""
    sources = [("--api-key", _names(text)) for text in options.api_key]
    sources += [(name, _names(os.environ[name])) for name in KEY_VARIABLES if os.environ.get(name)]
    if options.api_key_file:
        lines = map(str.strip, options.api_key_file.read_text("utf-8-sig").splitlines())
        sources.append((options.api_key_file, tuple(line for line in lines if line and not line.startswith("#"))))
    for name, keys in sources:
        if not keys:
            raise ValueError(f"{name} holds no key")
    return tuple(key for _, keys in sources for key in keys)


def _settings(options: argparse.Namespace) -> Settings:
    given = {name: getattr(options, name) for name in (*SAMPLING_FLAGS, "max_tokens", "seed")}
    defaults = {name: value for name, value in given.items() if value is not None}
    Options(**defaults, template_args=options.chat_template_kwargs)  # refuses a bad value before the model is loaded
    thinking = {"enable_thinking": options.reasoning != "off" and options.reasoning_budget != 0}
    names = "host", "port", "alias", "allow_no_key", "allowed_hosts", "cors_origins", "max_queue", "step_timeout"
    return Settings(
        keys=_keys(options),
        defaults=defaults,
        template_args=thinking | options.chat_template_kwargs,
        **{name: getattr(options, name) for name in names},
    )


def _model_file(options: argparse.Namespace) -> ModelFile:
    if not options.chat_template_file:
        return open_model(options.model)
    ChatTemplate(source := options.chat_template_file.read_text("utf-8"))  # refuses one that does not compile
    file = open_model(options.model)
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith("tokenizer.chat_template")}
    return replace(file, metadata=metadata | {"tokenizer.chat_template": source})


def _load_arguments(options: argparse.Namespace) -> dict[str, Any]:
    sizes = {"batch": options.parallel or DEFAULT_PARALLEL, "prefix_cache": options.cache_ram}
    return load_arguments(options) | sizes | {"path": _model_file(options)}


def _terminate(*_: object) -> None:
    raise Terminated


def run(options: argparse.Namespace) -> None:
    settings = _settings(options)
    if options.print_plan:
        print(plan.describe(*plan_load(**_load_arguments(options))))
        print(f"server   {one_line(settings.host)}, port {settings.port}, with {'a' if settings.keys else 'no'} key")
        return
    if not all(map(find_spec, LIBRARIES)):
        raise UnsupportedError("serve needs its extra: pip install 'tritonkern[serve]'")
    from tritonkern.server.server import Server
    from tritonkern.server.worker import exit_after

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("tritonkern.server").setLevel(logging.INFO)
    try:
        signal.signal(signal.SIGTERM, _terminate)
        with Server(settings) as server:
            logging.getLogger("tritonkern.server").info("loading; listening on %s", server.url)
            model = load(**_load_arguments(options))
            if model.device.type == "cpu":  # where `load` warms nothing up, and torch's first op takes seconds
                model.generate([0], 2)
            else:
                model.engine.allocate_prefix_cache()
            service = server.prepare(model)
            # A full collection would otherwise walk the vocabulary and all of torch, in the middle of a reply.
            gc.collect()
            gc.freeze()
            sys.setswitchinterval(SWITCH_SECONDS)
            server.run(service)
    except Terminated:
        pass
    except DeviceError:
        exit_after(EXIT_SECONDS)  # the driver may hang while it lets go of a faulted device
        raise
    finally:
        gc.unfreeze()  # or Triton's bindings report leaks at exit
