"""Refusing derivatives that automatic differentiation would get wrong.

An accept step or a choice between components has no derivative, so JAX silently drops its term.
A ``sensitivity`` token remembers whether the inputs of such a step are being differentiated, and
``refuse_derivative`` raises if they are. It works through ``jit``, ``vmap`` and ``scan``.
``poison_derivative`` waits until the derivative is used, for values that may only be passing by.

These are primitives because ``custom_jvp`` would not last: a reverse pass through a ``scan``
discards its rules, so that a second derivative is silently wrong.
"""

from collections.abc import Callable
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


def _elementwise(name: str, function: Callable[..., AnyArray]) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(lambda value, **_: value)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    batching.defvectorized(primitive)
    return primitive


_tangent_only_p = _elementwise("tangent_only", jnp.zeros_like)
ad.defjvp(_tangent_only_p, lambda tangent, value: tangent)


def tangent_only(value: AnyArray) -> AnyArray:
    """Zeros with the derivative of ``value``, which compiled code then need not compute."""
    return _tangent_only_p.bind(value)


@jax.jit
def _token(leaves: list[AnyArray]) -> AnyArray:
    return tangent_only(sum(jnp.sum(leaf).astype(np.float32) for leaf in leaves))


def sensitivity(*trees: PyTree) -> AnyArray:
    """A zero that has a tangent exactly when some floating leaf of ``trees`` has one."""
    leaves = [leaf for leaf in jax.tree.leaves(trees) if is_traced(leaf) and is_floating(leaf)]
    return _token(leaves) if leaves else np.zeros((), np.float32)


def _refuse_jvp(primals: Any, tangents: Any, *, message: str) -> Any:
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents):
        raise NotDifferentiableError(message)
    return _refuse_p.bind(*primals, message=message), tangents[1:]


_refuse_p = Primitive("refuse_derivative")
_refuse_p.multiple_results = True
_refuse_p.def_impl(lambda token, *leaves, message: leaves)
_refuse_p.def_abstract_eval(lambda token, *leaves, message: leaves)
mlir.register_lowering(_refuse_p, lambda context, token, *leaves, message: leaves)
batching.primitive_batchers[_refuse_p] = lambda inputs, axes, *, message: (
    _refuse_p.bind(*inputs, message=message),
    axes[1:],
)
ad.primitive_jvps[_refuse_p] = _refuse_jvp


def refuse_derivative(value: T, token: AnyArray, message: str) -> T:
    """``value`` itself, unless it or ``token`` is being differentiated."""
    if not is_traced(token):
        return value
    leaves, structure = jax.tree.flatten(value)
    return jax.tree.unflatten(structure, _refuse_p.bind(token, *leaves, message=message))


def _refuse_transpose(cotangent: Any, tangent: Any, *, message: str) -> Any:
    raise NotDifferentiableError(message)  # JAX calls this rule only if the result is used.


_refused_tangent_p = _elementwise("refused_tangent", lambda tangent, message: tangent * np.nan)
ad.deflinear2(_refused_tangent_p, _refuse_transpose)


def _poison_jvp(tangent: AnyArray, token: AnyArray, *, message: str) -> AnyArray:
    # The factor of one makes higher derivatives NaN too, where they would be zero.
    return _refused_tangent_p.bind(tangent, message=message) * jnp.exp(token)


_poison_p = _elementwise("poison_derivative", lambda token, message: jnp.zeros_like(token))
ad.defjvp(_poison_p, _poison_jvp)


@partial(jax.jit, static_argnums=0)
def _poison(message: str, leaves: list[AnyArray], token: AnyArray) -> list[AnyArray]:
    zero = _poison_p.bind(token, message=message)
    return [leaf - zero.astype(leaf.dtype) for leaf in leaves]


def poison_derivative(tree: T, token: AnyArray, message: str) -> T:
    """``tree`` itself, which can still be returned or passed to ``stop_gradient``.

    If ``token`` is being differentiated, a derivative that uses a floating leaf raises in reverse
    mode, and is NaN in forward mode.
    """
    if not is_traced(token):
        return tree
    leaves, structure = jax.tree.flatten(tree)
    poisoned = iter(_poison(message, list(filter(is_floating, leaves)), token))
    return jax.tree.unflatten(
        structure, [next(poisoned) if is_floating(leaf) else leaf for leaf in leaves]
    )
