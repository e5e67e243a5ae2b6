"""The base class of custom drafters, under its public name."""

from tritonkern.engine.decode_step import Drafter

__all__ = ["Drafter"]
