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
    "tokens": _POWERS[4:9],
    "rows": _POWERS[3:9],
    "depth": _POWERS[5:],
    "warps": _POWERS[:5],
    "stages": range(1, 6),
    "resident": range(1, 9),
    "slices": [0, *_POWERS[:5]],
    "run": [1, 16],
}
MAX_PARTS = 64
# Longer prompts fill the card many times over, so they share one entry.
LONG_TOKENS = 2048


class Tuned(NamedTuple):
    """`tile` holds the fields that replace the default tile's. With none, the default won and `split` is ignored.

    `split` is 0 for none, 1 for stream-k over the programs that fit the card, or the parts that each tile is cut into.
    `gain` is the default's time over this one's. A search that was cut short is not `finished`.
    """

    tile: dict[str, int]
    split: int = 0
    gain: float = 1.0
    finished: bool = False


def tuning_key(ggml_type: int, shape: tuple[int, ...], decoding: bool, bucket: int, tile_tokens: int) -> str:
    """Names the entry for a weight of [experts or 0, N, K]. Decoding has one, which keeps it batch-invariant.

    A dense prefill goes by its `bucket` of tokens, and a routed one by the tokens of its default tile. Either way,
    the lengths that warm a model up reach every entry.
    """
    span = "decode" if decoding else f"tile {tile_tokens}" if shape[0] else f"tokens {min(bucket, LONG_TOKENS)}"
    return f"{Type(ggml_type).name} {'x'.join(str(size) for size in shape if size)} {span}"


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
        if typed(value, int) not in TILE_FIELDS.get(name, ()):
            raise ValueError(f"a tile cannot have {name!r:.20} of {value}")
    if not 0 <= split <= MAX_PARTS:
        raise ValueError(f"a split cannot be {split}")
    return Tuned(tile, split, typed(fields["gain"], float), typed(fields["finished"], bool))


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
        return {"tuned_on": _owner(props), "matmuls": {key: entry._asdict() for key, entry in stored.items()}}

    TUNING.update(tuning_path(props), merged)
    read_tuning.cache_clear()
