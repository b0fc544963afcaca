"""The result of sequential Monte Carlo, and the checks behind its ``ok``."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jmcmc.core.arrays import AnyArray, is_traced, to_host, without_derivative
from jmcmc.core.guarded import Guarded
from jmcmc.core.target import Scalar
from jmcmc.core.trees import leading_size
from jmcmc.sampling.checks import MAX_LOGDENSITY_ROUNDING

MAX_STDERR = 0.3
"""Beyond this, so few groups hold the evidence that the error itself is too low."""
_MAX_DRIFT = 6.0

REFUSAL = (
    "The results of smc cannot be differentiated: resampling and accept steps have no derivative. "
    "For a fixed prior, the gradient of the log evidence is the posterior mean of the log "
    "likelihood's gradient: take it at jax.lax.stop_gradient(particles).draws."
)


class Findings(NamedTuple):
    draws: PyTree
    log_evidence: Scalar
    stderr: Scalar
    betas: Float[AnyArray, " max_stages"]
    num_moves: Int[AnyArray, ""]
    prior_drift: Scalar
    logdensity_size: Scalar
    num_nan: Int[AnyArray, ""]
    """Of the likelihoods at the draws from the prior."""
    is_finished: Bool[AnyArray, ""]
    suits_kernel: Bool[AnyArray, ""]


def failures(found: Findings) -> dict[str, AnyArray]:
    rounding = found.logdensity_size * jnp.finfo(found.log_evidence.dtype).eps
    return {
        "unfinished": ~found.is_finished,
        "kernel": ~found.suits_kernel,
        "nan": found.num_nan > 0,
        "prior": found.prior_drift > _MAX_DRIFT,
        "rounding": rounding > MAX_LOGDENSITY_ROUNDING,
        "scatter": found.is_finished & found.suits_kernel & ~(found.stderr <= MAX_STDERR),
    }


class Particles(eqx.Module):
    """Draws from a posterior, and its evidence. A pytree of arrays."""

    guarded: Guarded[Findings]
    ok: Bool[Array, ""]
    """Whether the run passed its checks. Usable under ``jit``."""

    @property
    def draws(self) -> PyTree:
        """Like the position, with leaves (particles, ...). They have equal weights."""
        return self.guarded.read(self._findings.draws)

    @property
    def log_evidence(self) -> Scalar:
        """The log of an unbiased estimate of the likelihood's mean under the prior."""
        return self.guarded.read(self._findings.log_evidence)

    @property
    def log_evidence_stderr(self) -> Scalar:
        """From the scatter of independent groups of particles."""
        return self.guarded.read(self._findings.stderr)

    @property
    def betas(self) -> Float[Array, " max_stages"]:
        """The power of the likelihood after each stage, rising to 1 and then staying there."""
        return self.guarded.read(self._findings.betas)

    @property
    def num_moves(self) -> Int[Array, ""]:
        """The transitions that each particle took, in all."""
        return self._findings.num_moves

    @property
    def problems(self) -> list[str]:
        """Why ``ok`` is false, and what to do. For one run, outside ``jit``."""
        found = to_host(without_derivative(self._findings))
        messages = {
            "unfinished": (
                f"The likelihood's power reached only {found.betas[-1]:.3g}. Raise max_stages, or "
                "narrow the prior."
            ),
            "kernel": "The kernel cannot start at the particles. Call smc outside jit to see why.",
            "nan": (
                f"The log likelihood is NaN or +inf at {found.num_nan} draws from the prior, which "
                "were given no weight. Return -inf where the likelihood is zero."
            ),
            "prior": (
                "Moves on the prior's logdensity shifted the prior's draws, so the two describe "
                "different distributions. Check both, and support."
            ),
            "rounding": (
                "The log density is so large that rounding changes it. Drop its constant terms, or "
                "use float64: jax.config.update('jax_enable_x64', True)."
            ),
            "scatter": (
                f"Groups of particles disagree: the log evidence's error is {found.stderr:.2g} "
                "or more. Raise num_particles or max_moves, or choose a kernel that mixes faster."
            ),
        }
        return [messages[check] for check, has_failed in failures(found).items() if has_failed]

    @property
    def _findings(self) -> Findings:
        return self.guarded.contents

    def __repr__(self) -> str:
        if self.ok.shape or is_traced(self):
            return f"Particles({jax.tree.map(np.shape, self._findings.draws)})"
        heading = (
            f"{leading_size(self.draws)} particles, log evidence "
            f"{self.log_evidence:.3f} ± {self.log_evidence_stderr:.3f}, "
            f"{'ok' if self.ok else 'NOT ok'}"
        )
        return "\n".join([heading, *self.problems])
