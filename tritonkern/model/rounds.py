"""The base class of custom drafters, under its public name."""

from tritonkern.engine.rounds import Drafter

__all__ = ["Drafter"]
