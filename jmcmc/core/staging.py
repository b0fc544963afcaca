"""Users' callables as compiled-program arguments that are never stale.

As a static argument of ``jit``, a closure keeps returning results for the data that it held when
it was first traced. ``stage`` traces it afresh instead. The arrays it reads become pytree leaves,
and the rest is compared by structure, so new data reuses compiled code and is never ignored.
"""

import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_floating, is_key

_RULE_HOLDERS = ("custom_jvp_call", "custom_vjp_call")
_WRITE_IN_JAX = (
    "jmcmc compiles the functions that it is given, so write them in JAX: jax.numpy for numpy and "
    "math, jax.scipy for scipy, jnp.where for if, and series.to_numpy() for a pandas object."
)


class _Description(NamedTuple):
    """What a jaxpr computes, in a form that compares by value."""

    structure: Hashable
    # Derivative rules are opaque, but JAX caches jitted functions, so these stand for theirs.
    jitted_rule_owners: tuple[Any, ...]
    loose_rules: tuple[Any, ...]
    """Each other call that has a rule, as a jaxpr of its own."""


_jitted_descriptions: weakref.WeakKeyDictionary[Any, _Description] = weakref.WeakKeyDictionary()


def _digest(value: Any) -> Hashable:
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    content = array.tobytes()
    return array.shape, array.dtype, hashlib.sha256(content).digest() if array.size > 8 else content


def _describe(jaxpr: Any) -> _Description:
    constants = tuple(map(_digest, getattr(jaxpr, "consts", ())))
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    numbers = {var: index for index, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    inputs = tuple(var.aval for var in numbers)
    owners: list[Any] = []
    loose_rules: list[Any] = []

    def atom(var: Any) -> Hashable:
        return (var.aval, _digest(var.val)) if isinstance(var, core.Literal) else numbers[var]

    def parameter(value: Any, is_jitted: bool) -> Hashable:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            inner = _describe_jitted(value) if is_jitted else _describe(value)
            owners.extend(inner.jitted_rule_owners)
            if is_jitted and inner.loose_rules:
                owners.append(value)
            else:
                loose_rules.extend(inner.loose_rules)
            return inner.structure
        if isinstance(value, tuple | list):
            return tuple(parameter(item, False) for item in value)
        return _digest(value) if isinstance(value, np.ndarray) else value

    equations = []
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        if name in _RULE_HOLDERS:
            loose_rules.append(_alone(equation, jaxpr))
            parameters = {"call_jaxpr": parameters["call_jaxpr"]}
        described = tuple((key, parameter(item, name == "jit")) for key, item in parameters.items())
        equations.append((equation.primitive, tuple(map(atom, equation.invars)), described))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    structure = (inputs, constants, tuple(equations), tuple(map(atom, jaxpr.outvars)))
    return _Description(structure, tuple(owners), tuple(loose_rules))


def _alone(equation: Any, jaxpr: Any) -> Any:
    inputs = {var: None for var in equation.invars if not isinstance(var, core.Literal)}
    return jaxpr.replace(constvars=[], invars=[*inputs], outvars=equation.outvars, eqns=[equation])


def _describe_jitted(jaxpr: Any) -> _Description:
    if jaxpr not in _jitted_descriptions:
        _jitted_descriptions[jaxpr] = _describe(jaxpr)
    return _jitted_descriptions[jaxpr]


class _Program:
    """A jaxpr without its data. Two are equal when they compute the same thing."""

    def __init__(self, jaxpr: Any, output: PyTree, identity: Hashable) -> None:
        self.jaxpr = jaxpr
        self.output = output
        self._identity = (identity, jax.tree.structure(output))
        self._hash = hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and (self is other or self._identity == other._identity)


@functools.lru_cache(maxsize=512)
def _first_equal(program: _Program) -> _Program:
    """Every dispatch compares programs, which is immediate when they are the same object."""
    return program


class Staged(eqx.Module):
    """A traced function, whose leaves are the arrays that it reads."""

    data: list[AnyArray]
    program: _Program = eqx.field(static=True)

    def __call__(self, *arguments: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(
            self.program.jaxpr, [], *self.data, *jax.tree.leaves(arguments)
        )
        return jax.tree.unflatten(jax.tree.structure(self.program.output), results)

    @property
    def output(self) -> PyTree:
        """The shapes and dtypes of the result."""
        return self.program.output


def shape_of(tree: PyTree, leading_axes: int = 0) -> PyTree:
    """The shapes and dtypes of a pytree of arrays, without their first axes."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape[leading_axes:], leaf.dtype), tree
    )


def stage(
    function: Callable[..., Any],
    *examples: PyTree,
    args: tuple[Any, ...] = (),
    differentiable: bool = False,
) -> Staged:
    """Trace ``function(*examples, *args)`` into a callable of arguments shaped like ``examples``.

    Arrays and floats in ``args`` become data; its other leaves are passed through as they are.
    Set ``differentiable`` if compiled code will differentiate the result: then functions that
    differ only in a custom derivative rule are told apart too.
    """
    dynamic, static = eqx.partition(args, lambda leaf: eqx.is_array(leaf) or type(leaf) is float)
    # A fresh lambda, because JAX caches traces by the function's identity.
    try:
        traced, output = jax.make_jaxpr(
            lambda dynamic, examples: function(*examples, *eqx.combine(dynamic, static)),
            return_shape=True,
        )(dynamic, examples)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        error.add_note(_WRITE_IN_JAX)
        raise
    jaxpr = traced.jaxpr.replace(
        constvars=[], invars=[*traced.jaxpr.constvars, *traced.jaxpr.invars]
    )
    data = [*traced.consts, *jax.tree.leaves(dynamic)]
    data = [leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf) for leaf in data]
    description = _describe(jaxpr)
    # Equations remember the mesh that they were traced under.
    identity: Hashable = (description.structure, jax.sharding.get_abstract_mesh())
    if differentiable:
        derivatives = tuple(map(_describe_derivative, description.loose_rules))
        identity = (identity, description.jitted_rule_owners, derivatives)
    return Staged(data, _first_equal(_Program(jaxpr, output, identity)))


def _describe_derivative(jaxpr: Any) -> Hashable:
    """The structure of the reverse-mode derivative, in which custom rules are spelled out."""

    def pull_back(*inputs: Any) -> Any:
        floating, others = eqx.partition(inputs, is_floating)

        def evaluate(floating: Any) -> Any:
            results = jax.core.eval_jaxpr(jaxpr, [], *eqx.combine(floating, others))
            return [result for result in results if is_floating(jax.typeof(result))]

        results, transpose = jax.vjp(evaluate, floating)
        return transpose(results)

    try:
        return _describe(jax.make_jaxpr(pull_back)(*(var.aval for var in jaxpr.invars))).structure
    except (TypeError, ValueError, NotImplementedError, jax.errors.UnexpectedTracerError):
        return object()  # Nothing is known of its rules, so it equals no other function.
