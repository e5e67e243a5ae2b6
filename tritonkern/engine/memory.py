"""Estimates the memory of each part of a model, and balances its blocks over pipeline stages."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from tritonkern.cache.states import CacheShape, HasState
from tritonkern.files.model_file import TensorInfo
from tritonkern.nets.decoder import Decoder

# Repacked weights may be this much larger than in the file.
REPACKED = 1.05
# Twice what a 16-bit value takes, which leaves room for the gaps between allocations.
SCRATCH_VALUE_BYTES = 4


def gibibytes(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB"


class MemoryEstimate(NamedTuple):
    """In bytes. `cache` (KV) and `scratch` are for one token, and `saved_state` is for one cached prefix."""

    weights: int = 0
    states: int = 0
    cache: int = 0
    saved_state: int = 0
    scratch: int = 0
    largest_tensor: int = 0


def combined(parts: Iterable[MemoryEstimate]) -> MemoryEstimate:
    columns = list(zip(*parts, strict=True))
    return MemoryEstimate(*map(sum, columns[:4]), *map(max, columns[4:]))


class ModelMemory(NamedTuple):
    """`end` is the output matrix and the MTP head."""

    embedding: MemoryEstimate
    blocks: list[MemoryEstimate]
    end: MemoryEstimate

    def memory(self, blocks: range, with_embedding: bool, with_end: bool) -> MemoryEstimate:
        ends = [self.embedding] * with_embedding + [self.end] * with_end
        return combined(ends + self.blocks[blocks.start : blocks.stop])


def estimate_memory(
    meta_model: Decoder, tensors: list[TensorInfo], head_tensors: list[TensorInfo], shape: CacheShape
) -> ModelMemory:
    def stored(tensor: TensorInfo) -> MemoryEstimate:
        return MemoryEstimate(int(REPACKED * tensor.nbytes), largest_tensor=tensor.nbytes)

    def running(block: HasState, values: int) -> MemoryEstimate:
        empty, one_page = (block.new_state(shape._replace(pages=pages)) for pages in (0, 1))
        states, with_page = (sum(each.nbytes for each in state.tensors()) for state in (empty, one_page))
        saved = sum(each[0].nbytes for each in empty.recurrent_states())
        # The residual, its norm and two branches live beside a block's own values.
        scratch = SCRATCH_VALUE_BYTES * (4 * meta_model.hidden_size + values)
        return MemoryEstimate(0, states, (with_page - states) // shape.page_size, saved, scratch)

    parts: dict[str, list[MemoryEstimate]] = defaultdict(list, end=list(map(stored, head_tensors)))
    for tensor in tensors:
        prefix, rest, *_ = tensor.name.split(".")
        parts[{"blk": rest, "token_embd": "embedding"}.get(prefix, "end")].append(stored(tensor))
    for layer in meta_model.layers:
        parts[str(layer.index_in_file)].append(running(layer.block, layer.block.scratch))
    if meta_model.head:  # its inputs are float32 pairs
        parts["end"] += (running(block, 8 * meta_model.hidden_size) for block in meta_model.head.blocks())
    embedding, end = combined(parts.pop("embedding")), combined(parts.pop("end"))
    return ModelMemory(embedding, [combined(parts[str(index)]) for index in range(len(parts))], end)


def cut_evenly(count: int, stages: int, cost: Callable[[int, range], Any]) -> list[range]:
    """Cut `count` blocks into non-empty ranges, minimizing the largest `cost(stage, range)`, then the next."""

    @cache
    def best(stage: int, first: int) -> tuple[list[Any], list[range]]:
        """The costs from the largest down, and the ranges, of the stages from `stage` on."""
        if stage == stages - 1:
            return [cost(stage, range(first, count))], [range(first, count)]
        choices = []
        for end in range(first + 1, count - (stages - stage) + 2):
            (costs, ranges), run = best(stage + 1, end), range(first, end)
            choices.append((sorted([cost(stage, run), *costs], reverse=True), [run, *ranges]))
        return min(choices, key=lambda choice: choice[0])

    return best(0, 0)[1]
