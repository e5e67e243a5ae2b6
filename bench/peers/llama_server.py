"""llama.cpp as a runtime: llama-server on loopback, driven with token ids.

Times are the server's own, from the start of the prompt to each sampled token, so HTTP and JSON cost it nothing.
"""

import json
import os
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection
from typing import Any

from bench.protocol.engine import Engine, make_reply
from bench.protocol.jobs import Reply

HOST = "127.0.0.1"
# With one candidate left, the server spends no softmax on the whole vocabulary.
GREEDY = {"temperature": 0, "samplers": ["top_k"], "top_k": 1}
# Some builds parse a reply as chat text, and fail if it is not UTF-8. This parser reads nothing; others ignore it.
NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class LlamaServer(Engine):
    server: subprocess.Popen | None = None

    def _command(self, *arguments: object) -> list[str]:
        return [os.path.expanduser(self.settings.server), *map(str, arguments)]

    def describe(self) -> dict[str, Any]:
        version, cards = (
            subprocess.check_output(self._command(flag), stderr=subprocess.STDOUT, text=True).strip()
            for flag in ("--version", "--list-devices")
        )
        return {
            "cards": [line.strip() for line in cards.partition("Available devices:")[2].splitlines() if line.strip()],
            "versions": {"llama.cpp": version.rpartition("version:")[2].strip()},
        }

    def load(self) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        # Of two values for one flag the server takes the last, so these hold whatever the spec gives.
        fixed = ("--model", self.path, "--ctx-size", self.context, "--parallel", 1, "--host", HOST, "--port", self.port)
        self.server = subprocess.Popen(self._command(*self.settings.arguments, *fixed))
        while self.server.poll() is None:
            with suppress(ConnectionError):
                if self._call("GET", "/health")[0] == 200:
                    return
            time.sleep(0.02)
        raise RuntimeError(f"llama-server exited with {self.server.returncode} while loading; see log.txt")

    def unload(self) -> None:
        if self.server:
            self.server.kill()
            self.server.wait()

    def _call(self, method: str, route: str, body: str | None = None) -> tuple[int, bytes]:
        with closing(HTTPConnection(HOST, self.port)) as connection:
            connection.request(method, route, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def _complete(self, prompt: list[int], unread: int, **options: object) -> tuple[list[int], float, float]:
        """The new tokens, the seconds until the first, and the seconds for the others."""
        # Not streamed, since the stream leaves out a token that ends inside a character.
        request = {"prompt": prompt, "return_tokens": True, "chat_parser": NO_PARSER, **GREEDY}
        request |= {"cache_prompt": unread < len(prompt), "response_fields": ["tokens", "timings"], **options}
        status, body = self._call("POST", "/completion", json.dumps(request))
        if status != 200:
            raise RuntimeError(f"llama-server answered {status}: {body[:300].decode(errors='replace')}")
        answer = json.loads(body)
        timings = answer["timings"]
        if timings["prompt_n"] != unread:
            raise RuntimeError(f"llama-server read {timings['prompt_n']} prompt tokens instead of {unread}")
        return answer["tokens"], timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3

    def feed(self, tokens: list[int], fresh: bool) -> tuple[int, float]:
        self.sequence: list[int] = tokens if fresh else self.sequence + tokens
        chosen, took, _ = self._complete(self.sequence, len(tokens), n_predict=1)
        return chosen[0], took

    def stock(self, prompt: list[int], count: int, stop_tokens: Sequence[int]) -> Reply:
        tokens, first, rest = self._complete(prompt, len(prompt), n_predict=count, ignore_eos=not stop_tokens)
        if set(tokens[:-1]) & set(stop_tokens) or (len(tokens) < count and tokens[-1] not in stop_tokens):
            raise RuntimeError(f"llama-server ended at token {tokens[-1]}; its stop tokens are not the manifest's")
        return make_reply(tokens, stop_tokens, first, rest)
