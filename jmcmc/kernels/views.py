"""The target as a kernel inside a composite sees it: one block of it, or a flattened copy.

Some kernels read the target through a user's other functions, such as an exact conditional. Those
speak of the whole position and the untempered density, and a ``Lens`` leads back to them.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, replace
from jmcmc.core.code import Function
from jmcmc.core.estimated import Estimated
from jmcmc.core.module import Module
from jmcmc.core.staging import Staged
from jmcmc.core.target import LogDensity, Scalar, Target, as_target

Name = str | int


def parts_of(position: PyTree) -> dict[Name, PyTree]:
    """A position's children, by their keys, field names or indices."""
    children = jax.tree.leaves_with_path(position, lambda node: node is not position)
    keys = [(path[0], child) for path, child in children if path]
    fields = ("key", "name", "idx")
    return {next(getattr(key, f) for f in fields if hasattr(key, f)): child for key, child in keys}


class Block(NamedTuple):
    """Some parts of a position. One name gives that part, several a dictionary, and None all."""

    names: Name | tuple[Name, ...] | None

    @property
    def members(self) -> tuple[Any, ...]:
        return self.names if isinstance(self.names, tuple) else (self.names,)

    def pick(self, position: PyTree) -> PyTree:
        if self.names is None:
            return position
        parts = parts_of(position)
        picked = {name: parts[name] for name in self.members}
        return picked if isinstance(self.names, tuple) else picked[self.names]

    def put(self, position: PyTree, value: PyTree) -> PyTree:
        if self.names is None:
            return value
        parts = parts_of(position) | (
            value if isinstance(self.names, tuple) else {self.names: value}
        )
        structure = jax.tree.structure(position, lambda node: node is not position)
        return structure.unflatten(parts.values())


class Conditioned(eqx.Module):
    """The density as a function of one block, with the rest of ``position`` held still."""

    logdensity: LogDensity
    position: PyTree
    block: Block = eqx.field(static=True)

    def __call__(self, value: PyTree) -> Scalar:
        return self.logdensity(self.block.put(self.position, value))


class Tempered(eqx.Module):
    """β · logdensity + (1 − β) · reference."""

    logdensity: LogDensity
    inverse_temperature: Scalar
    reference: LogDensity | None

    def __call__(self, position: PyTree) -> Scalar:
        value = jnp.asarray(self.logdensity(position))
        weight = self.inverse_temperature.astype(jnp.result_type(value, float))
        if self.reference is None:
            return weight * value
        return weight * value + (1 - weight) * self.reference(position)


class Transformed(Module):
    """A density in other coordinates than the user's, from which no ``Lens`` leads back."""

    @abc.abstractmethod
    def __call__(self, position: PyTree) -> Scalar: ...


def _as_target(logdensity: LogDensity, position: PyTree) -> Target:
    is_ours = isinstance(logdensity, Target | Transformed)
    return as_target(logdensity if is_ours else Function(logdensity), position)


def conditioned(logdensity: LogDensity, position: PyTree, block: Block) -> Target:
    target = _as_target(logdensity, position)
    view = Conditioned(target.logdensity, position, block)
    return replace(target, logdensity=view, support=block.pick(target.support))


def tempered(
    logdensity: LogDensity,
    position: PyTree,
    inverse_temperature: AnyArray,
    reference: LogDensity | None,
) -> Target:
    target = _as_target(logdensity, position)
    return replace(target, logdensity=Tempered(target.logdensity, inverse_temperature, reference))


class Lens(NamedTuple):
    """How a kernel's target derives from the user's log density."""

    whole: Callable[[PyTree], PyTree] = lambda position: position
    """From the kernel's position to the user's."""
    inverse_temperature: Scalar | None = None
    is_multiple: bool = True
    """Whether the target is the user's times ``scale``, with nothing added."""
    is_known: bool = True
    """False if something other than a block or a temperature came between them."""

    @property
    def scale(self) -> Any:
        return 1 if self.inverse_temperature is None else self.inverse_temperature


def lens_of(logdensity: LogDensity) -> Lens:
    if isinstance(logdensity, Target):
        return _lens(logdensity.logdensity)
    return _lens(logdensity) if isinstance(logdensity, Transformed) else Lens()


def _lens(view: LogDensity) -> Lens:
    if isinstance(view, Conditioned):
        outer = _lens(view.logdensity)
        return outer._replace(whole=lambda part: outer.whole(view.block.put(view.position, part)))
    if isinstance(view, Tempered):
        outer = _lens(view.logdensity)
        return outer._replace(
            inverse_temperature=outer.scale * view.inverse_temperature,
            is_multiple=outer.is_multiple and view.reference is None,
        )
    is_users = isinstance(view, Staged | Function | Estimated)
    return Lens(is_multiple=is_users, is_known=is_users)
