"""Markov chains that you can sample, solve and differentiate, in JAX."""

from jmcmc import diagnostics, markov, variates
from jmcmc.core import support
from jmcmc.core.estimate import Estimate
from jmcmc.core.estimated import Minibatch, NoisyDensity
from jmcmc.core.guard import NotDifferentiableError
from jmcmc.core.status import SamplingWarning
from jmcmc.interop import plots
from jmcmc.interop.arviz_data import to_arviz
from jmcmc.interop.blackjax_kernel import from_blackjax
from jmcmc.interop.numpyro_model import from_numpyro
from jmcmc.kernels import proposals
from jmcmc.kernels.barker import Barker
from jmcmc.kernels.base import Info, Kernel
from jmcmc.kernels.conditional import Conditional
from jmcmc.kernels.elliptical import EllipticalSlice
from jmcmc.kernels.ensemble import Ensemble
from jmcmc.kernels.gibbs import Gibbs, RandomScan
from jmcmc.kernels.hmc import HMC
from jmcmc.kernels.langevin import SGHMC, SGLD
from jmcmc.kernels.mala import MALA
from jmcmc.kernels.mams import MAMS
from jmcmc.kernels.metropolis import Metropolis
from jmcmc.kernels.nuts import NUTS
from jmcmc.kernels.pseudo_marginal import PseudoMarginal
from jmcmc.kernels.random_walk import RandomWalk
from jmcmc.kernels.sitewise import Sitewise
from jmcmc.kernels.slice import Slice
from jmcmc.kernels.tempering import ParallelTempering
from jmcmc.kernels.transport import Transport
from jmcmc.kernels.transport_maps import CouplingFlow, InvertibleMap
from jmcmc.learning.gradients.check import check_gradient
from jmcmc.learning.gradients.expectation import Expectation, differentiate, expectation
from jmcmc.learning.tuning import objectives
from jmcmc.learning.tuning.loss import tuning_loss
from jmcmc.learning.tuning.tune import tune
from jmcmc.sampling.sample import resume, sample
from jmcmc.sampling.samples import Samples
from jmcmc.sampling.smc import smc
from jmcmc.sampling.smc_result import Particles
from jmcmc.sampling.until import sample_until
from jmcmc.variates import integrate

__all__ = [
    "HMC",
    "MALA",
    "MAMS",
    "NUTS",
    "SGHMC",
    "SGLD",
    "Barker",
    "Conditional",
    "CouplingFlow",
    "EllipticalSlice",
    "Ensemble",
    "Estimate",
    "Expectation",
    "Gibbs",
    "Info",
    "InvertibleMap",
    "Kernel",
    "Metropolis",
    "Minibatch",
    "NoisyDensity",
    "NotDifferentiableError",
    "ParallelTempering",
    "Particles",
    "PseudoMarginal",
    "RandomScan",
    "RandomWalk",
    "Samples",
    "SamplingWarning",
    "Sitewise",
    "Slice",
    "Transport",
    "check_gradient",
    "diagnostics",
    "differentiate",
    "expectation",
    "from_blackjax",
    "from_numpyro",
    "integrate",
    "markov",
    "objectives",
    "plots",
    "proposals",
    "resume",
    "sample",
    "sample_until",
    "smc",
    "support",
    "to_arviz",
    "tune",
    "tuning_loss",
    "variates",
]
