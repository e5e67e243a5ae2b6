"""A server over HTTP. Ours and llama-server get the same bytes."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import aiohttp

from bench.peers.llama_server import GREEDY, NO_PARSER
from bench.serving.workloads import Answer, Ask, Client

ROUTE = "/v1/completions"
# llama-server streams token ids only on its own route.
ROUTE_WITH_IDS = "/completion"
SILENCE_SECONDS = 600


def body_of(ask: Ask) -> dict[str, Any]:
    fixed = {"stream": True, "ignore_eos": True, "cache_prompt": True, "chat_parser": NO_PARSER, **GREEDY}
    return {"prompt": ask.prompt, "max_tokens": ask.max_tokens, **fixed}


class Remote:
    def __init__(self, url: str) -> None:
        key = os.environ.get("TRITONKERN_API_KEY")
        self.url, self.headers = url.rstrip("/"), {"Authorization": f"Bearer {key}"} if key else {}
        self.vocabulary: int = asyncio.run(self._vocabulary())

    def session(self) -> aiohttp.ClientSession:
        # A connection is not used again: llama-server closes its own after a stream, without saying so.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(sock_read=SILENCE_SECONDS)
        return aiohttp.ClientSession(connector=connector, headers=self.headers, timeout=timeout, read_bufsize=1 << 20)

    async def _vocabulary(self) -> int:
        async with self.session() as session, session.get(self.url + "/v1/models") as response:
            if not response.ok:
                raise ValueError(f"{self.url} answered {response.status}: {(await response.text())[:200]}")
            return (await response.json())["data"][0]["meta"]["n_vocab"]

    def run(self, clients: Sequence[Client]) -> list[Answer]:
        return asyncio.run(self.run_together(clients))

    async def run_together(self, clients: Sequence[Client]) -> list[Answer]:
        answers: list[Answer] = []

        async def follow(client: Client) -> None:
            with suppress(StopIteration):
                ask = next(client)
                while True:
                    answers.append(answer := await self._complete(session, ask))
                    ask = client.send(answer)

        async with self.session() as session:
            await asyncio.gather(*map(follow, clients))
        return answers

    async def _complete(self, session: aiohttp.ClientSession, ask: Ask) -> Answer:
        body, url = json.dumps(body_of(ask)), self.url + (ROUTE_WITH_IDS if ask.wants_ids else ROUTE)
        answer = Answer(ask, time.perf_counter())
        try:
            async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as response:
                if not response.ok:
                    raise ValueError(f"status {response.status}: {await response.text()}")
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        _note(answer, json.loads(line[6:]))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            answer.error = f"{type(error).__name__}: {str(error)[:200]}"
        answer.ended = time.perf_counter()
        return answer


def _note(answer: Answer, chunk: dict[str, Any]) -> None:
    """Neither server sends a chunk before the first token. Only the last one has the timings."""
    if "error" in chunk:
        raise ValueError(chunk["error"])
    if answer.first is None:
        answer.first = time.perf_counter()
    answer.ids += chunk.get("tokens", ())
    if timings := chunk.get("timings"):
        answer.generated, answer.cached = timings["predicted_n"], timings["cache_n"]
