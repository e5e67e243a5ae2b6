"""Which pages of the KV pool are in use. Plain Python: the tensors are in states.py."""

from collections.abc import Iterable


class PagePool:
    """A page has `users`, the running sequences that hold it, and `keepers`, the cached prefixes, or else is free.

    Only the sequence that took a page writes to it, and only past the tokens that anybody else reads.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.size, self.page_size = pages, page_size
        self.users, self.keepers = [0] * pages, [0] * pages
        self.free = list(reversed(range(pages)))
        self.unused = pages  # free, or held only by prefixes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self, count: int) -> list[int]:
        pages = [self.free.pop() for _ in range(count)]
        self.use(pages)
        return pages

    def use(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.unused -= not self.users[page]
            self.users[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] -= 1
            self.unused += not self.users[page]
            if not (self.users[page] or self.keepers[page]):
                self.free.append(page)

    def keep(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.keepers[page] += 1

    def forget(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.keepers[page] -= 1
            if not (self.users[page] or self.keepers[page]):
                self.free.append(page)
