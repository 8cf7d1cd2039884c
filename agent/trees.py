"""Records of arrays, nested in named tuples, lists and dictionaries. None is an absent part."""

from collections.abc import Callable
from typing import Any, TypeVar

_Tree = TypeVar("_Tree")


def tree_map(function: Callable[..., Any], tree: _Tree, *others: Any) -> _Tree:
    """A tree of the same form, with `function` of each leaf and its counterparts in `others`."""
    result: Any
    if isinstance(tree, dict):
        result = {k: tree_map(function, x, *(o[k] for o in others)) for k, x in tree.items()}
    elif isinstance(tree, list | tuple):
        parts = [tree_map(function, *group) for group in zip(tree, *others, strict=True)]
        result = getattr(tree, "_make", type(tree))(parts)
    else:
        result = None if tree is None else function(tree, *others)
    return result


def tree_leaves(tree: Any) -> list[Any]:
    """In the order in which `tree_map` visits them."""
    leaves: list[Any] = []
    tree_map(leaves.append, tree)
    return leaves


def slice_rows(tree: _Tree, start: int, stop: int) -> _Tree:
    """Those rows of every leaf."""
    return tree_map(lambda leaf: leaf[start:stop], tree)
