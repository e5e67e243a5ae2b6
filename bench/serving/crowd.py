"""Many clients at once, of which a tenth leave, a tenth stall and a tenth send nonsense."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress
from itertools import cycle, islice
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from bench.serving.remote import ROUTE, Remote, body_of
from bench.serving.workloads import Answer, Ask, Prompts, requests

NONSENSE = (
    b"{",
    b"\xff\xfe",
    b"[" * 10000,
    b'{"prompt": {}}',
    b'{"prompt": [-5]}',
    b'{"prompt": [1], "temperature": "hot"}',
)
# Those who leave or stall ask for this many times as much, so that they would be noticed if they kept their slots.
GREED = 4


class Round(NamedTuple):
    """The ordinary clients' answers, and the status that each piece of nonsense got, or 0 for none."""

    answers: list[Answer]
    statuses: list[int]


async def _send(remote: Remote, ask: Ask, share: float = 1.0) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Open a connection and send that share of a request's body."""
    url, body = urlsplit(remote.url), json.dumps(body_of(ask)).encode()
    headers = {"Host": url.netloc, "Content-Type": "application/json", "Content-Length": len(body), **remote.headers}
    lines = [f"POST {url.path}{ROUTE} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    is_secure = url.scheme == "https"
    reader, writer = await asyncio.open_connection(url.hostname, url.port or (443 if is_secure else 80), ssl=is_secure)
    writer.write("\r\n".join(lines).encode() + body[: int(share * len(body))])
    await writer.drain()
    return reader, writer


async def _leave(remote: Remote, ask: Ask, after: bytes) -> None:
    """Leave once that has arrived."""
    with suppress(OSError, EOFError):
        reader, writer = await _send(remote, ask)
        try:
            if after:
                await reader.readuntil(after)
        finally:
            writer.transport.abort()


async def _stall(remote: Remote, ask: Ask, share: float, until_the_end: AsyncExitStack) -> None:
    with suppress(OSError):
        _, writer = await _send(remote, ask, share)
        writer.transport.pause_reading()  # type: ignore[attr-defined]
        until_the_end.callback(writer.transport.abort)


async def _status_for(session: aiohttp.ClientSession, url: str, body: bytes) -> int:
    try:
        async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as response:
            return response.status
    except (aiohttp.ClientError, TimeoutError):
        return 0


async def run_round(remote: Remote, prompts: Prompts, clients: int, length: int, count: int) -> Round:
    def greedy() -> Ask:
        return Ask(prompts.take(length), GREED * count)

    tenth = clients // 10
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(remote.session())
        unruly = [_leave(remote, greedy(), after) for after in islice(cycle((b"", b"data: ")), tenth)]
        unruly += [_stall(remote, greedy(), share, stack) for share in islice(cycle((1.0, 0.5)), tenth)]
        nonsense = [_status_for(session, remote.url + ROUTE, body) for body in islice(cycle(NONSENSE), tenth)]
        ordinary = remote.run_together(requests(prompts, clients - 3 * tenth, length, count))
        _, statuses, answers = await asyncio.gather(asyncio.gather(*unruly), asyncio.gather(*nonsense), ordinary)
    return Round(answers, statuses)
