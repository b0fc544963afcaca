"""Finding and changing the nodes of one kind, wherever they lie in a kernel, state or info."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree


def nodes_in(tree: PyTree, kind: Any) -> list[Any]:
    """The outermost nodes that are instances of ``kind``."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def map_nodes(change: Callable[[Any], Any], tree: PyTree, kind: Any) -> PyTree:
    """``tree``, with ``change`` applied to each of those nodes."""
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )
