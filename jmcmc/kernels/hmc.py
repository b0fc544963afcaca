"""Hamiltonian Monte Carlo (Duane, Kennedy, Pendleton and Roweth, 1987)."""

from jmcmc.kernels.integrator import Kick, newtonian_kick
from jmcmc.kernels.trajectory import TrajectoryKernel


class HMC(TrajectoryKernel):
    """Follow Newton's dynamics from a Gaussian velocity, with −log density as the potential.

    Args:
        step_size: Of the leapfrog integrator. Warm-up replaces it, and ``scale``.
        num_steps: Steps in a trajectory. If given, warm-up leaves it alone.
        scale: A number, one per coordinate, or a Cholesky factor: the target's rough covariance.
        jitter: Each trajectory's step size is uniform within this fraction of ``step_size``.
            A tuned trajectory of two steps has half of it. By default warm-up turns it on,
            and a kernel that is run as given has none.
        target_acceptance: What warm-up aims for. Raise it if there are divergences.

    >>> kernel = HMC(step_size=0.1, num_steps=10)
    """

    __init__ = TrajectoryKernel.__init__  # Type checkers would derive one from the fields.

    def dynamics(self, dimension: int) -> Kick:
        return newtonian_kick
