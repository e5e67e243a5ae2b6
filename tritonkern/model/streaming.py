"""Hands a reply's tokens and text to the caller's `on_token` as they arrive."""

from collections.abc import Callable

from tritonkern.text.tokenizer import Tokenizer

OnToken = Callable[[int, str], object]


def check_callback(on_token: object) -> None:
    if on_token is not None and not callable(on_token):
        raise TypeError(f"on_token must be a function, not {type(on_token).__name__}")


def without_index(on_token: OnToken | None) -> Callable[[int, int, str], object] | None:
    check_callback(on_token)
    return None if on_token is None else lambda _, token, text: on_token(token, text)


class ReplyStream:
    """Calls `on_token` for each token of a reply, with texts that add up to the reply's.

    A token that ends inside a character is held until the next: if none comes, its text ends with U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer | None, on_token: OnToken) -> None:
        self._text, self._on_token = tokenizer.stream() if tokenizer else None, on_token
        self._held: tuple[int, str] | None = None

    def add(self, token: int) -> None:
        self._release("")
        self._held = token, self._text.step(token) if self._text else ""
        if not (self._text and self._text.is_inside_character):
            self._release("")

    def finish(self) -> None:
        self._release(self._text.finish() if self._text else "")

    def _release(self, ending: str) -> None:
        if self._held:
            (token, text), self._held = self._held, None
            self._on_token(token, text + ending)
