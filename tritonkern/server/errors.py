"""Errors as clients see them. One shape serves every API: llama-server's, with the `type` that Anthropic's adds."""

import asyncio
import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from tritonkern.runtime.display import one_line

log = logging.getLogger("tritonkern.server")

MAX_MESSAGE_LENGTH = 1000
SHUTTING_DOWN = "the server is shutting down"
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


class ApiError(Exception):
    """`details` are further fields of the error, or replace its `type`."""

    def __init__(self, status: int, message: str, **details: Any) -> None:
        super().__init__(one_line(message[:MAX_MESSAGE_LENGTH]))
        self.status = status
        self.fields = {"code": status, "message": str(self), "type": TYPES.get(status, "invalid_request_error")}
        self.fields |= details

    @property
    def body(self) -> dict[str, Any]:
        return {"type": "error", "error": self.fields}


class ContextError(ApiError):
    """Agents compact their history when they recognize one of this message's two wordings."""

    def __init__(self, tokens: int, context: int) -> None:
        message = f"prompt is too long: {tokens} tokens > {context} maximum; it exceeds the available context size"
        super().__init__(400, message, type="exceed_context_size_error", n_prompt_tokens=tokens, n_ctx=context)


def as_api_error(error: BaseException) -> ApiError:
    """Bad input is always a ValueError or a TypeError. It must be a 4xx, because clients retry a 5xx."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, asyncio.CancelledError):  # uvicorn cancels what has not ended when it stops
        return ApiError(503, SHUTTING_DOWN)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, ValidationError):
        first = error.errors(include_url=False, include_input=False)[0]
        return ApiError(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    if isinstance(error, ValueError | TypeError):
        return ApiError(400, str(error))
    log.error("a request failed", exc_info=error)
    return ApiError(500, f"{type(error).__name__}: {error}")
