"""Refusing derivatives that automatic differentiation would get wrong.

An accept step or a choice between components has no derivative, so JAX silently drops its term.
A ``sensitivity`` token remembers whether the inputs of such a step are being differentiated, and
``refuse_derivative`` raises if they are. It works through ``jit``, ``vmap`` and ``scan``.
``poison_derivative`` waits until the derivative is used, for values that may only be passing by.
"""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_floating, is_traced

T = TypeVar("T")


class NotDifferentiableError(TypeError):
    """A derivative was asked of something whose automatic derivative would be wrong."""


@jax.custom_jvp
def tangent_only(value: AnyArray) -> AnyArray:
    """Zeros with the derivative of ``value``, which compiled code then need not compute."""
    # Plain zeros would lack the batch axes of their tangent, which breaks grad(jit(vmap(...))).
    return jnp.where(False, value, 0)


tangent_only.defjvp(lambda primals, tangents: (tangent_only(*primals), *tangents))


@jax.jit
def _token(leaves: list[AnyArray]) -> AnyArray:
    return tangent_only(sum(jnp.sum(leaf).astype(np.float32) for leaf in leaves))


def sensitivity(*trees: PyTree) -> AnyArray:
    """A zero that has a tangent exactly when some floating leaf of ``trees`` has one."""
    leaves = [leaf for leaf in jax.tree.leaves(trees) if is_traced(leaf) and is_floating(leaf)]
    return _token(leaves) if leaves else np.zeros((), np.float32)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refuse(message: str, value: Any, token: AnyArray) -> Any:
    return value


@_refuse.defjvp
def _refuse_jvp(message: str, primals: Any, tangents: Any) -> Any:
    raise NotDifferentiableError(message)  # JAX calls this rule only if an input has a tangent.


def refuse_derivative(value: T, token: AnyArray, message: str) -> T:
    """``value`` itself, unless it or ``token`` is being differentiated."""
    return _refuse(message, value, token) if is_traced(token) else value


def _poisoned_tangent(tangent: AnyArray, *, message: str) -> AnyArray:
    return tangent * np.float32(np.nan)


def _refuse_transpose(cotangent: Any, tangent: Any, *, message: str) -> Any:
    raise NotDifferentiableError(message)  # JAX calls this rule only if the result is used.


# A primitive, because a custom_vjp that raises would break forward mode even where it is not used.
_poison_p = Primitive("refused_tangent")
_poison_p.def_impl(_poisoned_tangent)
_poison_p.def_abstract_eval(lambda tangent, *, message: tangent)
mlir.register_lowering(_poison_p, mlir.lower_fun(_poisoned_tangent, multiple_results=False))
batching.defvectorized(_poison_p)
ad.deflinear2(_poison_p, _refuse_transpose)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _poison(message: str, leaves: list[AnyArray], token: AnyArray) -> list[AnyArray]:
    return leaves


@_poison.defjvp
def _poison_jvp(message: str, primals: Any, tangents: Any) -> Any:
    # The factor of one makes higher derivatives NaN too, where they would be zero.
    tangent = _poison_p.bind(tangents[1], message=message) * jnp.exp(primals[1])
    spread = [jnp.broadcast_to(tangent.astype(leaf.dtype), leaf.shape) for leaf in primals[0]]
    return _poison(message, *primals), spread


def poison_derivative(tree: T, token: AnyArray, message: str) -> T:
    """``tree`` itself, which can still be returned or passed to ``stop_gradient``.

    If ``token`` is being differentiated, a derivative that uses a floating leaf raises in reverse
    mode, and is NaN in forward mode.
    """
    if not is_traced(token):
        return tree
    leaves, structure = jax.tree.flatten(tree)
    poisoned = iter(_poison(message, list(filter(is_floating, leaves)), token))
    return structure.unflatten(next(poisoned) if is_floating(leaf) else leaf for leaf in leaves)
