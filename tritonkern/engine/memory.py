"""The bytes that each part of a model needs, and where to cut it into stages."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from tritonkern.cache.slots import HasState, Room
from tritonkern.files.model_file import TensorInfo
from tritonkern.nets.decoder import Network

# Repacked weights may be this much larger than in the file.
REPACKED = 1.05
# Twice what a 16-bit value takes, which leaves room for the gaps between allocations.
SCRATCH_VALUE_BYTES = 4


class Needs(NamedTuple):
    """Bytes. `cache` and `scratch` are for one token, and so is `largest_cache`, the largest tensor's part of it."""

    weights: int = 0
    states: int = 0
    cache: int = 0
    scratch: int = 0
    largest_tensor: int = 0
    largest_cache: int = 0


def together(parts: Iterable[Needs]) -> Needs:
    columns = list(zip(*parts, strict=True))
    return Needs(*map(sum, columns[:3]), *map(max, columns[3:]))


class Parts(NamedTuple):
    """`end` is the output matrix and the MTP head."""

    embedding: Needs
    blocks: list[Needs]
    end: Needs

    def needs(self, blocks: range, with_embedding: bool, with_end: bool) -> Needs:
        ends = [self.embedding] * with_embedding + [self.end] * with_end
        return together(ends + self.blocks[blocks.start : blocks.stop])


def list_parts(outline: Network, tensors: list[TensorInfo], head_tensors: list[TensorInfo], room: Room) -> Parts:
    def stored(tensor: TensorInfo) -> Needs:
        return Needs(int(REPACKED * tensor.nbytes), largest_tensor=tensor.nbytes)

    def running(block: HasState, values: int) -> Needs:
        empty, one_token = (block.new_state(room._replace(capacity=tokens)).tensors() for tokens in (0, 1))
        growth = [after.nbytes - before.nbytes for before, after in zip(empty, one_token, strict=True)]
        # The residual, its norm and two branches live beside a block's own values.
        scratch = SCRATCH_VALUE_BYTES * (4 * outline.width + values)
        return Needs(0, sum(each.nbytes for each in empty), sum(growth), scratch, 0, max(growth, default=0))

    parts: dict[str, list[Needs]] = defaultdict(list, end=list(map(stored, head_tensors)))
    for tensor in tensors:
        prefix, rest, *_ = tensor.name.split(".")
        parts[{"blk": rest, "token_embd": "embedding"}.get(prefix, "end")].append(stored(tensor))
    for layer in outline.layers:
        parts[str(layer.index_in_file)].append(running(layer.block, layer.block.scratch))
    if outline.head:  # its inputs are float32 pairs
        parts["end"] += (running(block, 8 * outline.width) for block in outline.head.blocks())
    embedding, end = together(parts.pop("embedding")), together(parts.pop("end"))
    return Parts(embedding, [together(parts[str(index)]) for index in range(len(parts))], end)


def cut_evenly(count: int, stages: int, strain: Callable[[int, range], Any]) -> list[range]:
    """Cut `count` blocks into runs, none empty, so that the worst `strain(stage, run)` is least, and then the next."""

    @cache
    def best(stage: int, first: int) -> tuple[list[Any], list[range]]:
        """The strains from the worst down, and the runs, of the stages from `stage` on."""
        if stage == stages - 1:
            return [strain(stage, range(first, count))], [range(first, count)]
        choices = []
        for end in range(first + 1, count - (stages - stage) + 2):
            (strains, runs), run = best(stage + 1, end), range(first, end)
            choices.append((sorted([strain(stage, run), *strains], reverse=True), [run, *runs]))
        return min(choices, key=lambda choice: choice[0])

    return best(0, 0)[1]
