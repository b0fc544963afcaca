"""Stationary distributions, and their derivatives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jmcmc.core.arrays import is_traced, replace, spoil
from jmcmc.core.lasting import LastingJvp
from jmcmc.markov import checks, dense, graph, linear, segments, wide
from jmcmc.markov.chain import (
    Chain,
    DenseChain,
    PerState,
    Rates,
    Sparse,
    SparseChain,
    as_chain,
    as_matrix,
)
from jmcmc.markov.graph import Classes, Labels
from jmcmc.markov.sparse.bridge import on_host, per_state

# A class with less of a joint solve is solved again, since more of its states would underflow.
_LEAST_CLASS_SHARE = 1e-3


class Equilibrium(NamedTuple):
    """Stationary mass, and a solver that stops at one likely state of each closed class."""

    mass: PerState
    solver: linear.Solver


def stationary(P: Any) -> Float[Array, " n"]:
    """The distribution π with π P = π, or with π Q = 0 for ``Rates(Q)``.

    A chain with several closed classes has many, and is refused: see
    ``stationary_distributions``. The derivative in ``P[i, j]`` is for mass taken from ``P[i, i]``.

    >>> print(stationary([[0.9, 0.1], [0.3, 0.7]]).round(4))
    [0.75 0.25]
    """
    matrix = P if isinstance(P, (jax.Array, Rates)) else as_matrix("P", P)
    if not isinstance(matrix, (jax.core.Tracer, Rates, Sparse)):
        # The common call is one dispatch. Anything amiss gives NaN, and is looked into below.
        mass = _quick_stationary(matrix)
        if not isinstance(mass, jax.core.Tracer) and np.asarray(mass).item(0) >= 0:
            return mass
    return stationary_of(as_chain(matrix))


def stationary_of(chain: Chain) -> PerState:
    """The chain need not have been checked: a dense one is checked as it is solved."""
    if is_traced(chain):
        return _stationary(chain)
    with jax.core.eval_context():  # Even under jit, values that can be seen get their errors.
        is_sparse = isinstance(chain, SparseChain)
        mass = _sparse(checks.checked(chain), False)[0] if is_sparse else _quick(chain)
        if checks.has_failed(mass):
            require_one_closed_class(checks.checked(chain))
            if isinstance(chain, DenseChain):
                mass = wide.stationary(chain.values)
        return jax.device_put(checks.solved(mass, chain))


def stationary_distributions(P: Any) -> Float[Array, "closed n"]:
    """One stationary distribution for each class in ``classes(P, "closed")``, in that order.

    The shape depends on the values of ``P``, so this works under ``grad`` but not under ``jit``.
    """
    chain = checks.read(P)
    classes, is_member = closed_members(chain, "stationary_distributions")
    return class_masses(chain, classes) * is_member


def closed_members(chain: Chain, caller: str) -> tuple[Classes, np.ndarray]:
    """The classes of a chain whose values can be seen, and a mask for each closed one."""
    classes = graph.find_classes(checks.visible(chain, caller))
    (roots,) = np.nonzero(classes.is_closed_root)
    checks.require_room(caller, len(roots), chain.num_states, "Use limiting(P, initial).")
    return classes, roots[:, None] == classes.root


def require_one_closed_class(chain: Chain) -> None:
    (roots,) = np.nonzero(graph.find_classes(chain).is_closed_root)
    if len(roots) > 1:
        raise ValueError(
            f"The stationary distribution of P is not unique: it has {len(roots)} closed classes, "
            f"such as those of states {roots[0]} and {roots[1]}. Use stationary_distributions(P) "
            "for one in each class, or limiting(P, initial) for the one reached from a start."
        )


def settled(result: Array, chain: Chain) -> Array:
    """As ``checks.solved``, for a result that needs a unique stationary distribution."""
    if checks.has_failed(result):
        require_one_closed_class(chain)
    return checks.solved(result, chain)


def equilibrium(chain: Chain) -> Equilibrium:
    """For a chain with one closed class, which is checked here. The mass is differentiable."""
    fixed = lax.stop_gradient(chain)
    if isinstance(chain, SparseChain):
        fixed = checks.checked(fixed)
        mass, anchor = _sparse(fixed, True)
        mass = spoil(mass, fixed.is_valid)
        solver = linear.solver_of(fixed, chain.states == anchor)
    else:
        mass, solver = dense.stationary_and_solver(fixed)
    return attached(chain, Equilibrium(mass, solver))


def attached(chain: Chain, known: Equilibrium) -> Equilibrium:
    """An equilibrium that was found without derivatives, as a function of its chain."""
    return known._replace(mass=_attach(chain, *known, None))


def class_equilibrium(chain: Chain, classes: Classes) -> Equilibrium:
    """For any chain: each closed class holds its own stationary distribution."""
    fixed = lax.stop_gradient(chain)
    mass = spoil(_class_masses(fixed, classes), chain.is_valid)
    groups = group_by_closed_class(classes)
    is_top = classes.is_closed & ~(mass < jax.ops.segment_max(mass, groups, len(mass))[groups])
    anchors = jax.ops.segment_max(jnp.where(is_top, chain.states, -1), groups, len(mass))
    solver = linear.solver_of(fixed, chain.states == anchors[groups])
    return Equilibrium(_attach(chain, mass, solver, groups), solver)


def class_masses(chain: Chain, classes: Classes) -> PerState:
    """The mass of ``class_equilibrium``, or an error if it can be seen to have failed."""
    if classes.has_one_visible_closed_class:
        return stationary_of(chain)
    return checks.solved(_differentiable_class_masses(chain, classes), chain)


@jax.jit
def _differentiable_class_masses(chain: Chain, classes: Classes) -> PerState:
    return class_equilibrium(chain, classes).mass


def group_by_closed_class(classes: Classes) -> Labels:
    """Transient states join the first class, so that with only one, mass may spill into them."""
    first = jnp.argmax(classes.is_closed).astype(np.int32)
    return jnp.where(classes.is_closed, classes.root, first)


def group_totals(values: PerState, groups: Labels | None) -> PerState:
    if groups is None:
        return values.sum()
    return segments.total(values, groups, len(values))[groups]


@jax.jit
def _quick(chain: Chain) -> PerState:
    mass, is_exact, is_valid = dense.attempt(chain)
    return spoil(mass, is_exact & is_valid)


@jax.jit
def _quick_stationary(P: Array) -> PerState:
    return _quick(as_chain(P))


def _sparse(chain: Chain, keep_factors: bool) -> tuple[PerState, Array]:
    from jmcmc.markov.sparse import stationary

    like = per_state(chain, chain.dtype), jax.ShapeDtypeStruct((), np.int32)
    return on_host(lambda chain: stationary.solve(chain, keep_factors), like, chain)


def _class_masses(chain: Chain, classes: Classes) -> PerState:
    if isinstance(chain, SparseChain):
        from jmcmc.markov.sparse import stationary

        return on_host(stationary.solve_classes, per_state(chain, chain.dtype), chain, *classes)

    def solve_next(carry: tuple[PerState, Array]) -> tuple[PerState, Array]:
        """Linked through one state each, classes keep their own proportions in a single solve."""
        mass, is_waiting = carry
        is_hub, is_root = chain.states == is_waiting.argmax(), is_waiting & classes.is_closed_root
        links = (is_hub[:, None] & is_root) | ((is_root | ~is_waiting)[:, None] & is_hub)
        linked = jnp.where(is_waiting[:, None], chain.values, 0) + links
        linked = jnp.where(chain.is_loop, 0, linked)
        generator = linked - jnp.diag(linked.sum(1))
        joint = dense.stationary(DenseChain(generator, np.True_, chain.num_states, True))
        share = group_totals(joint, classes.root)
        is_done = is_waiting & ~(share < _LEAST_CLASS_SHARE * share.max())
        return jnp.where(is_done, joint / share, mass), is_waiting & ~is_done

    is_alone = group_totals(jnp.ones(chain.num_states, np.int32), classes.root) == 1
    start = classes.is_closed.astype(chain.dtype), classes.is_closed & ~is_alone
    return lax.while_loop(lambda carry: carry[1].any(), solve_next, start)[0]


@LastingJvp
def _stationary_with_rule(chain: Chain) -> PerState:
    if isinstance(chain, SparseChain):
        return _sparse(checks.checked(chain), False)[0]
    return dense.stationary(chain)


@_stationary_with_rule.defjvp
def _stationary_jvp(primals: tuple, tangents: tuple) -> tuple[PerState, PerState]:
    return jax.jvp(lambda chain: equilibrium(chain).mass, primals, tangents)


_stationary = jax.jit(_stationary_with_rule)


@LastingJvp
def _attach(chain: Chain, mass: PerState, solver: linear.Solver, groups: Labels | None) -> PerState:
    """``mass``, which is stationary for ``chain``, as a function of ``chain``."""
    return mass


@_attach.defjvp
def _attach_jvp(primals: tuple, tangents: tuple) -> tuple[PerState, PerState]:
    chain, _, solver, groups = primals
    mass, solver = _attach(*primals), lax.stop_gradient(solver)
    flux = chain.at_source(mass) * replace(chain, values=tangents[0].values).weights
    visits = linear.occupation(chain, solver, jnp.zeros_like(mass), flux)
    visits = jnp.where(solver.is_stopped, 0, visits)
    change = visits - group_totals(visits, groups) * mass
    # The anchor may hold nearly all the mass. Its change is then known best from the others'.
    others = jnp.where(solver.is_stopped, 0, change)
    return mass, jnp.where(solver.is_stopped, 0 * change - group_totals(others, groups), change)
