import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc import NotDifferentiableError
from jmcmc.core.guard import refuse_derivative, sensitivity


def guarded(parameter):
    """A threshold, whose automatic derivative is silently zero."""
    token = sensitivity({"parameter": parameter, "count": np.int32(1), "name": "a"})
    return refuse_derivative(jnp.where(parameter > 0, 2.0, 3.0), token, "Use expectation.")


WRAPPERS = {
    "eager": guarded,
    "jit": jax.jit(guarded),
    "vmap": lambda x: jax.vmap(guarded)(jnp.reshape(x, 1))[0],
    "scan": lambda x: jax.lax.scan(lambda _, x: (guarded(x), None), 0.0, jnp.reshape(x, 1))[0],
    "cond": lambda x: jax.lax.cond(x > 0, guarded, lambda x: x, x),
    "checkpoint": jax.checkpoint(guarded),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_only_derivatives_through_the_guard_are_refused(wrapper):
    function = WRAPPERS[wrapper]
    assert function(1.0) == 2
    for differentiate in (jax.grad, jax.jacfwd):
        with pytest.raises(NotDifferentiableError, match="Use expectation"):
            jax.eval_shape(differentiate(function), 1.0)
    assert jax.jit(jax.grad(lambda x: x * function(jax.lax.stop_gradient(x))))(1.0) == 2
    assert jax.jit(jax.grad(lambda x, other: x * function(other)))(1.0, 1.0) == 2


def test_an_outer_derivative_is_refused_through_an_inner_one():
    with pytest.raises(NotDifferentiableError):
        jax.grad(lambda outer: jax.grad(lambda inner: inner * guarded(outer))(1.0))(1.0)


def test_concrete_values_pass_untouched():
    value = {"draws": np.ones(2)}
    assert refuse_derivative(value, sensitivity(value), "") is value
