"""Pytrees that hold code as well as arrays, such as a kernel with a user's proposal."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree


class Function(eqx.Module):
    """A plain function as a pytree without leaves, so that what holds it can pass through jit."""

    function: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_pytree_callable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a plain function. A module stays as it is, so that its weights can be tuned."""
    return Function(function) if jax.tree_util.all_leaves([function]) else function


def _is_function(node: Any) -> bool:
    return isinstance(node, Function)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Code:
    """All of a pytree but its arrays."""

    leaves: tuple[Any, ...]
    structure: Any

    def join(self, arrays: PyTree) -> PyTree:
        return eqx.combine(arrays, self.structure.unflatten(self.leaves), is_leaf=_is_function)


def split_code(tree: PyTree) -> tuple[PyTree, Code]:
    """The pytree with ``None`` for everything but its arrays, and the rest."""
    arrays, rest = eqx.partition(tree, eqx.is_array, is_leaf=_is_function)
    leaves, structure = jax.tree.flatten(rest)
    return arrays, Code(tuple(leaves), structure)


def is_library_code(node: Any) -> bool:
    """Whether ``node`` holds no user's class or function, so that it reads only its own fields."""
    if isinstance(node, eqx.Module):
        is_ours = type(node).__module__.startswith("jmcmc.")
        return is_ours and is_library_code(vars(node))
    if isinstance(node, dict):
        return all(map(is_library_code, node.values()))
    if isinstance(node, tuple | list):
        return all(map(is_library_code, node))
    return node is None or isinstance(node, int | float | str) or eqx.is_array(node)
