"""Direct sampling and Monte Carlo integration.

Every function is pure in its key, and works under ``jit`` and ``vmap``.
"""

from jmcmc.variates.acceptance import Accepted, rejection
from jmcmc.variates.averages import WeightedEstimate
from jmcmc.variates.categorical import discrete
from jmcmc.variates.composition import mixture
from jmcmc.variates.distribution import ecdf, interval_probability
from jmcmc.variates.integration import integrate
from jmcmc.variates.inversion import inverse_transform

__all__ = [
    "Accepted",
    "WeightedEstimate",
    "discrete",
    "ecdf",
    "integrate",
    "interval_probability",
    "inverse_transform",
    "mixture",
    "rejection",
]
