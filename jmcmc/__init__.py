"""Markov chains that you can sample, solve and differentiate, in JAX."""

from jmcmc.core import support
from jmcmc.core.estimate import Estimate
from jmcmc.core.guard import NotDifferentiableError
from jmcmc.core.status import SamplingWarning
from jmcmc.kernels import proposals
from jmcmc.kernels.base import Info, Kernel
from jmcmc.kernels.metropolis import Metropolis

__all__ = [
    "Estimate",
    "Info",
    "Kernel",
    "Metropolis",
    "NotDifferentiableError",
    "SamplingWarning",
    "proposals",
    "support",
]
