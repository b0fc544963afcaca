"""The Metropolis-adjusted microcanonical sampler (Robnik, Cohn-Gordon and Seljak, 2025)."""

from jmcmc.kernels.integrator import Kick, isokinetic_kick, newtonian_kick
from jmcmc.kernels.trajectory import TrajectoryKernel


class MAMS(TrajectoryKernel):
    """Move at constant speed, turned by the gradient. The default kernel of ``sample``.

    A large gradient cannot fling the particle away, so steps can be longer than in ``HMC``, whose
    arguments this takes. The speed is √dimension, so a step size means the same in both.

    >>> kernel = MAMS()
    """

    __init__ = TrajectoryKernel.__init__  # Type checkers would derive one from the fields.

    def dynamics(self, dimension: int) -> Kick:
        # On a line, a particle of constant speed cannot turn.
        return isokinetic_kick if dimension > 1 else newtonian_kick
