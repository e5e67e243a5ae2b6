"""JSON on the wire: a request's body, a response, and a server-sent event."""

import asyncio
from itertools import chain
from typing import Any

from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import Response

from tritonkern.server.errors import ApiError
from tritonkern.server.settings import CLIENT_SECONDS, MAX_BODY_BYTES, MAX_BRACKETS, MAX_NESTING

Json = dict[str, Any]


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    chunks, size = [], 0
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {CLIENT_SECONDS} s") from None
    return b"".join(chunks)


def parse(body: bytes) -> Json:
    if body.count(b"{") + body.count(b"[") > MAX_BRACKETS:
        raise ValueError(f"the body has more than {MAX_BRACKETS:,} opening brackets")
    try:
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise TypeError("the body must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return value
    raise ValueError(f"the body is nested more than {MAX_NESTING} levels deep")


def encode(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def json_response(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status)


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(name: str, /, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))
