"""Proposals for ``jmcmc.Metropolis``.

A bare function is not a proposal. Wrapping it says whether it is symmetric or gives its density,
so the Hastings correction can be neither forgotten nor reversed.
"""

from jmcmc.kernels.proposals.base import Asymmetric, Independent, Proposal, Symmetric
from jmcmc.kernels.proposals.binary import Flip, InformedFlip
from jmcmc.kernels.proposals.discrete import Resample, Step, Swap
from jmcmc.kernels.proposals.graph import Neighbour

__all__ = [
    "Asymmetric",
    "Flip",
    "Independent",
    "InformedFlip",
    "Neighbour",
    "Proposal",
    "Resample",
    "Step",
    "Swap",
    "Symmetric",
]
