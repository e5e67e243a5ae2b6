"""What `Model.stream` returns."""

from collections.abc import Generator, Iterator

from tritonkern.model.results import Generation, Piece


class Stream:
    """The pieces of a reply. Leaving a `for` loop over it, closing it or dropping it cancels the request.

    `result` is None until the last piece has been read.
    """

    def __init__(self, pieces: Generator[tuple[int, Piece], None, None]) -> None:
        self._pieces = pieces
        self.result: Generation | None = None

    def __next__(self) -> Piece:
        _, piece = next(self._pieces)
        self.result = piece.result
        return piece

    def __iter__(self) -> Iterator[Piece]:
        try:
            yield from iter(self.__next__, None)
        finally:
            self.close()

    def close(self) -> None:
        self._pieces.close()
