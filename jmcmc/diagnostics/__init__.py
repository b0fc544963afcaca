"""How much a set of draws is worth, and whether its chains agree.

Every function takes a pytree whose leaves have shape (chains, draws, ...), and works under ``jit``
and ``vmap``. Eager calls run in NumPy and compile nothing.
"""

from jmcmc.diagnostics.convergence import autocorrelation, ess, mcse, nested_rhat, rhat
from jmcmc.diagnostics.table import Summary, summary

__all__ = ["Summary", "autocorrelation", "ess", "mcse", "nested_rhat", "rhat", "summary"]
