"""The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie, 1996)."""

from typing import Any, ClassVar

from jmcmc.kernels.hmc import HMC


class MALA(HMC):
    """Propose x + (ε² / 2) ∇log p(x) + ε z, for step size ε and standard normal z.

    That is one leapfrog step, and the error in its energy is the Hastings ratio. Libraries that
    write the drift as h ∇log p have h = ε² / 2. See ``HMC`` for the arguments.

    >>> kernel = MALA(step_size=0.5)
    """

    # At so low an acceptance rate, errors that would alarm in a long trajectory are routine.
    max_energy_error: ClassVar[float] = 1000.0

    def __init__(
        self,
        step_size: Any = 0.5,
        *,
        scale: Any = None,
        jitter: float | None = None,
        target_acceptance: float = 0.574,
    ) -> None:
        super().__init__(
            step_size, 1, scale=scale, jitter=jitter, target_acceptance=target_acceptance
        )
