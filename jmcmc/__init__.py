"""Markov chains that you can sample, solve and differentiate, in JAX."""

from jmcmc import diagnostics
from jmcmc.core import support
from jmcmc.core.estimate import Estimate
from jmcmc.core.guard import NotDifferentiableError
from jmcmc.core.status import SamplingWarning
from jmcmc.kernels import proposals
from jmcmc.kernels.base import Info, Kernel
from jmcmc.kernels.hmc import HMC
from jmcmc.kernels.mala import MALA
from jmcmc.kernels.mams import MAMS
from jmcmc.kernels.metropolis import Metropolis
from jmcmc.kernels.random_walk import RandomWalk
from jmcmc.sampling.sample import resume, sample
from jmcmc.sampling.samples import Samples

__all__ = [
    "HMC",
    "MALA",
    "MAMS",
    "Estimate",
    "Info",
    "Kernel",
    "Metropolis",
    "NotDifferentiableError",
    "RandomWalk",
    "Samples",
    "SamplingWarning",
    "diagnostics",
    "proposals",
    "resume",
    "sample",
    "support",
]
