"""Converts between nested dicts and lists, and flat dicts with dotted names.

Inside the library every field and output goes by its dotted name, such as "objects.bbox". Its
path, `("objects", "bbox")`, is kept beside it: a key may itself hold a dot, so a name is never
split to find the path.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

KeyPath = tuple[str | int, ...]
"""The keys that lead to a value. An int is a place in a list."""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def by_name(paths: Iterable[KeyPath]) -> dict[str, KeyPath]:
    """Gives each path its dotted name."""
    named: dict[str, KeyPath] = {}
    for path in paths:
        name = dotted(path)
        if name in named:
            one, other = ("".join(f"[{key!r}]" for key in each) for each in (named[name], path))
            raise ValueError(f"{one} and {other} both go by the name {name!r}; rename one of them")
        named[name] = path
    return named


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields each value of nested dicts and lists with its path. An empty one is a value itself."""
    if isinstance(tree, Mapping) and tree and all(isinstance(key, str) for key in tree):
        for key, value in tree.items():
            yield from leaves(value, (*path, key))
    elif isinstance(tree, list | tuple) and tree:
        for place, value in enumerate(tree):
            yield from leaves(value, (*path, place))
    else:
        yield path, tree


def nest(values: Iterable[tuple[KeyPath, Any]]) -> dict[str, Any]:
    """Undoes `leaves`. The items of each list must come in order."""
    root: dict[str, Any] = {}
    for path, value in values:
        node: Any = root
        for depth, key in enumerate(path, 1):
            child = value if depth == len(path) else [] if isinstance(path[depth], int) else {}
            if isinstance(node, dict):
                node.setdefault(key, child)
            elif key == len(node):
                node.append(child)
            node = node[key]
    return root
