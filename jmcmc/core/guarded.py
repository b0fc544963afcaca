"""Results that may pass through a derivative, but not be read while it is being taken."""

import inspect
from typing import Any, Generic, TypeVar

import jax

from jmcmc.core.arrays import AnyArray, is_traced
from jmcmc.core.guard import refuse_derivative

T = TypeVar("T")
Part = TypeVar("Part")

_LISTING_FUNCTIONS = {
    function.__code__
    for name in ("leaves", "leaves_with_path", "flatten", "flatten_with_path", "reduce")
    for function in (getattr(jax.tree, name), getattr(jax.tree_util, f"tree_{name}"))
}
_CARRIERS = {"jax", "equinox", "flax", "jmcmc"}
"""Packages that list leaves only to carry them through a transformation."""


class Guarded(Generic[T]):
    """A pytree that refuses to give up its contents while ``token`` has a tangent."""

    def __init__(self, contents: T, token: AnyArray, refusal: str) -> None:
        self.contents, self.token, self.refusal = contents, token, refusal

    def read(self, part: Part) -> Part:
        """A part of the contents, or something computed from them."""
        return refuse_derivative(part, self.token, self.refusal)

    def holding(self, contents: T) -> "Guarded[T]":
        return Guarded(contents, self.token, self.refusal)


def _flatten(node: Guarded) -> tuple[tuple[Any, AnyArray], str]:
    is_read = is_traced(node.token) and _is_listed_by_user()
    return (node.read(node.contents) if is_read else node.contents, node.token), node.refusal


jax.tree_util.register_pytree_node(
    Guarded, _flatten, lambda refusal, parts: Guarded(*parts, refusal)
)


def _is_listed_by_user() -> bool:
    """Whether the flattening under way comes from a user's call such as ``jax.tree.leaves``.

    A comparison or an integer has no tangent that could be poisoned, so the listing itself must
    be refused. But ``stop_gradient`` and ``jit`` flatten too, and only the caller tells them apart.
    """
    frame: Any = inspect.currentframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    if frame.f_code not in _LISTING_FUNCTIONS:
        return False
    while frame.f_code in _LISTING_FUNCTIONS:
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _CARRIERS
