"""Derivative rules that survive a reverse pass through ``scan``.

There JAX replaces a ``custom_jvp`` by its body, so the next derivative ignores the rule and is
silently wrong. It leaves a primitive whole, so here the call hides inside one.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jmcmc.core.arrays import is_traced


class LastingJvp:
    """As ``jax.custom_jvp``, for one array as the result. Leading arguments may be static."""

    def __init__(self, function: Callable[..., Array], num_static: int = 0) -> None:
        self._custom = jax.custom_jvp(function, nondiff_argnums=tuple(range(num_static)))
        self._num_static = num_static
        self.defjvp = self._custom.defjvp

    def __call__(self, *arguments: Any) -> Array:
        leaves, structure = jax.tree.flatten(arguments[self._num_static :])
        call = _Call(self._custom, arguments[: self._num_static], structure, ())
        return (
            _lasting_p.bind(*leaves, call=call) if is_traced(leaves) else _evaluate(call, *leaves)
        )


class _Call(NamedTuple):
    function: Callable[..., Array]
    static: tuple[Hashable, ...]
    structure: Any
    batch_axes: tuple[tuple[int | None, ...], ...]
    """For each enclosing ``vmap``, the innermost first."""


def _evaluate(call: _Call, *leaves: Array) -> Array:
    def unbatched(*leaves: Array) -> Array:
        return call.function(*call.static, *jax.tree.unflatten(call.structure, leaves))

    return functools.reduce(jax.vmap, call.batch_axes, unbatched)(*leaves)


_traced_once = jax.jit(_evaluate, static_argnums=0, inline=True)


def _jvp(primals: Any, tangents: Any, *, call: _Call) -> tuple[Array, Array]:
    moves = {
        index: tangent
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero)
        and jnp.issubdtype(jax.typeof(tangent).dtype, jnp.inexact)
    }

    def of_moving(moving: dict[int, Array]) -> Array:
        return _evaluate(call, *(moving.get(index, leaf) for index, leaf in enumerate(primals)))

    return jax.jvp(of_moving, ({index: primals[index] for index in moves},), (moves,))


def _batch(leaves: Any, axes: Any, *, call: _Call) -> tuple[Array, int]:
    batched = call._replace(batch_axes=(*call.batch_axes, tuple(axes)))
    return _lasting_p.bind(*leaves, call=batched), 0


def _run(*leaves: Array, call: _Call) -> Array:
    return _traced_once(call, *leaves)


_lasting_p = Primitive("lasting_jvp")
_lasting_p.def_impl(_run)
_lasting_p.def_abstract_eval(
    lambda *types, call: jax.make_jaxpr(functools.partial(_run, call=call))(*types).out_avals[0]
)
mlir.register_lowering(_lasting_p, mlir.lower_fun(_run, multiple_results=False))
batching.primitive_batchers[_lasting_p] = _batch
ad.primitive_jvps[_lasting_p] = _jvp
