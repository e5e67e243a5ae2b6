"""A server's settings and limits. This module needs none of the server's libraries."""

from dataclasses import dataclass, field
from typing import Any

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64
# Objects and lists cost far more than their bytes. Their opening brackets can be counted before any is built.
MAX_BRACKETS = 1 << 18
MAX_CHOICES = 16
# Prompts times choices, in one request.
MAX_SEQUENCES = 256
# Pieces of each reply that may wait for a client that does not read, after the socket's own buffers have filled.
MAX_BACKLOG = 8192
# How long a client may take over its body, or leave a full socket unread.
CLIENT_SECONDS = 60
PING_SECONDS = 10

# llama-server's. The file's recommendations, the command line and the request override them, in that order.
DEFAULT_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


@dataclass(frozen=True)
class Settings:
    """`defaults` are keywords of `Options`. `step_timeout=None` suits the model's devices."""

    host: str = "127.0.0.1"
    port: int = 8080
    alias: str | None = None
    keys: tuple[str, ...] = field(default=(), repr=False)
    allow_no_key: bool = False
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    max_queue: int = 1024
    step_timeout: float | None = None
    defaults: dict[str, Any] = field(default_factory=dict)
    template_args: dict[str, Any] = field(default_factory=dict)
