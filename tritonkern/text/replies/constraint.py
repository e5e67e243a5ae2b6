"""Holds a reply to a grammar, with token masks from llguidance."""

import threading
from collections import deque
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from tritonkern.runtime.display import one_line
from tritonkern.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Agents send the same schema or tools with every request.
CACHED_GRAMMARS = 16


def _reason(matcher: "LLMatcher") -> str:
    """The later lines quote the grammar."""
    return one_line(matcher.get_error().partition("\n")[0][:300])


class GrammarConstraint:
    """The engine's `Constraint`. A stop token is allowed exactly where the grammar is satisfied, whatever its text."""

    def __init__(self, matcher: "LLMatcher", vocabulary: int, stop_tokens: Collection[int], subject: str) -> None:
        self._matcher, self._vocabulary, self._subject = matcher, vocabulary, subject
        bits = np.zeros((2, -(-vocabulary // 32) * 32), np.uint8)
        bits[:, [token for token in stop_tokens if 0 <= token < vocabulary]] = [[1], [0]]
        bits[1, :vocabulary] = 1 - bits[0, :vocabulary]
        self._stops, self._others = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
        # The masks after the last drafts, which `advance` reuses for those that were accepted.
        self._ahead: deque[tuple[int, np.ndarray | None]] = deque()
        if (mask := self._next_mask()) is None:
            raise self._dead_end()
        self._mask = mask

    def _next_mask(self) -> np.ndarray | None:
        """None if no token is allowed."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(self._others)) & self._others
        if self._matcher.is_error():
            return None
        if self._matcher.is_accepting():
            mask |= self._stops
        return mask if mask.any() else None

    def _dead_end(self) -> ValueError:
        reason = _reason(self._matcher) or "it needs a token that is one of stop_tokens, or that the model lacks"
        return ValueError(f"{self._subject} cannot be satisfied: {reason}")

    def fill_masks(self, masks: np.ndarray, drafts: Sequence[int]) -> None:
        mask: np.ndarray | None = self._mask
        masks[0], self._ahead, consumed = mask, deque(), 0
        try:
            for draft in map(int, drafts):
                if mask is None or not 0 <= draft < self._vocabulary:
                    break
                if not (mask[draft // 32] & self._others[draft // 32]) >> draft % 32 & 1:
                    break
                consumed += 1
                self._matcher.consume_token(draft)
                self._ahead.append((draft, mask := self._next_mask()))
                # At a dead end, `advance` ends the reply before this row's token counts. It must only not be empty.
                masks[consumed] = self._others if mask is None else mask
        finally:  # the request outlives another call's KeyboardInterrupt
            if consumed:
                self._matcher.rollback(consumed)

    def advance(self, token: int) -> bool:
        if not self._matcher.consume_token(token):
            raise self._dead_end()
        if self._matcher.is_stopped():
            return True
        if self._ahead and self._ahead[0][0] == token:
            mask = self._ahead.popleft()[1]
        else:
            mask, self._ahead = self._next_mask(), deque()
        if mask is not None:
            self._mask = mask
        elif self._matcher.is_error() or not self._matcher.is_accepting():
            raise self._dead_end()
        return mask is None


class _Vocabulary:
    """A tokenizer as llguidance wants it. Tokens with no text are special, so no text in a grammar matches them.

    Its end token lies past the model's ids, since each request has its own stop tokens.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        texts = [*map(tokenizer.token_bytes, range(size)), b""]
        self.tokens = [text or f"<[{index}]>".encode() for index, text in enumerate(texts)]
        self.special_token_ids = [index for index, text in enumerate(texts) if not text]
        self.eos_token_id, self.bos_token_id = size, None

    def __call__(self, text: str | bytes) -> list[int]:
        """Only forced text would be encoded, and our grammars force none."""
        return []


class GrammarCompiler:
    """For a model with `vocabulary` logits. Thread-safe. Its first use indexes the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary, self._lock = tokenizer, vocabulary, threading.Lock()
        self._index: LLTokenizer | None = None
        self._compile = lru_cache(CACHED_GRAMMARS)(self._new_matcher)

    def constraint(self, grammar: str, stop_tokens: Collection[int], subject: str, written: str) -> GrammarConstraint:
        """The reply goes on from the text `written`. Errors name `subject`."""
        compiled = self._compile(grammar)
        with self._lock:
            matcher = compiled.deep_copy()
        if matcher.is_error():
            raise ValueError(f"{subject} cannot be used: {_reason(matcher)}")
        if written and not matcher.consume_tokens(self._indexed().greedy_tokenize(written)):
            raise ValueError(f"{subject} does not allow the text that continue_final_message continues")
        return GrammarConstraint(matcher, self._vocabulary, stop_tokens, subject)

    def _indexed(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._index is None:
                self._index = LLTokenizer(TokenizerWrapper(_Vocabulary(self._tokenizer, self._vocabulary)))
            return self._index

    def _new_matcher(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        return LLMatcher(self._indexed(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
