"""Walks nested tuples, lists and dicts. torch's own pytree functions are private."""

from collections.abc import Callable
from typing import Any


def tree_leaves(tree: Any, is_leaf: Callable[[Any], bool] = lambda node: False) -> list[Any]:
    """Everything that is no container, in order. A container for which `is_leaf` holds is kept whole."""
    if is_leaf(tree) or not isinstance(tree, tuple | list | dict):
        return [tree]
    children = tree.values() if isinstance(tree, dict) else tree
    return [leaf for child in children for leaf in tree_leaves(child, is_leaf)]


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers, with `function` applied to each leaf."""
    if isinstance(tree, dict):
        return {key: tree_map(function, child) for key, child in tree.items()}
    if not isinstance(tree, tuple | list):
        return function(tree)
    children = [tree_map(function, child) for child in tree]
    return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
