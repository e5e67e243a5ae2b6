"""The measuring protocol of docs/protocol.md. Only a runtime that needs torch imports it; the launcher never does."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
