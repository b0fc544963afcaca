"""Refusing derivatives that automatic differentiation would get wrong.

An accept step or a choice between components has no derivative, so JAX silently drops its term.
A ``sensitivity`` token remembers whether the inputs of such a step are being differentiated, and
``refuse_derivative`` raises if they are. It works through ``jit``, ``vmap`` and ``scan``.
"""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_floating, is_traced

T = TypeVar("T")


class NotDifferentiableError(TypeError):
    """A derivative was asked of something whose automatic derivative would be wrong."""


@jax.custom_jvp
def _token(leaves: list[AnyArray]) -> AnyArray:
    return jnp.zeros((), np.float32)


@_token.defjvp
def _token_jvp(primals: Any, tangents: Any) -> tuple[AnyArray, AnyArray]:
    total = sum(jnp.sum(tangent).astype(np.float32) for tangent in tangents[0])
    return _token(*primals), total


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
