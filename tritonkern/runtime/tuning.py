"""The file in which `tritonkern tune` keeps the tiles that it measured, for one card and one version of Triton."""

import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from gguf import GGMLQuantizationType as Type

from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.stored import StoredFormat, typed
from tritonkern.runtime.writing import cache_folder

FOLDER_VARIABLE = "TRITONKERN_TUNING_DIR"
TUNING = StoredFormat("tritonkern tuning file", 1, "delete it, or run `tritonkern tune --again`")
_POWERS = [1 << exponent for exponent in range(12)]
# The fields of a matmul's tile that can be tuned, and the values that a file may give them.
TILE_FIELDS = {
    "block_m": _POWERS[4:9],
    "block_n": _POWERS[3:9],
    "block_k": _POWERS[5:],
    "num_warps": _POWERS[:5],
    "num_stages": range(1, 6),
    "occupancy": range(1, 9),
    "sliced_k": [0, *_POWERS[:5]],
    "row_run": [1, 16],
}
# What the file calls each of those fields.
STORED_NAMES = {
    "block_m": "tokens",
    "block_n": "rows",
    "block_k": "depth",
    "num_warps": "warps",
    "num_stages": "stages",
    "occupancy": "resident",
    "sliced_k": "slices",
    "row_run": "run",
}
_FIELD_NAMES = {stored: name for name, stored in STORED_NAMES.items()}
MAX_SPLIT_K = 64
# Longer prompts fill the card many times over, so they share one entry.
LONG_TOKENS = 2048


class Tuned(NamedTuple):
    """`tile` holds the fields that replace the default tile's. With none, the default won and `split` is ignored.

    `split` is 0 for none, 1 for stream-K over the programs that fit the GPU, or else the split-K factor.
    `gain` is the default's time over this one's. A search that was cut short is not `finished`.
    """

    tile: dict[str, int]
    split: int = 0
    gain: float = 1.0
    finished: bool = False


def tuning_key(ggml_type: int, shape: tuple[int, ...], decoding: bool, bucket: int, block_m: int) -> str:
    """Names the entry for a weight of [experts or 0, N, K]. Decoding has one, which keeps it batch-invariant.

    A dense prefill goes by its `bucket` of tokens, and an MoE one by the BLOCK_M of its default tile. Either way,
    the lengths that warm a model up reach every entry.
    """
    lengths = "decode" if decoding else f"tile {block_m}" if shape[0] else f"tokens {min(bucket, LONG_TOKENS)}"
    return f"{Type(ggml_type).name} {'x'.join(str(size) for size in shape if size)} {lengths}"


def _folder() -> Path | None:
    chosen = os.environ.get(FOLDER_VARIABLE)
    return Path(os.path.expanduser(chosen)) if chosen else cache_folder()


def tuning_path(props: DeviceProps) -> Path:
    if (folder := _folder()) is None:
        raise ValueError(f"there is no home folder to keep a tuning file in: set {FOLDER_VARIABLE}")
    return folder / f"{props.arch}-{props.num_cus}-triton-{triton.__version__}.json"


def _entry(fields: dict[str, Any]) -> Tuned:
    tile, split = typed(fields["tile"], dict), typed(fields["split"], int)
    for name, value in tile.items():
        if typed(value, int) not in TILE_FIELDS.get(_FIELD_NAMES.get(name, ""), ()):
            raise ValueError(f"a tile cannot have {name!r:.20} of {value}")
    if not 0 <= split <= MAX_SPLIT_K:
        raise ValueError(f"a split cannot be {split}")
    tile = {_FIELD_NAMES[name]: value for name, value in tile.items()}
    return Tuned(tile, split, typed(fields["gain"], float), typed(fields["finished"], bool))


def _stored(entry: Tuned) -> dict[str, Any]:
    return entry._asdict() | {"tile": {STORED_NAMES[name]: value for name, value in entry.tile.items()}}


def _owner(props: DeviceProps) -> dict[str, Any]:
    return {"arch": props.arch, "units": props.num_cus, "triton": triton.__version__}


def _read(props: DeviceProps) -> dict[str, Tuned]:
    def parse(fields: dict[str, Any]) -> dict[str, Tuned]:
        if fields["tuned_on"] != _owner(props):
            raise ValueError("it was made for another card or another Triton")
        return {key: _entry(entry) for key, entry in typed(fields["matmuls"], dict).items()}

    return TUNING.read(path, parse) if _folder() and os.path.exists(path := tuning_path(props)) else {}


@cache
def read_tuning(props: DeviceProps) -> dict[str, Tuned]:
    """The entries by their keys. The file is read once, so a process never changes its tiles after warming up."""
    return _read(props)


def write_tuning(props: DeviceProps, entries: dict[str, Tuned], afresh: bool = False) -> None:
    """Add `entries` to those stored, or with `afresh` to none. An unfinished search never replaces a finished one."""

    def merged() -> dict[str, Any]:
        stored = {} if afresh else _read(props)
        for key, entry in entries.items():
            if entry.finished or key not in stored or not stored[key].finished:
                stored[key] = entry
        return {"tuned_on": _owner(props), "matmuls": {key: _stored(entry) for key, entry in stored.items()}}

    TUNING.update(tuning_path(props), merged)
    read_tuning.cache_clear()
