"""Conditions that a kernel can test only in compiled code, with the words to report them in."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PyTree

from jmcmc.core.arrays import AnyArray
from jmcmc.core.trees import nodes_in


class Requirement(eqx.Module):
    """``sample`` finds these anywhere in a state or an info, so composites need not pass them on.

    One that is unmet in a first state makes the start invalid. One that is unmet in the info of
    the last draw fails the run's checks.
    """

    is_met: Bool[AnyArray, "..."]
    message: str = eqx.field(static=True)
    is_lasting: bool = eqx.field(static=True, default=True)
    """False if only a chain's very first position must meet it, and not one that it resumes at."""


def requirements_in(tree: PyTree) -> list[Requirement]:
    return nodes_in(tree, Requirement)


def lasting_requirements_in(tree: PyTree) -> list[Requirement]:
    return [requirement for requirement in requirements_in(tree) if requirement.is_lasting]


def all_met(tree: PyTree) -> Bool[AnyArray, ""]:
    verdicts = [requirement.is_met.all() for requirement in requirements_in(tree)]
    return jnp.stack(verdicts).all() if verdicts else np.True_
