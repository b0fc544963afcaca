"""The spectral gap."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jmcmc.core import guard
from jmcmc.core.arrays import any_in_batch, matmul, select, spoil
from jmcmc.core.lasting import LastingJvp
from jmcmc.markov import balancing, checks, graph
from jmcmc.markov.chain import USE_FLOAT64, Chain, PerState, SparseChain
from jmcmc.markov.dense import DenseSolver
from jmcmc.markov.deviation import deviation_matrix
from jmcmc.markov.equilibrium import attached, equilibrium
from jmcmc.markov.sparse.bridge import on_host

T = TypeVar("T")

Mode = tuple[Array, Array, Array]
"""An eigenvalue, its left eigenvector and its right one, all complex."""


def spectral_gap(P: Any) -> Float[Array, ""]:
    """One minus the second largest modulus of an eigenvalue; for ``Rates``, the slowest decay rate.

    It is 0 for a periodic chain or one with several closed classes. Where eigenvalues tie, the
    derivative is that of one of them, which is what an optimiser needs.
    """
    chain = checks.read(P)
    if isinstance(chain, SparseChain):
        return checks.solved(_jitted_sparse_gap(chain), chain)
    if checks.has_failed(gap := _dense_gap(chain)):
        raise ValueError(
            f"The slowest eigenvalue of P is repeated many times, so rounding in {chain.dtype} "
            "scatters it, and the gap cannot be found. Use mixing_time or total_variation. "
            + USE_FLOAT64
            * (chain.dtype == np.float32)
        )
    return gap


@jax.jit
def _dense_gap(chain: Chain) -> Array:
    if chain.num_states == 1:
        return spoil(chain.weights.sum() + (np.inf if chain.is_continuous else 1), chain.is_valid)
    fixed, limits = lax.stop_gradient(chain), np.finfo(chain.dtype)
    weights, exits = chain.weights, chain.sum_out(chain.weights)
    generator = weights - jnp.diag(exits)
    known = lax.stop_gradient(spoil(generator, chain.is_valid))
    log_weights, misfit = graph.balance(fixed)
    is_reversible = graph.is_balanced(misfit)
    mass, solver = balance = equilibrium(fixed)
    assert isinstance(solver, DenseSolver)

    def slowest(eigenvalues: Array) -> Array:
        gaps = chain.gap_of(eigenvalues)
        return gaps.at[abs(eigenvalues).argmin()].set(np.inf).argmin()

    # In this basis a generator is nearest to symmetric, if the mass is known and nowhere 0.
    by_mass = jnp.log(jnp.where(mass > 0, mass, jnp.where(mass > 0, mass, 1).min())) / 2

    def symmetric() -> tuple[PerState, Mode]:
        return log_weights / 2, _symmetric_mode(known, slowest)

    general = partial(_conditioned_mode, fixed, known, by_mass, slowest)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(symmetric))
    log_scale, mode = _instead(~is_reversible, general, _instead(is_reversible, symmetric, blank))
    eigenvalue = _eigenvalue(balancing.rescaled(generator, log_scale), mode)

    # An eigenvalue of Q is known only to a rounding of the largest. A tiny one is the reciprocal
    # of the largest eigenvalue of the deviation matrix, which GTH gives in full.
    def from_inverse() -> Array:
        inverse = balancing.rescaled(deviation_matrix(chain, attached(chain, balance)), by_mass)
        top = _general_mode(lax.stop_gradient(inverse), lambda values: abs(values).argmax())
        # A slow drift is the exception: it can leave the inverse the more sensitive of the two.
        is_better = _overlap(top) * abs(top[0] * known).max() > _overlap(mode)
        is_better &= ~_is_defective(top) | _is_defective(mode)
        return jnp.where(is_better, -1 / _eigenvalue(inverse, top), eigenvalue)

    is_tiny = abs(mode[0]) <= np.sqrt(limits.eps) * lax.stop_gradient(exits).max()
    is_split = is_tiny & ~(solver.is_sound & jnp.isfinite(mass).all())
    eigenvalue = _instead(is_tiny & ~is_split, from_inverse, eigenvalue)
    gap = chain.gap_of(eigenvalue)
    is_noise = is_split | (gap < 8 * limits.eps * abs(eigenvalue))
    is_scattered = _is_scattered(fixed, balancing.rescaled(known, log_scale), mode, slowest)
    gap -= lax.stop_gradient(jnp.where(is_noise, gap, 0))
    return spoil(gap, chain.is_valid & (is_tiny | ~is_scattered))


def _is_scattered(chain: Chain, generator: Array, mode: Mode, choose: Callable) -> Array:
    """Whether rounding sets the gap, as it does for a long Jordan block in any basis."""
    eps, gap = np.finfo(chain.dtype).eps, chain.gap_of(mode[0])

    def moves() -> Array:
        """A poor overlap is harmless if the eigenvalue is isolated by zeros, or only repeated."""
        noise = jnp.arange(generator.size).reshape(generator.shape) ** 2 % 101 / 50 - 1
        values = jnp.linalg.eigvals(generator * (1 + eps**0.75 * noise.astype(chain.dtype)))
        return abs(chain.gap_of(values[choose(values)]) - gap) > gap / 100

    return _instead(_is_defective(mode), moves, jnp.bool(False))


def _overlap(mode: Mode) -> Array:
    """Rounding moves an eigenvalue by 1 over this."""
    return abs((mode[1] * mode[2]).sum())


def _is_defective(mode: Mode) -> Array:
    """A Jordan block of two, where optimisers tend to settle, has an overlap of √eps and passes."""
    return _overlap(mode) < np.finfo(mode[0].dtype).eps ** 0.6


def _instead(condition: Array, compute: Callable[[], T], default: T) -> T:
    """``lax.cond``, which under ``vmap`` still skips ``compute`` if no member needs it."""
    return lax.cond(
        any_in_batch(condition), lambda: select(condition, compute(), default), lambda: default
    )


def _symmetric_mode(generator: Array, choose: Callable) -> Mode:
    root = jnp.sqrt(abs(generator))
    values, vectors = jnp.linalg.eigh(jnp.sign(generator) * root * root.T)
    index = choose(values)
    return values[index] + 0j, vectors[:, index] + 0j, vectors[:, index] + 0j


def _general_mode(matrix: Array, choose: Callable) -> Mode:
    values, left, right = lax.linalg.eig(jnp.nan_to_num(matrix))
    index = choose(values)
    return values[index], left[:, index].conj(), right[:, index]


def _conditioned_mode(
    chain: Chain, generator: Array, guess: PerState, choose: Callable
) -> tuple[PerState, Mode]:
    """A basis, ``guess`` unless that leaves the eigenvalue sensitive, and the mode in it."""

    def in_basis(log_scale: PerState) -> tuple[Array, tuple[PerState, Mode]]:
        mode = _general_mode(balancing.rescaled(generator, log_scale), choose)
        return _overlap(mode), (log_scale, mode)

    def in_better_basis() -> tuple[PerState, Mode]:
        second_overlap, second = in_basis(balancing.log_scale(chain))
        return select(second_overlap > overlap, second, first)

    overlap, first = in_basis(guess)
    stiffness = abs(generator).max() / abs(first[1][0])
    is_sensitive = overlap < jnp.minimum(np.finfo(chain.dtype).eps ** 0.25 * stiffness, 0.1)
    return _instead(chain.is_valid & is_sensitive, in_better_basis, first)


@LastingJvp
def _eigenvalue(matrix: Array, mode: Mode) -> Array:
    """The eigenvalue of ``mode`` as a function of its matrix."""
    return mode[0]


@_eigenvalue.defjvp
def _eigenvalue_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    matrix, mode = primals
    value, left, right = mode
    left, right = _eigenvector(matrix.T, (value, right, left)), _eigenvector(matrix, mode)
    overlap = matmul(left, right)
    # A defective eigenvalue has no derivative.
    change = matmul(left / jnp.where(overlap == 0, np.inf, overlap), matmul(tangents[0], right))
    return _eigenvalue(matrix, mode), change


@LastingJvp
def _eigenvector(matrix: Array, mode: Mode) -> Array:
    """Only second derivatives differentiate this, so only they need the eigenvalue to be simple."""
    return mode[2]


@_eigenvector.defjvp
def _eigenvector_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    matrix, mode = primals
    vector = _eigenvector(matrix, mode)
    shifted = matrix - _eigenvalue(matrix, mode) * jnp.eye(len(matrix), dtype=matrix.dtype)
    bordered = jnp.block([[shifted, vector[:, None]], [jnp.append(mode[1], 0)[None]]])
    return vector, jnp.linalg.solve(bordered, jnp.append(-matmul(tangents[0], vector), 0))[:-1]


@LastingJvp
def _sparse_gap(chain: Chain) -> Array:
    return _sparse_gap_and_slopes(chain)[0]


def _sparse_gap_and_slopes(chain: Chain) -> tuple[Array, Array]:
    from jmcmc.markov.sparse import eigen

    chain = lax.stop_gradient(chain)
    like = jax.ShapeDtypeStruct((), chain.dtype), chain.values
    solve = partial(on_host, eigen.gap_and_slopes, like, chain)
    first = solve()
    has_failed = chain.is_valid & jnp.isnan(first[0])
    return _instead(has_failed, lambda: solve(balancing.log_scale(chain)), first)


@_sparse_gap.defjvp
def _sparse_gap_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (chain,) = primals
    gap, slopes = _sparse_gap_and_slopes(chain)
    message = "spectral_gap has only first derivatives for a sparse chain. Pass P dense."
    slopes = guard.refuse_derivative(slopes, guard.sensitivity(chain), message)
    return gap, (slopes * tangents[0].values).sum()


_jitted_sparse_gap = jax.jit(_sparse_gap)
