"""The default tile, and the stored one that replaces it."""

from functools import lru_cache

from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles.decode import decode_choice, dense_strands
from tritonkern.mmq.tiles.prefill import prefill_choice
from tritonkern.mmq.tiles.records import DECODE_TOKENS, Product, Tile
from tritonkern.quant.layout import layout_of
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.tuning import Tuned, read_tuning, tuning_key


def key_of(product: Product, ggml_type: int, default: Tile) -> str:
    shape, decoding = (product.experts, product.rows, product.columns), product.tokens <= DECODE_TOKENS
    return tuning_key(ggml_type, shape, decoding, product.bucket.tokens, default.tokens)


def with_tuning(props: DeviceProps, product: Product, default: Tile, tuned: Tuned) -> tuple[Tile, Split]:
    tile = default._replace(**tuned.tile, registers=0, strands=1)  # as the stored tile was checked
    if product.tokens <= DECODE_TOKENS:  # a stored tile is batch-invariant, and fits, for this many tokens
        most = 16 if not product.experts and dense_strands(props, product) == 8 else 32
        tile = tile._replace(tokens=min(max(default.tokens, 8), most))
    elif product.experts:
        tile = tile._replace(tokens=default.tokens)
    return tile, Split(programs=props.num_cus * tile.resident) if tuned.split == 1 else Split(parts=tuned.split)


def default_choice(props: DeviceProps, product: Product, stream_k: bool | None, ggml_type: int) -> tuple[Tile, Split]:
    """A routed tile's `tokens` does not depend on the format, so a block's weights can share routes."""
    choice = decode_choice if product.tokens <= DECODE_TOKENS else prefill_choice
    return choice(props, product, stream_k, layout_of(ggml_type))


@lru_cache(maxsize=4096)
def choose(props: DeviceProps, product: Product, stream_k: bool | None, ggml_type: int) -> tuple[Tile, Split]:
    """The default, or what `tritonkern tune` found for this card."""
    tile, split = default_choice(props, product, stream_k, ggml_type)
    # A tuned tile was checked for one format, with its own split.
    if stream_k is None and product.path == "f16":
        if (tuned := read_tuning(props).get(key_of(product, ggml_type, tile))) and tuned.tile:
            return with_tuning(props, product, tile, tuned)
    return tile, split
