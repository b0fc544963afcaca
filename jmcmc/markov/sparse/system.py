"""Solves on a stopped chain: pick a method, test it on a known answer, and refine.

A small residual proves nothing, since a solver can overlook a whole well. The test is that the
chain stops with probability 1 from everywhere, which an overlooked well would fail.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

import numpy as np

from jmcmc.markov.chain import Chain, Mask, SparseChain
from jmcmc.markov.sparse import methods, topology
from jmcmc.markov.sparse.bridge import Unsolved
from jmcmc.markov.sparse.topology import Matrix

T = TypeVar("T")

_LARGEST_PROBE_ERROR = 1e-3
_TOLERANCE = 1e-13
_MAX_DURATION = np.finfo(np.float64).eps / np.finfo(np.float64).tiny


class System:
    """The system of ``linear.Solver``. Per-edge arrays follow the edges of ``chain``."""

    def __init__(self, chain: SparseChain, is_stopped: Mask, rates: Matrix = None) -> None:
        self.chain, self.is_stopped = chain, is_stopped
        self.weights = np.where(is_stopped[chain.rows] | chain.is_loop, 0, chain.values)
        self.free = np.flatnonzero(~is_stopped)
        from_free = (topology.adjacency(chain) if rates is None else rates)[self.free]
        self.rates, self.leak = from_free[:, self.free], from_free @ is_stopped.astype(float)
        self.untried = methods.candidates(self.rates)
        self.method: methods.Method | None = None
        self.inverse: methods.Inverse | None = None
        self.probe_error = 0.0

    def potential(self, source: np.ndarray) -> np.ndarray:
        if source.ndim > 1:
            return np.stack([self.potential(column) for column in source.T], 1)
        return self._attempt(lambda: self._right(source, is_sensitive=False))[0]

    def potential_and_differences(self, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._attempt(lambda: self._right(source, is_sensitive=True))

    def occupation(self, source: np.ndarray, flux: np.ndarray) -> np.ndarray:
        return self._attempt(lambda: self._left(source, flux, is_sensitive=bool(flux.any())))

    def _right(self, source: np.ndarray, is_sensitive: bool) -> tuple[np.ndarray, np.ndarray]:
        values = np.where(self.is_stopped, source, 0).astype(np.float64)
        differences = self.chain.differences(values)

        def residual(correction: np.ndarray) -> np.ndarray:
            differences[:] += self.chain.differences(correction)
            return _exact_sums(self.chain.rows, self.weights * differences, source)

        if self.method is methods.eliminate and not is_sensitive:
            values[self.free] = self._invert(residual(0 * values), False)[self.free]
            return values, differences
        last = self._refine(values, residual, False, is_sensitive)
        return values, differences + self.chain.differences(last)

    def _left(self, source: np.ndarray, flux: np.ndarray, is_sensitive: bool) -> np.ndarray:
        mass, flux = np.zeros(len(source)), flux.astype(np.float64)

        def residual(correction: np.ndarray) -> np.ndarray:
            flux[:] += correction[self.chain.rows] * self.weights
            return _exact_sums(self._both_ends, np.concatenate([flux, -flux]), source)

        if self.method is methods.eliminate and not is_sensitive:
            mass = self._invert(residual(mass), True)
        else:
            self._refine(mass, residual, True, is_sensitive)
        arrivals = source + self.chain.sum_in(self.chain.at_source(mass) * self.weights)
        return np.where(self.is_stopped, arrivals, mass)

    def _refine(
        self, values: np.ndarray, residual: Callable, transposed: bool, is_sensitive: bool
    ) -> np.ndarray:
        """Improve ``values`` in place, and return the last correction."""
        correction = np.zeros_like(values)
        # What an exact method gets wrong is the rounding of its source; more rounds only hide it.
        rounds = 3 if self.method is methods.eliminate else 8
        for done in range(1, rounds + 1):
            correction = self._invert(residual(correction), transposed)
            values += correction
            change = np.abs(correction).max() / max(np.abs(values).max(), 1e-300)
            is_trusted = self.method is methods.superlu and not is_sensitive
            expected = self.probe_error * change if is_trusted else change
            if expected <= _TOLERANCE and self.probe_error**done <= _TOLERANCE:
                return correction
        if not (change < 100 * _TOLERANCE and rounds > 3):
            raise Unsolved
        return correction

    def _invert(self, source: np.ndarray, transposed: bool) -> np.ndarray:
        values = np.zeros(len(source))
        if self.inverse is not None:
            values[self.free] = self.inverse(source[self.free], transposed)
        if not np.isfinite(values).all():
            raise Unsolved
        return values

    def _attempt(self, solve: Callable[[], T]) -> T:
        """``solve()`` with the first method that passes its test and converges."""
        while True:
            if self.inverse is not None or not len(self.free):
                try:
                    return solve()
                except Unsolved:
                    self.inverse = None
            self.try_next_method()

    def try_next_method(self) -> None:
        """Set ``inverse``, if the method passes its test."""
        self.method = next(self.untried, None)
        if self.method is None:
            raise Unsolved
        with suppress(Unsolved):
            self.inverse = self._tested(self.method(self.rates, self.leak))

    def _tested(self, inverse: methods.Inverse) -> methods.Inverse:
        self.probe_error = np.abs(inverse(self.leak, False) - 1).max()
        if not self.probe_error < _LARGEST_PROBE_ERROR:
            raise Unsolved
        if self.method is methods.eliminate:  # Only underflow can harm it.
            exits = np.maximum(topology.exit_rates(self.rates), 1)
            if not inverse(exits, False).max() < _MAX_DURATION:
                raise Unsolved
        return inverse

    @cached_property
    def _both_ends(self) -> np.ndarray:
        return np.concatenate([self.chain.cols, self.chain.rows]).astype(np.intp)


def _exact_sums(index: np.ndarray, terms: np.ndarray, start: np.ndarray) -> np.ndarray:
    """``start`` plus the terms of each index, as if summed in twice the precision.

    Rounded to a common grid, the leading parts of the terms add without error.
    """
    size = len(start)
    grid = 4 * np.bincount(index, np.abs(terms), size)[index]
    leading = (terms + grid) - grid
    return (np.bincount(index, leading, size) + start) + np.bincount(index, terms - leading, size)


_latest: dict[str, System] = {}


def remember(system: System) -> None:
    """Keep one system's factors, for the several solves that make up a derivative."""
    _latest["system"] = system


def recall(chain: Chain, is_stopped: Mask) -> System:
    """The remembered system if it is this one, taken so that no other thread shares it."""
    assert isinstance(chain, SparseChain)
    if system := _latest.pop("system", None):
        old = system.is_stopped, system.chain.values, system.chain.rows, system.chain.cols
        if all(map(np.array_equal, old, (is_stopped, chain.values, chain.rows, chain.cols))):
            return system
    return System(chain, is_stopped)
