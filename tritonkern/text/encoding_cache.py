"""Remembers the ids of a chat's messages, which every later turn encodes again."""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from tritonkern.text.encoders import Encoder

# In characters, of which an entry counts as ENTRY more than its text.
CAPACITY, ENTRY = 1 << 22, 64


class EncodingCache:
    """A thread-safe LRU cache in front of `encode`."""

    def __init__(self, encode: Encoder) -> None:
        self._encode, self._lock, self._size = encode, threading.Lock(), 0
        self._entries: OrderedDict[str, Sequence[int]] = OrderedDict()

    def __call__(self, text: str) -> Sequence[int]:
        with self._lock:
            if text in self._entries:
                self._entries.move_to_end(text)
                return self._entries[text]
        ids = array("i", self._encode(text))
        with self._lock:
            if len(text) + ENTRY <= CAPACITY and text not in self._entries:
                self._entries[text] = ids
                self._size += len(text) + ENTRY
                while self._size > CAPACITY:
                    self._size -= len(self._entries.popitem(last=False)[0]) + ENTRY
        return ids
