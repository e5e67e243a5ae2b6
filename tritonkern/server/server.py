"""The process: a socket, a thread for HTTP, and the calling thread for the engine."""

import asyncio
import ipaddress
import socket
import threading
from typing import Self

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from tritonkern.model.model import Model
from tritonkern.runtime.errors import DeviceError
from tritonkern.server.app import make_router
from tritonkern.server.errors import SHUTTING_DOWN, log
from tritonkern.server.guard import Guard
from tritonkern.server.service import Service
from tritonkern.server.settings import CLIENT_SECONDS, Settings

# Longer than clients keep an idle connection, so that none is closed just as it is used again.
KEEP_ALIVE_SECONDS = 120
SHUTDOWN_SECONDS = 1


def listen(settings: Settings) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM))
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.keys or settings.allow_no_key):
            raise ValueError(f"other machines can reach {settings.host}: give --api-key-file, or --allow-no-key")
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise OSError(f"cannot listen on {settings.host}, port {settings.port}: {error.strerror}") from None
    # Connections inherit both. With the second, the kernel drops a client that has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * CLIENT_SECONDS)
    return listener


class Server:
    """Inside its `with` block it answers 503, until `prepare` has been given a model and `run` is called."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._listener = settings, listen(settings)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._router: Router | None = None
        app: ASGIApp = Guard(self._route, settings, lambda: self._router is not None)
        if settings.cors_origins:
            app = CORSMiddleware(app, settings.cors_origins, allow_methods=("GET", "POST"), allow_headers=("*",))
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        self._http, self._loop = uvicorn.Server(config), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve_http, name="tritonkern-http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._http.should_exit = True
        self._thread.join(5 * SHUTDOWN_SECONDS)

    def _serve_http(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._http.serve([self._listener]))

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        assert self._router
        scope["app"] = self  # with this key, the router raises its 405, which then gets our shape
        await self._router(scope, receive, send)

    def prepare(self, model: Model) -> Service:
        return Service(model, self._settings)

    def run(self, service: Service) -> None:
        """Run the engine until its worker is stopped, or an exception ends it. Requests in flight then get a 503."""
        self._router, reason = make_router(service), SHUTTING_DOWN
        try:
            log.info("ready: %s", service.summary())
            service.worker.run(lambda outputs: self._loop.call_soon_threadsafe(service.dispatcher.deliver, outputs))
        except Exception as error:
            log.exception(reason := "the engine failed")
            raise DeviceError(f"{reason}: {error}") from error
        finally:
            self._loop.call_soon_threadsafe(service.dispatcher.close, reason)
