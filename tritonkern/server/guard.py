"""What every request passes first: the checks of its host, origin and key, and its line in the log."""

import asyncio
import hmac
import ipaddress
import time
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tritonkern.runtime.display import one_line
from tritonkern.server.errors import ApiError, as_api_error, log
from tritonkern.server.settings import Settings
from tritonkern.server.wire import error_response

HEALTH = ("/health", "/v1/health")
POLLED = (*HEALTH, "/metrics")
# nginx's status for a client that left before its answer.
CLIENT_LEFT = 499


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class Guard:
    """Also turns an exception into an error response. A handler may leave a `summary` in the scope, for the log."""

    def __init__(self, app: ASGIApp, settings: Settings, is_ready: Callable[[], bool]) -> None:
        self._app, self._origins, self._is_ready = app, settings.cors_origins, is_ready
        self._keys = [key.encode() for key in settings.keys]
        names = "localhost", settings.host, *settings.allowed_hosts, *map(_host_name, settings.cors_origins)
        self._hosts = {name.lower() for name in names if name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), CLIENT_LEFT

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check(Headers(scope=scope), scope["path"])
            await self._app(scope, receive, noting_status)
        except ClientDisconnect:
            pass
        except (Exception, asyncio.CancelledError) as error:
            refusal = as_api_error(error)
            scope["summary"] = refusal.fields["type"]  # its message may quote the prompt
            if status == CLIENT_LEFT:
                await error_response(refusal)(scope, receive, noting_status)
        finally:
            if scope["path"] not in POLLED or status not in (200, 503):
                route, seconds = f"{scope['method']} {scope['path'][:80]}", time.perf_counter() - started
                log.info("%s", one_line(f"{route} {status} {seconds:.3f} s {scope.get('summary', '')}"))

    def _check(self, headers: Headers, path: str) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # A web page can point its own name at this machine (DNS rebinding), but it cannot know a key.
        if not (self._keys or (name := _host_name(f"//{host}")) in self._hosts or _is_address(name)):
            raise ApiError(403, f"the Host {host[:80]!r} is not allowed; use a key, or list it in --allowed-hosts")
        if origin is None:
            is_foreign = headers.get("sec-fetch-site") == "cross-site"
        else:
            is_foreign = origin not in self._origins and origin.partition("://")[2] != host
        if is_foreign and "*" not in self._origins:
            raise ApiError(403, "the request's Origin is not allowed; list it in --cors-origins")
        if self._keys and path not in HEALTH and not self._has_key(headers):
            raise ApiError(401, "the API key is missing or wrong; send it as a Bearer token, or in X-Api-Key")
        if not self._is_ready():
            raise ApiError(503, "Loading model")

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return any(hmac.compare_digest(offer.encode("latin-1"), key) for offer in offers for key in self._keys)
