"""The one path of every API that generates: translate, prepare, run, and answer whole or as a stream."""

import asyncio
import time

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from tritonkern.model.reply import Reply
from tritonkern.server.apis.base import Api
from tritonkern.server.errors import ContextError, as_api_error
from tritonkern.server.jobs import Job
from tritonkern.server.service import Service
from tritonkern.server.settings import PING_SECONDS
from tritonkern.server.wire import json_response, parse, read_body

# The last one keeps nginx from holding events back.
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer:
    """One request, as an ASGI call. When its client leaves, it is cancelled wherever it is."""

    def __init__(self, service: Service, kind: type[Api], scope: Scope, receive: Receive, send: Send) -> None:
        self._service, self._kind, self._scope, self._receive, self._send = service, kind, scope, receive, send
        self._job: Job | None = None

    async def run(self) -> None:
        work = asyncio.create_task(self._work(await read_body(Request(self._scope, self._receive))))
        # After the body, the only message is the disconnect.
        left = asyncio.ensure_future(self._receive())
        try:
            while not (await asyncio.wait((work, left), timeout=PING_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                if self._job:
                    self._job.changed.set()  # so that it sends a ping
            if work.done():
                work.result()
        finally:
            work.cancel()
            left.cancel()
            if self._job:
                self._scope["summary"] = self._job.summary()

    def _prepare(self, body: bytes) -> tuple[Api, list[Reply] | ContextError]:
        api = self._kind(self._service, parse(body))
        try:
            return api, api.prepare(len(body))
        except ContextError as error:
            if api.stream and api.streams_overflow:
                return api, error
            raise

    async def _work(self, body: bytes) -> None:
        service = self._service
        api, replies = await service.off_loop(lambda: self._prepare(body))
        if isinstance(replies, ContextError):
            await self._start_stream()
            return await self._write(api.failure(replies), more=False)
        job = self._job = Job(replies, api.n)
        with service.dispatcher.running(job):
            if api.stream:
                return await self._stream(api, job)
            while not job.done:
                await job.take()
        response = await service.in_thread(lambda: json_response(api.whole(job)))
        await response(self._scope, self._receive, self._send)

    async def _start_stream(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})

    async def _write(self, events: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": events, "more_body": more})

    async def _stream(self, api: Api, job: Job) -> None:
        """Whatever has gathered since the last write goes out in one."""
        await self._start_stream()
        events, written_at = api.opening(job), time.monotonic()
        try:
            while not job.done:
                now = time.monotonic()
                if events or now - written_at > PING_SECONDS / 2:
                    await self._write(events or api.ping())
                    written_at = now
                events = b"".join([api.events(choice, piece) for choice, piece in await job.take()])
            events += api.closing(job)
        except Exception as error:
            job.error = failure = as_api_error(error)
            events = api.failure(failure)
        await self._write(events, more=False)
