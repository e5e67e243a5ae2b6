"""Paged caches whose pages are out of order, and hold NaN wherever nothing was stored."""

from itertools import accumulate
from typing import NamedTuple

import torch

from tritonkern.attention.tiles import value_tokens
from tritonkern.ref.attention import KVPages, PagedBatch, causal_attention
from tritonkern.runtime.launch import props_of


def empty_cache(device, ends, kv_heads, head_dim, dtype=torch.bfloat16, page_size=128, quantized=False):
    """Returns the cache, and block tables for sequences of `ends` tokens. The first is in the last slot."""
    counts = [-(-end // page_size) for end in ends]
    like = torch.empty(0, dtype=dtype, device=device)
    cache = KVPages.empty(sum(counts) + 1, kv_heads, page_size, head_dim, like, quantized, value_tokens(props_of(like)))
    if quantized:
        cache.keys.random_(-127, 127), cache.values.random_(-127, 127)
    tables = torch.full((len(ends) + 1, max(counts) + 1), -1, dtype=torch.int32)
    for index, pages in enumerate((torch.randperm(sum(counts)) + 1).split(counts)):
        tables[-1 - index, : len(pages)] = pages
    return cache, tables.to(device)


def batch_of(tables, starts, lengths=None):
    slots, starts = torch.arange(len(starts), 0, -1, device=tables.device), torch.tensor(starts, device=tables.device)
    return PagedBatch(tables, slots, starts, lengths and starts.new_tensor([0, *accumulate(lengths)]))


class Case(NamedTuple):
    q: torch.Tensor
    cache: KVPages
    batch: PagedBatch
    scale: float

    def expected(self, window=0, sinks=None, latent_dim=None):
        """[tokens, heads * value_dim] in float64, from the keys and values as they are stored."""
        results = []
        for tokens, table, start in self.batch.sequences(self.q.shape[1]):
            q = self.q[tokens].double()
            k, v = self.cache.read(table, start + len(q))
            results.append(causal_attention(q, k, v[..., -(latent_dim or 0) :], self.scale, window, sinks).flatten(1))
        return torch.cat(results)

    def token(self, row, token):
        """One token of the batch, alone."""
        tables, slots, starts, _ = self.batch
        one = slice(row, row + 1)
        return self._replace(q=self.q[one, token, None], batch=PagedBatch(tables, slots[one], starts[one] + token))


def case(device, starts, length, heads, kv_heads, head_dim, dtype=torch.bfloat16, latent=False, sizes=(1, 1), **pages):
    """`length` is every sequence's, or a list for a ragged batch. q is a slice of a wider tensor."""
    ragged = length if isinstance(length, list) else None
    ends = [start + each for start, each in zip(starts, ragged or [length] * len(starts), strict=True)]
    cache, tables = empty_cache(device, ends, kv_heads, head_dim, dtype, **pages)
    cache = cache._replace(values=None) if latent else cache
    for index, end in enumerate(ends):
        k, v = (size * torch.randn(end, kv_heads, head_dim, device=device) for size in sizes)
        cache.write(tables[-1 - index], 0, k, None if latent else v)
    shape = (1, sum(ragged)) if ragged else (len(starts), length)
    wide = torch.randn(*shape, heads * head_dim + 32, device=device).to(dtype)
    q = wide[..., 16:-16].unflatten(2, (heads, head_dim))
    return Case(q, cache, batch_of(tables, starts, ragged), head_dim**-0.5)
