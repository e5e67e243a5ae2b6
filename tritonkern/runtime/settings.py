"""Switches that are read from the environment. docs/cli.md lists them."""

import os


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")
