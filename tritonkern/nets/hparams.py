"""A model's hyperparameters: checked access to the GGUF keys of its architecture."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tritonkern.runtime.errors import ModelFileError, UnsupportedError


class Hparams(NamedTuple):
    """Keys are given without the architecture's prefix. With `layer` set, an array gives its entry for that layer."""

    metadata: Mapping[str, Any]
    architecture: str
    layer: int | None = None

    def get(self, key: str, default: Any = None) -> Any:
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        if isinstance(value, list) and self.layer is not None and self.layer < len(value):
            return value[self.layer]
        return value

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. Files write 0 for a scale that they do not use, so 0 gives the default too."""
        value = self.get(key) or default
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.wrong(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def require(self, key: str, *supported: object) -> None:
        """Refuse a key that is present with any other value."""
        value = self.get(key)
        if value is not None and value not in supported:
            known = " or ".join(map(repr, supported))
            raise UnsupportedError(f"{self.architecture}.{key} = {value!r:.60} is not supported; only {known} is")

    def wrong(self, key: str, expected: str) -> ModelFileError:
        value = self.get(key)
        found = "missing" if value is None else f"{value!r:.60}"
        where = "" if self.layer is None else f" for block {self.layer}"
        return ModelFileError(f"the key {self.architecture}.{key} is {found}{where}; expected {expected}")

    @property
    def hidden_size(self) -> int:
        return self.count("embedding_length")

    @property
    def eps(self) -> float:
        key = "attention.layer_norm_rms_epsilon"
        return self.number(key, self.get("attention.layer_norm_epsilon"))
