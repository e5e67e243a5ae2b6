"""The routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from tritonkern.server.answering import Answer
from tritonkern.server.apis import utilities
from tritonkern.server.apis.anthropic import Messages
from tritonkern.server.apis.base import Api, ChatApi
from tritonkern.server.apis.chat import ChatCompletions
from tritonkern.server.apis.completions import Completions, NativeCompletion
from tritonkern.server.apis.responses import Responses
from tritonkern.server.errors import ApiError
from tritonkern.server.guard import HEALTH
from tritonkern.server.metrics import prometheus_text
from tritonkern.server.service import Service
from tritonkern.server.wire import Json, json_response, parse, read_body

Handler = Callable[[Request], Awaitable[Response]]

UNSUPPORTED = {
    "embeddings": ("/embedding", "/embeddings", "/v1/embeddings"),
    "reranking": ("/rerank", "/reranking", "/v1/rerank", "/v1/reranking"),
    "images": ("/v1/images/{rest:path}",),
    "audio": ("/v1/audio/{rest:path}",),
    "infill": ("/infill",),
    "slots": ("/slots", "/slots/{rest:path}"),
}


class Generating:
    def __init__(self, service: Service, kind: type[Api]) -> None:
        self._service, self._kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Answer(self._service, self._kind, scope, receive, send).run()


def _both(path: str) -> tuple[str, str]:
    return path, f"/v1{path}"


def _count_tokens(kind: type[ChatApi], service: Service, body: Json) -> Json:
    return {"input_tokens": kind(service, body).count_tokens()}


def _refusing(feature: str) -> Handler:
    async def refuse(request: Request) -> Response:
        raise ApiError(501, f"this server only generates text; it does not support {feature}")

    return refuse


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise ApiError(404, f"there is no route {scope['path'][:80]!r}")


def make_router(service: Service) -> Router:
    def getting(describe: Callable[[Service], Any]) -> Handler:
        async def get(request: Request) -> Response:
            return json_response(describe(service))

        return get

    def posting(compute: Callable[[Service, Json], Any]) -> Handler:
        async def post(request: Request) -> Response:
            body = await read_body(request)
            return await service.off_loop(lambda: json_response(compute(service, parse(body))))

        return post

    async def metrics(request: Request) -> Response:
        response = PlainTextResponse(prometheus_text(service.dispatcher))
        response.raw_headers.append((b"Process-Start-Time-Unix", b"%d" % service.started))
        return response

    posts: dict[tuple[str, ...], Any] = {
        _both("/chat/completions"): Generating(service, ChatCompletions),
        ("/v1/completions",): Generating(service, Completions),
        ("/completion", "/completions"): Generating(service, NativeCompletion),
        _both("/responses"): Generating(service, Responses),
        ("/v1/messages",): Generating(service, Messages),
        _both("/chat/completions/input_tokens"): posting(partial(_count_tokens, ChatCompletions)),
        _both("/responses/input_tokens"): posting(partial(_count_tokens, Responses)),
        ("/v1/messages/count_tokens",): posting(partial(_count_tokens, Messages)),
        ("/tokenize",): posting(utilities.tokenize),
        ("/detokenize",): posting(utilities.detokenize),
        ("/apply-template",): posting(utilities.apply_template),
    }
    gets: dict[tuple[str, ...], Handler] = {
        HEALTH: getting(lambda _: {"status": "ok"}),
        _both("/models"): getting(utilities.list_models),
        ("/v1/models/{name:path}",): getting(utilities.describe_model),
        ("/props",): getting(utilities.props),
        ("/metrics",): metrics,
    }
    refusals = {paths: _refusing(feature) for feature, paths in UNSUPPORTED.items()}
    routes = [
        Route(path, handler, methods=methods)
        for methods, table in ((["POST"], posts), (["GET"], gets), (["GET", "POST"], refusals))
        for paths, handler in table.items()
        for path in paths
    ]
    return Router(routes, redirect_slashes=False, default=_not_found)
